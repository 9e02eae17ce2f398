"""The bytes that go along each edge, and the data that each task belongs to."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from starloom.replay.graph.recorded import GraphRun
from starloom.trace.arrays import Ints, find_rows, pick
from starloom.trace.model import known, numbers, texts

Datum = tuple[int, int]  # a rank and a region

_READS = ("in", "inout", "commute")
_WRITES = ("out", "inout", "commute", "reduce")


class Flows:
    def __init__(self, run: GraphRun) -> None:
        self._run = run

    @cached_property
    def _uses(self) -> dict[int, list[tuple[Datum, str, int]]]:
        """Each task's data in the order of its arguments, with their modes and bytes."""
        trace = self._run.trace
        accesses = known(trace.accesses, "task", "region")
        rank, task, region = (numbers(accesses[key]) for key in ("rank", "task", "region"))
        rows = find_rows([numbers(trace.tasks[key]) for key in ("rank", "id")], [rank, task])
        data = find_rows([numbers(trace.data[key]) for key in ("rank", "region")], [rank, region])
        sizes = pick(numbers(trace.data["bytes"]), data, 0).clip(0)
        codes, modes = texts(accesses, "mode")
        uses = defaultdict(list)
        columns = (column.tolist() for column in (rows, rank, region, codes, sizes))
        for row, own_rank, own_region, code, nbytes in zip(*columns, strict=True):
            uses[row].append(((own_rank, own_region), modes[code], nbytes))
        return uses

    @cached_property
    def nbytes(self) -> Ints:
        """A message's own size, or else what the earlier task wrote and the later one reads."""
        run = self._run
        nbytes = run.message_bytes.copy()
        local = np.flatnonzero(~run.is_message)
        ends = zip(run.before[local].tolist(), run.after[local].tolist(), strict=True)
        nbytes[local] = [self._between(*pair) for pair in ends]
        return np.asarray(nbytes)

    def _between(self, before: int, after: int) -> int:
        earlier, later = self._uses[before], self._uses[after]
        written = {datum: n for datum, mode, n in earlier if mode in _WRITES}
        read = {datum: n for datum, mode, n in later if mode in _READS}
        if not {use[0] for use in earlier}.isdisjoint(use[0] for use in later):
            return sum(written[datum] for datum in written.keys() & read.keys())
        # They name different views of one array, as with the edge of a neighbour's tile.
        return min(max(written.values(), default=0), min(read.values(), default=0))

    def homes(self) -> list[Datum]:
        """The data whose owner runs each task: the first that it writes, or else reads."""
        homes = []
        for row in range(self._run.size):
            uses = self._uses[row]
            written = (datum for datum, mode, _ in uses if mode in _WRITES and mode != "reduce")
            read = (datum for datum, mode, _ in uses if mode == "in")
            homes.append(next(written, None) or next(read, (-1, row)))
        return homes
