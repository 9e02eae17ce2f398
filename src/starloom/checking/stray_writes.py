"""Notices a body's writes to memory that it did not declare as written."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from starloom.checking.arrays import BodyArray, overlaps
from starloom.checking.byte_sets import Array, ByteSet, bytes_at, bytes_of, merged, union
from starloom.checking.findings import WROTE_INPUT, WROTE_OUTSIDE, WROTE_UNDECLARED, Site, Subject
from starloom.data.host_view import address_of, owner_of
from starloom.errors import CheckError
from starloom.tasks.native_body import NativeBody

_SMALL_ARRAY_BYTES = 128 << 10  # all of such an array is watched when a task gets a part of it
_BESIDE = 64  # bytes watched on either side of each contiguous run
_NARROWEST_MARGIN, _WIDEST_MARGIN = 4096, 1 << 20
_LARGEST_MOVED = 16 << 20  # unless the task has most of it anyway
_ALIGNMENT, _GUARD_BYTE = 64, 0xA5


class _Watched(NamedTuple):
    array: BodyArray
    measure: Callable[[], object]
    before: object


class Watch:
    """Looks at the memory now, and compares it later. The arrays keep that memory alive."""

    def __init__(
        self,
        declared: list[BodyArray],
        captured: Iterable[BodyArray] = (),
        in_scope: Iterable[BodyArray] = (),
        beside: bool = True,
    ) -> None:
        written = [each for each in declared if each.is_written]
        self._written = union(each.bytes for each in written if each.device is None)
        self._written_on_device = {id(each.array) for each in written}
        self._inputs = self._whole(each for each in declared if not each.is_written)
        self._captured, self._in_scope = self._whole(captured), self._whole(in_scope)
        self._near: list[_Watched] = []
        self._far: list[_Watched] = []
        owners = set()
        for view in sorted(declared, key=lambda each: not each.is_written) if beside else ():
            owner = owner_of(view.array) if view.device is None else view.array
            if owner is view.array or not view.bytes or _is_mapped(owner):
                continue
            self._near += self._part(view, _surroundings(view))
            if owner.nbytes <= _SMALL_ARRAY_BYTES and id(owner) not in owners:
                owners.add(id(owner))
                self._far += self._part(view, bytes_of(owner))

    def changed_input(self) -> Subject | None:
        return next((each.subject for each in _changed(self._inputs)), None)

    def finding(self, site: Site) -> CheckError | None:
        """Blames any change on the body, so that must have had the process to itself."""
        if subject := self.changed_input():
            return site.finding(WROTE_INPUT, subject)
        if changed := _changed(self._captured):
            return site.finding(WROTE_UNDECLARED, changed[0].subject)
        if changed := _changed(self._near) or _changed(self._far):
            first, *more = [each for each in changed if each.is_written] or changed
            others = "".join(f" or {each.subject}" for each in more[:2])
            return site.finding(WROTE_OUTSIDE, first.subject, others=others)
        if changed := _changed(self._in_scope):
            return site.finding(WROTE_UNDECLARED, changed[0].subject)
        return None

    def _whole(self, arrays: Iterable[BodyArray]) -> list[_Watched]:
        watched = []
        for each in arrays:
            if each.device is None:
                watched += self._part(each, each.bytes)
            elif id(each.array) not in self._written_on_device:
                watched.append(_Watched(each, each.checksum, each.checksum()))
        return watched

    def _part(self, array: BodyArray, addresses: ByteSet) -> list[_Watched]:
        rest = addresses.minus(self._written)
        return [_Watched(array, rest.fingerprint, rest.fingerprint())] if rest else []


def _changed(watched: list[_Watched]) -> list[BodyArray]:
    return [array for array, measure, before in watched if measure() != before]


def _is_mapped(owner: Array) -> bool:
    """Whether other processes may share its memory."""
    base: Any = owner.base
    return isinstance(base.obj if isinstance(base, memoryview) else base, mmap.mmap)


def _margin_of(array: Array) -> int:
    """How far before or after a view a write goes if its index is off by one."""
    pitch = max(map(abs, array.strides), default=0)
    return min(max(pitch + _BESIDE, _NARROWEST_MARGIN), _WIDEST_MARGIN)


def _surroundings(view: BodyArray) -> ByteSet:
    """The view's bytes, and those nearby in the array that it is part of."""
    own, margin = view.bytes, _margin_of(view.array)
    low, high = byte_bounds(owner_of(view.array))
    starts, ends = own.starts - _BESIDE, own.ends + _BESIDE
    starts[0], ends[-1] = own.low - margin, own.high + margin
    return merged(np.maximum(starts, low), np.minimum(ends, high))


