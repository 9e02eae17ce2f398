"""Joules for any code, from the meters that the machine has."""

from starloom.energy.attribution import Attribution, Shared, TaskEnergy, attribute
from starloom.energy.discovery import Found, find, inventory, meters_of, register, unregister
from starloom.energy.meter import Health, Meter, Missing
from starloom.energy.sensors import Sensors
from starloom.energy.window import Energy, Measurement, measure

__all__ = [
    "Attribution",
    "Energy",
    "Found",
    "Health",
    "Measurement",
    "Meter",
    "Missing",
    "Sensors",
    "Shared",
    "TaskEnergy",
    "attribute",
    "find",
    "inventory",
    "measure",
    "meters_of",
    "register",
    "unregister",
]
