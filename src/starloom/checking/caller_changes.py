"""Notices when the program changes an array or an object before a wait has handed it back."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starloom import _core
from starloom.checking.arrays import arrays_in, lasting_arrays
from starloom.checking.byte_sets import Array, ByteSet, bytes_of, union
from starloom.checking.findings import CHANGED_ARRAY, CHANGED_OBJECT, Site, Subject
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.nodes import Node
from starloom.data.host_view import owner_of
from starloom.errors import CheckError
from starloom.signals import RLock, shielded

_PIECE_BYTES = 1 << 20  # so that a task on a tile does not pay for all of a large view
_FIRST_SWEEP_BYTES = 32 << 20
_ENTRY_BYTES = 2048  # roughly what an entry itself takes
_MOST_OBJECTS = 1024  # older ones get a last look, so that their memory can be freed


@dataclass(eq=False)
class _Entry:
    """The checksum of one piece of an array that a task was given."""

    key: object
    number: int  # in the directory
    owner: Array | None  # it keeps the memory alive
    site: Site
    subject: Subject
    bytes: ByteSet
    checksum: int
    is_whole: bool  # or else some of the piece has been handed back, or was being written


class CallerChanges:
    """Keeps checksums of the arrays that tasks were given, and the parts of objects they write.

    No checksum covers a byte that may rightly change, so any can be verified at any time. Each
    change is found once, and is kept until `take_finding`.
    """

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = RLock()  # for all that follows
        self._found: list[CheckError] = []
        self._objects: dict[object, tuple[Site, Node, tuple[Any, ...]]] = {}
        self._directory = _core.Directory()
        self._by_number: dict[int, _Entry] = {}
        self._by_key: dict[object, _Entry] = {}
        self._indirect: dict[_Entry, None] = {}  # arrays in objects, closures and globals
        self._ignored: dict[object, ByteSet] = {}
        self._owners: set[int] = set()
        self._kept_bytes, self._sweep_at = 0, _FIRST_SWEEP_BYTES

    def _locked(self) -> RLock:
        if self._process != os.getpid():  # after a fork, the lock's holder may not exist
            CallerChanges.__init__(self)
        return self._lock

    def take_finding(self) -> CheckError | None:
        with self._locked():
            return self._found.pop(0) if self._found else None

    def remember_arrays(self, site: Site, nodes: Iterable[Node]) -> None:
        with self._locked():
            for node in nodes:
                for piece in _pieces(node.object):
                    self._add(piece, site, node)
            if self._kept_bytes > self._sweep_at:
                self._sweep()

    # From Python 3.12, a signal at the end of a loop with an `if` can skip the exit of a `with`.
    @shielded
    def remember_objects(self, site: Site, nodes: list[Node]) -> None:
        with self._locked():
            for node in nodes:
                if node.holder and node.is_written and not node.reduction:
                    self._release_objects([_key_of(node)])  # it is there if its task never ran
                    self._objects[_key_of(node)] = site, node, node.holder.read()
            if len(self._objects) > 2 * _MOST_OBJECTS:
                self._release_objects(list(self._objects)[:-_MOST_OBJECTS])

    def verify(self, arrays: Iterable[Array] | None = None) -> None:
        """Looks for changes in these arrays, or in all."""
        with self._locked():
            self._verify(self._overlapping(arrays))

    def verify_before_task(self, nodes: list[Node], also_written: Iterable[Array] = ()) -> None:
        with self._locked():
            entries = self._overlapping(also_written)
            for node in lasting_arrays(nodes):
                for piece in _pieces(node.object):
                    # An input with an entry of its own needs no look at those that overlap it.
                    own = None if node.is_written else self._by_key.get(_core.view_key(piece))
                    entries += [own] if own and own.is_whole else self._overlapping([piece])
            self._verify(list(dict.fromkeys(entries)))

    @shielded
    def pass_to_body(self, nodes: list[Node], also_written: list[Array]) -> None:
        """Raises if what a body is about to get has changed. It may then change its objects."""
        with self._locked():
            earlier = len(self._found)
            self.verify_before_task(nodes, also_written)
            has_opaque = any(node.kind == Kind.OPAQUE for node in nodes)  # it may lead to any
            keys = self._objects if has_opaque else [_key_of(n) for n in nodes if n.holder]
            self._release_objects(list(keys))
            if len(self._found) > earlier:
                raise self._found.pop(earlier)

    def accept_all(self) -> None:
        """Takes the arrays' present bytes as the right ones."""
        with self._locked():
            for entry in self._by_number.values():
                entry.checksum = entry.bytes.checksum()

    def release_indirect(self) -> None:
        """Any kind of wait hands back the objects, and the arrays that no task got directly."""
        with self._locked():
            self._release_objects(list(self._objects))
            self._verify(entries := list(self._indirect))
            for entry in entries:
                self._remove(entry)

    def hand_back(self, data: object) -> None:
        """The program may change the arrays in this value again, or with None all."""
        self.release_indirect()
        if data is None or self._by_number:
            arrays = None if data is None else arrays_in(data)
            self.verify(arrays)
            self.forget(arrays)

    @shielded
    def forget(self, arrays: list[Array] | None) -> None:
        """Stops watching these bytes, or all. Verify them first."""
        with self._locked():
            entries = self._overlapping(arrays)
            forgotten = union(map(bytes_of, arrays)) if arrays and entries else None
            for entry in entries:
                if forgotten is None or not (rest := entry.bytes.minus(forgotten)):
                    self._remove(entry)
                elif rest is not entry.bytes:
                    entry.bytes, entry.checksum, entry.is_whole = rest, rest.checksum(), False
            if arrays is None:
                self._sweep()

    @contextmanager
    def ignoring(self, arrays: list[Array]) -> Iterator[None]:
        """Inside this block the arrays may change, and no new entry covers them."""
        key = object()
        with self._locked():
            self.forget(arrays)
            self._ignored[key] = union(map(bytes_of, arrays))
        try:
            yield
        finally:
            with self._locked():
                self._ignored.pop(key, None)

    def clear(self) -> list[CheckError]:
        """Lets go of everything, and returns the findings that nobody has taken."""
        with self._locked():
            self.forget(None)
            self._objects.clear()
            found, self._found = self._found, []
            return found

    def _release_objects(self, keys: list[object]) -> None:
        released = [self._objects.pop(key) for key in keys if key in self._objects]
        first_by_site = {
            site: node
            for site, node, before in reversed(released)
            if node.holder and not node.holder.holds(before)
        }
        self._found += [site.finding(CHANGED_OBJECT, node) for site, node in first_by_site.items()]

    def _add(self, piece: Array, site: Site, node: Node) -> None:
        key, subject = _core.view_key(piece), Subject.of(node)
        if (earlier := self._by_key.get(key)) and earlier.is_whole:
            earlier.site, earlier.subject = site, subject
            if node.is_direct:
                self._indirect.pop(earlier, None)
            return
        if earlier:
            self._verify([earlier])
            self._remove(earlier)
        whole = rest = bytes_of(piece)
        for ignored in self._ignored.values():
            rest = rest.minus(ignored)
        if not rest:
            return
        owner, number = owner_of(piece), self._directory.add(piece)
        entry = _Entry(key, number, owner, site, subject, rest, rest.checksum(), rest is whole)
        self._by_key[key] = self._by_number[number] = entry
        if not node.is_direct:
            self._indirect[entry] = None
        self._count(owner)

    def _count(self, owner: Array) -> None:
        self._kept_bytes += _ENTRY_BYTES + (0 if id(owner) in self._owners else owner.nbytes)
        self._owners.add(id(owner))

    def _remove(self, entry: _Entry) -> None:
        del self._by_key[entry.key], self._by_number[entry.number]
        self._indirect.pop(entry, None)
        self._directory.remove(entry.number)

    def _overlapping(self, arrays: Iterable[Array] | None) -> list[_Entry]:
        if arrays is None:
            return list(self._by_number.values())
        numbers = {number for array in arrays for number in self._directory.overlapping(array)}
        return [self._by_number[number] for number in sorted(numbers)]

    def _verify(self, entries: list[_Entry]) -> None:
        changed: dict[int, _Entry] = {}  # the first of each owner
        for entry in entries:
            if entry.bytes.checksum() != entry.checksum:
                changed.setdefault(id(entry.owner), entry)
        self._found += [each.site.finding(CHANGED_ARRAY, each.subject) for each in changed.values()]
        # One change may show in many entries, also in some that were not asked about.
        for entry in self._by_number.values() if changed else ():
            if id(entry.owner) in changed:
                entry.checksum = entry.bytes.checksum()

    def _sweep(self) -> None:
        """Lets go of the arrays that the program has dropped, after a last look at them."""
        self.verify()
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


def _key_of(holder: Node) -> object:
    return id(holder.object), holder.detail if holder.kind == Kind.VARIABLE else None


def _pieces(array: Array) -> Iterator[Array]:
    axes = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis]]
    if array.nbytes <= _PIECE_BYTES or not axes:
        yield array
        return
    axis = max(axes, key=lambda axis: abs(array.strides[axis]))
    step = max(array.shape[axis] * _PIECE_BYTES // array.nbytes, 1)
    for start in range(0, array.shape[axis], step):
        yield array[(*[slice(None)] * axis, slice(start, start + step))]
