"""Moves a native body's arrays away from the ends of their allocations.

A write past such an end would damage the heap, where it could neither be seen nor survived.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from starloom.checking.byte_sets import (
    Array,
    address_of,
    bytes_at,
    margin_of,
    owner_of,
    span_of,
)
from starloom.checking.findings import Site
from starloom.checking.ports import Port, overlaps
from starloom.checking.watch import Watch
from starloom.tasks.native_body import NativeBody

_LARGEST_OWNER = 16 << 20  # unless the task has most of it anyway
_ALIGNMENT = 64
_GUARD = 0xA5


def call_guarded(
    call: Callable[[list[Any]], object],
    body: NativeBody,
    values: list[Any],
    ports: list[Port],
    site: Site,
) -> object:
    c_types = list(body.prototype.parameters.values())
    passing = {id(value): c_type.passing for value, c_type in zip(values, c_types, strict=False)}
    returns = body.prototype.returns
    has_addresses = (returns is not None and returns.passing != "v") or any(
        c_type.passing == "*" and not c_type.kind and isinstance(value, int) and value
        for value, c_type in zip(values, c_types, strict=False)
    )
    given = set(map(id, values))
    ports = [port for port in ports if id(port.array) in given and port.array.nbytes]
    if has_addresses or any(port.array.dtype.hasobject for port in ports):
        return call(values)

    moved = _moved(ports, passing)
    copies = {port: port.moved_to(array, None) for port, array in moved.items()}
    by_id = {id(port.array): array for port, array in moved.items()}
    watch = Watch(list(copies.values()))
    before = {port: copy.bytes.checksum() for port, copy in copies.items() if port.is_written}
    try:
        return call([by_id.get(id(value), value) for value in values])
    finally:
        for port, checksum in before.items():
            if copies[port].bytes.checksum() != checksum:  # it may know the original's address
                port.write(moved[port])
        if finding := watch.finding(site):
            raise finding


def _moved(ports: list[Port], passing: dict[int, str]) -> dict[Port, Array]:
    moved: dict[Port, Array] = {}
    by_owner: dict[int, list[Port]] = {}
    shared = overlaps(ports)
    for port in ports:
        array = port.array
        if passing.get(id(array)) == "*" and not array.flags.c_contiguous and not shared[port]:
            # The runtime would pack it into a buffer of just its size.
            arena, start = _arena(array.nbytes, margin_of(array), 0)
            moved[port] = np.ndarray(array.shape, array.dtype, arena, start)
            moved[port][...] = array
        else:
            by_owner.setdefault(id(owner_of(array)), []).append(port)
    for group in by_owner.values():
        low, high = span_of(owner_of(group[0].array))
        margin = max(margin_of(port.array) for port in group)
        at_an_end = any(min(p.bytes.low - low, high - p.bytes.high) < margin for p in group)
        affordable = high - low <= max(_LARGEST_OWNER, 2 * sum(p.array.nbytes for p in group))
        if at_an_end and affordable and all(o in group for port in group for o in shared[port]):
            arena, start = _arena(high - low, margin, low)
            arena[start : start + high - low] = bytes_at(low, high)
            for port in group:
                array, offset = port.array, start + address_of(port.array) - low
                moved[port] = np.ndarray(array.shape, array.dtype, arena, offset, array.strides)
    return moved


def _arena(nbytes: int, margin: int, aligned_like: int) -> tuple[Array, int]:
    arena = np.full(nbytes + 2 * margin + _ALIGNMENT, _GUARD, np.uint8)
    return arena, margin + (aligned_like - address_of(arena) - margin) % _ALIGNMENT
