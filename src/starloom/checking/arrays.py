"""A call's arrays as its body gets them, on the host or on a device."""

import zlib
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.byte_sets import Array, ByteSet, bytes_of
from starloom.checking.findings import Subject
from starloom.data.arguments.arrays import BUFFER
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.data.arguments.states import GivenArray, given_array
from starloom.devices.base import Device

# Other subclasses, such as masked arrays, have state besides their elements.
PLAIN_ARRAYS = (np.ndarray, np.memmap, np.recarray, np.matrix)


class BodyArray(GivenArray):
    def __init__(self, origin: Node | Subject, array: Any, device: Device | None) -> None:
        super().__init__(array, device)
        self.origin = origin
        self.is_written = isinstance(origin, Node) and origin.is_written
        self._bytes: ByteSet | None = None

    @classmethod
    def of(cls, node: Node, device: Device | None) -> "BodyArray":
        """For an array or a resident, given to a body that runs on this device."""
        return cls(node, *given_array(node, device))

    @property
    def subject(self) -> Subject:
        return Subject.of(self.origin) if isinstance(self.origin, Node) else self.origin

    @property
    def bytes(self) -> ByteSet:
        if self._bytes is None:
            self._bytes = bytes_of(self.array)
        return self._bytes

    def checksum(self) -> int:
        return zlib.crc32(self.read().tobytes())


def overlaps(arrays: list[BodyArray]) -> dict[BodyArray, list[BodyArray]]:
    """For each, the others that share memory with it."""
    shared: dict[BodyArray, list[BodyArray]] = {each: [] for each in arrays}
    directory = _core.Directory()
    by_number: dict[int, BodyArray] = {}
    on_device: dict[int, list[BodyArray]] = {}  # there, arrays are the same object or else apart
    for each in arrays:
        if each.device is None and each.array.nbytes:
            others = [by_number[number] for number in directory.overlapping(each.array)]
            by_number[directory.add(each.array)] = each
        else:
            others = list(on_device.setdefault(id(each.array), []))
            on_device[id(each.array)].append(each)
        shared[each] += others
        for other in others:
            shared[other].append(each)
    return shared


def may_move(array: Node) -> bool:
    """Whether it shows a buffer, such as a `bytearray`, that a body may resize or close."""
    return bool(array.parent and _is_buffer(array.parent) and array.parent.detail.by_reference)


def lasting_arrays(nodes: list[Node]) -> list[Node]:
    """Those that keep their memory alive, as an array that only shows a buffer does not."""
    return [n for n in nodes if n.kind == Kind.ARRAY and not (n.parent and _is_buffer(n.parent))]


def arrays_in(value: object) -> list[Array]:
    return [node.object for node in lasting_arrays(_core.describe_value(value))]


def _is_buffer(node: Node) -> bool:
    return node.kind == Kind.CUSTOM and node.detail.parts is BUFFER.parts