def call_with_guard_zones(
    call: Callable[[list[Any]], object],
    body: NativeBody,
    values: list[Any],
    arrays: list[BodyArray],
    site: Site,
) -> object:
    """Gives a native body copies of the arrays that lie at an end of their allocations.

    A write past such an end would damage the heap, where it could be neither seen nor survived.
    """
    typed = list(zip(values, body.prototype.parameters.values(), strict=False))
    returns, given = body.prototype.returns, set(map(id, values))
    has_addresses = (returns is not None and returns.passing != "v") or any(
        c_type.passing == "*" and not c_type.kind and isinstance(value, int) and value
        for value, c_type in typed
    )
    arrays = [each for each in arrays if id(each.array) in given and each.array.nbytes]
    if has_addresses or any(each.array.dtype.hasobject for each in arrays):
        return call(values)

    moved = _moved(arrays, {id(value) for value, c_type in typed if c_type.passing == "*"})
    copies = {each: BodyArray(each.origin, array, None) for each, array in moved.items()}
    by_id = {id(each.array): array for each, array in moved.items()}
    watch = Watch(list(copies.values()))
    before = {each: copy.bytes.checksum() for each, copy in copies.items() if each.is_written}
    try:
        return call([by_id.get(id(value), value) for value in values])
    finally:
        for each, checksum in before.items():
            if copies[each].bytes.checksum() != checksum:  # it may have written the original
                each.write(moved[each])
        if finding := watch.finding(site):
            raise finding


def _moved(arrays: list[BodyArray], as_pointers: set[int]) -> dict[BodyArray, Array]:
    moved: dict[BodyArray, Array] = {}
    by_owner: defaultdict[int, list[BodyArray]] = defaultdict(list)
    shared = overlaps(arrays)
    for each in arrays:
        array = each.array
        if id(array) in as_pointers and not array.flags.c_contiguous and not shared[each]:
            # The runtime would pack it into a buffer of just its size.
            zone, start = _guarded(array.nbytes, _margin_of(array), 0)
            moved[each] = np.ndarray(array.shape, array.dtype, zone, start)
            moved[each][...] = array
        else:
            by_owner[id(owner_of(array))].append(each)
    for group in by_owner.values():
        low, high = byte_bounds(owner_of(group[0].array))
        margin = max(_margin_of(each.array) for each in group)
        at_an_end = any(min(a.bytes.low - low, high - a.bytes.high) < margin for a in group)
        affordable = high - low <= max(_LARGEST_MOVED, 2 * sum(a.array.nbytes for a in group))
        if at_an_end and affordable and all(o in group for each in group for o in shared[each]):
            zone, start = _guarded(high - low, margin, low)
            zone[start : start + high - low] = bytes_at(low, high)
            for each in group:
                array, offset = each.array, start + address_of(each.array) - low
                moved[each] = np.ndarray(array.shape, array.dtype, zone, offset, array.strides)
    return moved


def _guarded(nbytes: int, margin: int, aligned_like: int) -> tuple[Array, int]:
    """New memory with a margin on either side, and the offset of the room between them."""
    zone = np.full(nbytes + 2 * margin + _ALIGNMENT, _GUARD_BYTE, np.uint8)
    return zone, margin + (aligned_like - address_of(zone) - margin) % _ALIGNMENT
