"""Makes the calls of the recorded program again, on stand-ins for its tasks and arrays."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom import _core
from starloom.errors import DependencyError
from starloom.replay.costs import ReplayCosts
from starloom.replay.events import SUBMIT, events
from starloom.replay.gil import turns_ns
from starloom.replay.recorded import RecordedRun
from starloom.replay.stand_ins import MODE_OF, Regions, StandIns
from starloom.simulation.costs import KnownCall
from starloom.tasks.task import Task
from starloom.trace.recording import layout

_BLOCK = 1 << 14


class Program:
    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._events = ids, what, values, _ = events(run)
        regions = run.file.records("regions")
        sizes = dict(zip(regions["region"].tolist(), regions["bytes"].tolist(), strict=True))
        self._regions = Regions(sizes, set(values[what == layout.FREE].tolist()))
        self._overlaps = {  # ordered, as they were found
            (first, second): None
            for first, second in run.file.records("overlaps").tolist()
            if first != second and sizes.get(first) and sizes.get(second)
        }

        users, self._values, self._modes = run.file.accesses()
        arrays = [region for region, size in sizes.items() if size]
        unreducible = (self._modes == layout.REDUCE) & ~np.isin(self._values, arrays)
        self._modes[unreducible] = layout.COMMUTE
        task_ids = run.tasks["id"].astype(np.int64)
        self._spans = users.searchsorted(task_ids), users.searchsorted(task_ids, "right")

        follows, asks = self._modes == layout.AFTER, what == layout.OUTCOME
        named = (users - self._values)[follows], (ids - values)[asks]
        self._futures: dict[int, _core.Future[Any] | None] = dict.fromkeys(
            np.concatenate(named).tolist()
        )

    def submit(self, session: _core.Session, costs: ReplayCosts) -> None:
        self._link_overlaps(session)
        stand_ins = StandIns(costs.has_cpus)
        entries = np.unique(self._run.tasks["entry"]).tolist()
        calls = {entry: costs.call(entry) for entry in entries}
        tasks = _rows(
            *(self._run.tasks[name] for name in ("id", "entry", "priority", "outcome")),
            self._own_seconds(),
            *self._spans,
        )
        for (next_id, what), group, frees in self._steps():
            if what != SUBMIT:
                session.replay(sum(pause for _, pause in group), 0, math.nan)
                self._ask(session, next_id, what, [value for value, _ in group])
                self._free(frees)
                continue
            id, entry, priority, outcome, seconds, first, last = next(tasks)
            task, arguments = self._call(id, calls[entry], priority, slice(first, last), stand_ins)
            # These were freed when their tasks ended, perhaps while this call waited for room.
            self._free(frees)
            session.replay(group[0][1], costs.recorded_places[entry], seconds)
            future = task(*arguments)
            del arguments
            if outcome in (layout.SKIPPED, layout.CANCELLED):
                future.cancel()
            if id in self._futures:
                self._futures[id] = future

    def _steps(self) -> Iterator[tuple[tuple[int, int], list[tuple[int, float]], list[int]]]:
        """Each event, with the others of one `wait` or `acquire`, and the frees that follow."""
        key, group, frees = None, [], []
        for next_id, what, value, pause in _rows(*self._events):
            if what == layout.FREE:
                frees.append(value)
            elif what < layout.OUTCOME and (next_id, what) == key:
                group.append((value, pause))
            else:
                if key is not None:
                    yield key, group, frees
                key, group, frees = (next_id, what), [(value, pause)], []
        if key is not None:
            yield key, group, frees

    def _free(self, regions: list[int]) -> None:
        for region in regions:
            self._regions.pop(region, None)

    def _ask(self, session: _core.Session, next_id: int, what: int, values: list[int]) -> None:
        if what == layout.DRAIN:
            session.drain()
        elif what == layout.HAND_BACK:
            session.hand_back()
        elif what == layout.OUTCOME:
            if (future := self._futures[next_id - values[0]]) is not None:
                future.done()  # which waits, in a simulation
        elif what < layout.OUTCOME:
            data = tuple(self._regions[region] for region in values)
            if what == layout.REDUCE and not all(isinstance(one, np.ndarray) for one in data):
                what = layout.COMMUTE
            with suppress(DependencyError):
                session.hold(data, MODE_OF[what], "acquire()", checked=False).release()

    def _call(
        self, id: int, known: KnownCall | None, priority: int, span: slice, stand_ins: StandIns
    ) -> tuple[Any, list[object]]:
        modes, values = self._modes[span].tobytes(), self._values[span].tolist()
        count = len(modes.rstrip(bytes([layout.AFTER])))
        modes, regions = modes[:count], values[:count]
        task, index = stand_ins.find(known, modes)
        earlier = (self._futures[id - distance] for distance in values[count:])
        after = [future for future in earlier if future is not None]
        on = "cpu" if self._overlaps and self._needs_cpu(task, regions, modes) else None
        arguments = [index, *(self._regions[region] for region in regions)]
        if priority or after or on:
            return task.options(priority=priority, after=after, on=on), arguments
        return task, arguments

    def _needs_cpu(self, task: Task[None], regions: list[int], modes: bytes) -> bool:
        """A device can't take a written argument that overlaps another."""
        if all(body.kind == "cpu" for body in task.definition.implementations):
            return False
        written = [r for r, mode in zip(regions, modes, strict=True) if mode != layout.IN]
        pairs = itertools.product(written, regions)
        return any((a, b) in self._overlaps or (b, a) in self._overlaps for a, b in pairs)

    def _link_overlaps(self, session: _core.Session) -> None:
        if not self._overlaps:
            return
        self._regions.join(self._overlaps)
        rows = {r: row for row, r in enumerate({r: 0 for pair in self._overlaps for r in pair})}
        pairs = [(rows[first], rows[second]) for first, second in self._overlaps]
        _core.overlap_in_simulation(session, [self._regions[region] for region in rows], pairs)

    def _own_seconds(self) -> NDArray[np.float64]:
        """Each task's recorded time. NaN where it equals its entry's, which is more exact."""
        run, tasks = self._run, self._run.tasks
        seconds: NDArray[np.float64] = (tasks["end"] - tasks["start"]).clip(0) / 1e9
        if run.simulated:
            bare = (seconds - run.machine.task_overhead_s).clip(0)
            seconds = np.where(run.serial, seconds, bare)
            seconds[np.isclose(bare, tasks["predicted_s"], rtol=2e-7, atol=1e-9)] = math.nan
        elif run.serial.any():
            seconds[run.serial] = turns_ns(run.file, tasks, run.serial) / 1e9
        return np.where(tasks["outcome"] > layout.FAILED, 0.0, seconds)


def _rows(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    for first in range(0, len(columns[0]), _BLOCK):
        yield from zip(*(c[first : first + _BLOCK].tolist() for c in columns), strict=True)
