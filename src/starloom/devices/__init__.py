"""What the machine offers to run tasks on, and the interface for adding a kind of device."""

from starloom.devices.base import Adopted, BackEnd, Device, Rows, Unavailable
from starloom.devices.built_in import Cuda, OpenCL
from starloom.devices.discovery import find
from starloom.devices.registry import register

__all__ = ["Adopted", "BackEnd", "Device", "Rows", "Unavailable", "find", "register"]

register(Cuda)
register(OpenCL)
