"""A call's arrays as its body gets them, in whichever memory they are."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from starloom.devices.base import Device
from starloom.runtime import _core
from starloom.runtime.checking.byte_sets import Array, ByteSet, bytes_of
from starloom.runtime.checking.findings import Name
from starloom.runtime.hooks import rebuild_container
from starloom.runtime.modes import MODES, Mode

MOST_NESTING = 100  # beyond it, the runtime refuses the call


class Port:
    def __init__(self, name: Name, mode: Mode | None, array: Any, device: Device | None) -> None:
        self.name, self.mode, self.array, self.device = name, mode, array, device
        self.is_written = writes(mode)
        self.is_out = mode is MODES["Out"]

    @functools.cached_property
    def bytes(self) -> ByteSet:
        return bytes_of(self.array)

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


def writes(mode: Mode | None) -> bool:
    return mode is not None and mode is not MODES["In"]


def read_from(device: Device, array: Any) -> Array:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    device.mark()  # starts any launches that are being held back
    return device.read(array)


def leaves(name: Name, value: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[Name, Any]]:
    """What is not a list, tuple or dict, at any depth."""
    if not isinstance(value, list | tuple | dict):
        yield name, value
    elif id(value) not in outer and len(outer) < MOST_NESTING:
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if not isinstance(item, int | float | str):
                yield from leaves(name.then(f"[{key!r}]"), item, (*outer, id(value)))


def mapped(value: Any, change: Callable[[Any], Any], outer: tuple[int, ...] = ()) -> Any:
    """A copy with its leaves changed. A container in which nothing changes stays itself."""
    if not isinstance(value, list | tuple | dict):
        return change(value)
    if id(value) in outer or len(outer) >= MOST_NESTING:
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    changed = [mapped(item, change, (*outer, id(value))) for item in items]
    if all(new is old for new, old in zip(changed, items, strict=True)):
        return value
    return rebuild_container(value, changed)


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
