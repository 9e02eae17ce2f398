"""Descriptions of machines, for running programs on a virtual clock."""

from starloom.models import Link
from starloom.simulation.hardware import MachineDevice
from starloom.simulation.machine import Machine

__all__ = ["Link", "Machine", "MachineDevice"]
