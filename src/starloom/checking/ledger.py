"""Remembers the arrays that tasks were given, to notice a change before they are handed back."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from starloom import _core
from starloom.checking import findings
from starloom.checking.byte_sets import Array, ByteSet, bytes_of, owner_of, union
from starloom.checking.findings import Name, Site
from starloom.errors import CheckError
from starloom.signals import RLock

_PIECE_BYTES = 1 << 20  # so that a task on a tile does not pay for all of a large view
_FIRST_SWEEP_BYTES = 32 << 20
_ENTRY_BYTES = 2048  # roughly what an entry itself takes


@dataclass(eq=False)
class _Entry:
    key: object
    number: int
    owner: Array | None
    site: Site
    name: Name
    bytes: ByteSet
    checksum: int
    is_whole: bool


class Ledger:
    """No entry covers a byte that is on loan to a writer, so any can be verified at any time."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._directory = _core.Directory()
        self._by_number: dict[int, _Entry] = {}
        self._by_key: dict[object, _Entry] = {}
        self._brief: dict[_Entry, None] = {}  # those that any wait hands back
        self._loans: dict[object, ByteSet] = {}
        self._owners: set[int] = set()
        self._kept_bytes, self._sweep_at = 0, _FIRST_SWEEP_BYTES

    @property
    def is_empty(self) -> bool:
        return not self._by_number

    def hold(self, array: Array, site: Site, name: Name, is_brief: bool) -> list[CheckError]:
        """Like the other methods, it returns what it found on the way. Each is found once."""
        found: list[CheckError] = []
        with self._lock:
            for piece in _pieces(array):
                key = _core.view_key(piece)
                if earlier := self._by_key.get(key):
                    if earlier.is_whole:
                        if not is_brief:
                            self._brief.pop(earlier, None)
                        continue
                    found += self._changes([earlier])
                    self._remove(earlier)
                self._add(key, piece, site, name, is_brief)
            if self._kept_bytes > self._sweep_at:
                found += self._sweep()
        return found

    def verify(self, arrays: Iterable[Array] | None = None) -> list[CheckError]:
        with self._lock:
            return self._changes(self._overlapping(arrays))

    def verify_inputs(self, arrays: Iterable[Array]) -> list[CheckError]:
        """A view that has an entry of its own needs no look at those that overlap it."""
        with self._lock:
            entries: dict[_Entry, None] = {}
            for piece in (piece for array in arrays for piece in _pieces(array)):
                own = self._by_key.get(_core.view_key(piece))
                entries |= dict.fromkeys(
                    [own] if own and own.is_whole else self._overlapping([piece])
                )
            return self._changes(list(entries))

    def pass_on(self, array: Array, site: Site, name: Name) -> None:
        """It has just been verified, so a later change concerns this call."""
        with self._lock:
            for piece in _pieces(array):
                if entry := self._by_key.get(_core.view_key(piece)):
                    entry.site, entry.name = site, name

    def release(self, arrays: list[Array] | None) -> None:
        """Stop watching these bytes, or all. Verify them first."""
        with self._lock:
            if arrays is None:
                for entry in list(self._by_number.values()):
                    self._remove(entry)
                self._owners, self._kept_bytes, self._sweep_at = set(), 0, _FIRST_SWEEP_BYTES
            elif entries := self._overlapping(arrays):
                released = union(map(bytes_of, arrays))
                for entry in entries:
                    self._shrink(entry, released)

    def release_brief(self) -> list[CheckError]:
        with self._lock:
            entries = list(self._brief)
            found = self._changes(entries)
            for entry in entries:
                self._remove(entry)
            return found

    def lend(self, key: object, arrays: list[Array]) -> None:
        """They may change, and can't be held, until `end_loan`."""
        with self._lock:
            self.release(arrays)
            self._loans[key] = union(map(bytes_of, arrays))

    def end_loan(self, key: object) -> None:
        with self._lock:
            self._loans.pop(key, None)

    def _add(self, key: object, piece: Array, site: Site, name: Name, is_brief: bool) -> None:
        whole = free = bytes_of(piece)
        for lent in self._loans.values():
            free = free.minus(lent)
        if not free:
            return
        owner, number = owner_of(piece), self._directory.add(piece)
        entry = _Entry(key, number, owner, site, name, free, free.checksum(), free is whole)
        self._by_key[key] = self._by_number[number] = entry
        if is_brief:
            self._brief[entry] = None
        self._count(owner)

    def _count(self, owner: Array) -> None:
        self._kept_bytes += _ENTRY_BYTES + (0 if id(owner) in self._owners else owner.nbytes)
        self._owners.add(id(owner))

    def _shrink(self, entry: _Entry, released: ByteSet) -> None:
        rest = entry.bytes.minus(released)
        if not rest:
            self._remove(entry)
        elif rest is not entry.bytes:
            entry.bytes, entry.checksum, entry.is_whole = rest, rest.checksum(), False

    def _remove(self, entry: _Entry) -> None:
        del self._by_key[entry.key], self._by_number[entry.number]
        self._brief.pop(entry, None)
        self._directory.remove(entry.number)

    def _overlapping(self, arrays: Iterable[Array] | None) -> list[_Entry]:
        if arrays is None:
            return list(self._by_number.values())
        numbers = {number for array in arrays for number in self._directory.overlapping(array)}
        return [self._by_number[number] for number in sorted(numbers)]

    def _changes(self, entries: list[_Entry]) -> list[CheckError]:
        changed = [entry for entry in entries if entry.bytes.checksum() != entry.checksum]
        if not changed:
            return []
        # One change may show in many entries, also in some that were not asked about.
        for entry in self._by_number.values():
            checksum = entry.bytes.checksum()
            if checksum != entry.checksum and any(entry.owner is c.owner for c in changed):
                entry.checksum = checksum
        first_by_owner = {id(entry.owner): entry for entry in reversed(changed)}
        return [findings.changed_array(e.site, e.name) for e in reversed(first_by_owner.values())]

    def _sweep(self) -> list[CheckError]:
        """Let go of the arrays that the program has dropped, after a last look at them."""
        found = self.verify()
        entries = [(entry, weakref.ref(entry.owner)) for entry in self._by_number.values()]
        for entry, _ in entries:
            entry.owner = None
        self._owners, self._kept_bytes = set(), 0
        for entry, reference in entries:
            entry.owner = reference()
            if entry.owner is None:
                self._remove(entry)
            else:
                self._count(entry.owner)
        self._sweep_at = max(2 * self._kept_bytes, _FIRST_SWEEP_BYTES)
        return found


def _pieces(array: Array) -> Iterator[Array]:
    axes = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    if array.nbytes <= _PIECE_BYTES or not axes:
        yield array
        return
    axis = max(axes, key=lambda axis: abs(array.strides[axis]))
    step = max(array.shape[axis] * _PIECE_BYTES // array.nbytes, 1)
    for start in range(0, array.shape[axis], step):
        yield array[(*[slice(None)] * axis, slice(start, start + step))]
