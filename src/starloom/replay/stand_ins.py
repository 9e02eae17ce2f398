"""What takes the place of the recorded arrays and tasks."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.host_view import array_at
from starloom.data.modes import MODES
from starloom.devices.registry import kinds_in
from starloom.simulation.costs import KnownCall, StandIn
from starloom.tasks.task import Task

MODE_OF = tuple(MODES.values())  # by its number in a trace
_MOST_CALLS = 256  # well below the footprints that the extension tells apart for one task
_UNMAPPED = 1 << 60  # no memory has an address from here up
_BYTE = np.dtype(np.uint8)


class Regions(dict[int, object]):
    """An array for each region, which is never touched, or an object if it has no bytes."""

    def __init__(self, sizes: dict[int, int], freed: set[int]) -> None:
        self._sizes = sizes
        self._freed = freed
        self._address = _UNMAPPED

    def __missing__(self, region: int) -> object:
        self[region] = made = self._make(self._sizes.get(region, 0), region in self._freed)
        return made

    def join(self, overlaps: Iterable[tuple[int, int]]) -> None:
        """Regions that overlap were views of one array, so they are freed together."""
        neighbours = defaultdict[int, list[int]](list)
        for first, second in overlaps:
            neighbours[first].append(second)
            neighbours[second].append(first)
        for start in list(neighbours):
            if start not in neighbours:
                continue
            group, unseen = [], [start]
            while unseen:
                if (region := unseen.pop()) in neighbours:
                    group.append(region)
                    unseen += neighbours.pop(region)
            ends = [0, *accumulate(self._sizes[region] for region in group)]
            whole: Any = self._make(ends[-1], not self._freed.isdisjoint(group))
            self.update(zip(group, (whole[a:b] for a, b in pairwise(ends)), strict=True))

    def _make(self, size: int, is_freed: bool) -> object:
        if size <= 0:
            return object()
        if is_freed:  # the simulator follows the life of an array that owns its memory
            with suppress(MemoryError):
                return np.empty(size, _BYTE)
        self._address += size
        return array_at(self._address - size, (size,), (1,), _BYTE, None)


class StandIns:
    """Calls of one recorded task share a stand-in, since policies keep a queue for each task."""

    def __init__(self, has_cpus: bool) -> None:
        self._has_cpus = has_cpus
        self._found: dict[tuple[KnownCall | None, bytes], tuple[Task[None], int]] = {}
        self._open: dict[object, StandIn] = {}

    def find(self, call: KnownCall | None, modes: bytes) -> tuple[Task[None], int]:
        """The task and its first argument. With no call, one that only carries order."""
        if (call, modes) not in self._found:
            self._found[call, modes] = self._add(call, modes) if call else (self._order(modes), 0)
        return self._found[call, modes]

    def _add(self, call: KnownCall, modes: bytes) -> tuple[Task[None], int]:
        name = call.ways[0].key.task
        kinds = tuple(dict.fromkeys(way.key.kind for way in call.ways))
        # A call known by its size alone comes with arrays of many shapes.
        cores = call.footprint.cores
        key = (name, kinds, modes, cores, call if call.footprint.size_only else None)
        task = self._open.get(key)
        if task is None or len(task.calls) == _MOST_CALLS:
            task = StandIn(_body, name, kinds, None, _named(modes), {}, "call", threads=cores)
            self._open[key] = task
            task.calls = []
        task.calls.append(call)
        return task, len(task.calls) - 1

    def _order(self, modes: bytes) -> Task[None]:
        task: Task[None] = Task(_body, "bookkeeping", kinds_in(), None, _named(modes), {}, cost=0)
        if self._has_cpus:  # only CPU workers run the runtime's own jobs
            _core.make_internal(task)
        return task


def _body(call: int, *arguments: object) -> None:
    """A simulation runs no body."""


def _named(modes: bytes) -> dict[int, object]:
    return {position: MODE_OF[mode] for position, mode in enumerate(modes, 1)}
