"""A call's arrays as its body gets them, in whichever memory they are."""

import zlib
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.byte_sets import Array, ByteSet, bytes_of
from starloom.checking.findings import Name
from starloom.checking.nodes import Node, Reach
from starloom.data.arguments.kinds import Kind
from starloom.devices.base import Device


class Port:
    def __init__(
        self, origin: Node | Name, array: Any, device: Device | None, is_written: bool = False
    ) -> None:
        self._origin, self.array, self.device, self.is_written = origin, array, device, is_written
        self._bytes: ByteSet | None = None

    @property
    def name(self) -> Name:
        return self._origin if isinstance(self._origin, Name) else self._origin.name

    @property
    def bytes(self) -> ByteSet:
        if self._bytes is None:
            self._bytes = bytes_of(self.array)
        return self._bytes

    def moved_to(self, array: Any, device: Device | None) -> "Port":
        return Port(self._origin, array, device, self.is_written)

    def read(self) -> Array:
        """A copy of its elements, on the host."""
        return np.array(self.array) if self.device is None else read_from(self.device, self.array)

    def write(self, values: Array) -> None:
        if self.device is None:
            np.asarray(self.array)[...] = values
        elif values.size:
            self.device.mark()
            self.device.write(self.array, np.array(values, order="C", copy=None))

    def checksum(self) -> int:
        return zlib.crc32(self.read().tobytes())


def port_of(node: Node, device: Device | None) -> Port:
    """For an array or a resident, given to a body that runs on this device."""
    if node.kind == Kind.RESIDENT and not node.has(Reach.DIRECT):
        return Port(node, node.object._array, node.object.home, node.is_written)
    is_on_host = isinstance(node.given, np.ndarray) and not (device and node.has(Reach.ARGUMENT))
    return Port(node, node.given, None if is_on_host else device, node.is_written)


def read_from(device: Device, array: Any) -> Array:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    device.mark()  # starts any launches that are being held back
    return device.read(array)


def overlaps(ports: list[Port]) -> dict[Port, list[Port]]:
    """For each port, the others that share memory with it."""
    shared: dict[Port, list[Port]] = {port: [] for port in ports}
    directory = _core.Directory()
    by_number: dict[int, Port] = {}
    on_device: dict[int, list[Port]] = {}  # there, arrays are the same object or else apart
    for port in ports:
        if port.device is None and port.array.nbytes:
            others = [by_number[number] for number in directory.overlapping(port.array)]
            by_number[directory.add(port.array)] = port
        else:
            others = list(on_device.setdefault(id(port.array), []))
            on_device[id(port.array)].append(port)
        shared[port] += others
        for other in others:
            shared[other].append(port)
    return shared
