"""One run, as step functions over one grid of times: what was going on at each instant."""

import numpy as np
import pyarrow as pa

from starloom.trace.arrays import Array, Flags, Ints, Reals, groups
from starloom.trace.errors import TraceError
from starloom.trace.model import Trace, known, matched, matching, numbers, texts
from starloom.trace.summarising import makespan_ns

BLOCKS = 16  # a run is cut into these, to see how much it scatters
_COLLECTIVE = r"(?s)(void )?[nr]ccl.*"


class Timeline:
    """Times are seconds from the run's start. Arrays of flags and counts have one per step.

    `tasks` are those that computed, in order of their ends. Collectives count as transfers.
    """

    def __init__(self, trace: Trace, label: str) -> None:
        self.trace = trace
        ran = known(trace.tasks, "start", "end", "worker").sort_by("end")
        is_collective = matching(ran, "name", _COLLECTIVE)
        self.tasks = tasks = ran.filter(~is_collective)
        if not len(tasks):
            causes = "".join(f" {note.message}" for note in trace.notes)
            raise TraceError(f"Run {label} holds no task that ran, so nothing to compare.{causes}")
        collectives, copies = ran.filter(is_collective), known(trace.transfers, "start", "end")
        messages = matched(trace.messages)
        self._find_window(ran, copies)

        self.start, self.end = self._spans(tasks)
        self.rank = numbers(tasks["rank"])
        self.name, self.names = texts(tasks, "name", "(unnamed)")
        submitted = np.minimum(self._times(tasks, "submitted"), self.start)
        moving = self._spans(copies), self._spans(collectives)
        sent, received = (self._times(messages, column) for column in ("sent", "received"))
        self._edges = np.unique(
            np.concatenate(
                [
                    [0, self.makespan],
                    submitted,
                    self.start,
                    self.end,
                    sent,
                    received,
                    *sum(moving, ()),
                ]
            )
        )
        self.running = self.count(self.start, self.end)
        self.workers = max(len(trace.workers), int(self.running.max(initial=1)))
        cores = np.clip(numbers(tasks["cores"], 1), 1, self.workers)
        self.is_full: Flags = self.count(self.start, self.end, cores) >= self.workers

        self.is_moving: Flags = self.count(*moving[0]) > 0
        self.is_moving |= self._all_ranks_in(collectives)
        self.is_moving |= self._awaited(messages, sent, np.maximum(sent, received), submitted)
        nothing = (self.running == 0) & ~self.is_moving
        self.knows_submissions = tasks["submitted"].null_count < len(tasks)
        is_queued = self.count(submitted, self.start) > 0
        self.idle = {
            "transfers": (self.running == 0) & self.is_moving,
            "program": nothing & ~is_queued,
            "queued": nothing & is_queued,
        }
        self.transfers = len(copies) + len(messages) + len(collectives)
        self.bytes = _total_bytes(copies, messages)
        # Two runs of one program are at about the same point of it at each of these.
        self._cuts = np.r_[0, self.end[np.arange(1, BLOCKS) * len(tasks) // BLOCKS], self.makespan]

    def _find_window(self, ran: pa.Table, copies: pa.Table) -> None:
        """A profiler's trace begins and ends with copies, where a runtime's has its makespan."""
        last = int(numbers(ran["end"]).max())
        first = last - makespan_ns(self.trace)
        if len(copies) and self.trace.metadata.format == "kineto":
            first = min(first, int(numbers(copies["start"]).min()))
            last = max(last, int(numbers(copies["end"]).max()))
        self._first, self.makespan = first, (last - first) / 1e9

    def _times(self, table: pa.Table, column: str) -> Reals:
        """What is unknown is at the start."""
        times: Reals = (numbers(table[column], self._first) - self._first) / 1e9
        return times.clip(0, self.makespan)

    def _spans(self, table: pa.Table) -> tuple[Reals, Reals]:
        start = self._times(table, "start")
        return start, np.maximum(start, self._times(table, "end"))

    def _all_ranks_in(self, collectives: pa.Table) -> Flags:
        """Until the last rank has come, the others only wait for it."""
        start, end = self._spans(collectives)
        inside = np.full(len(self.running), len(collectives) > 0)
        for _, rows in groups(numbers(collectives["rank"])):
            inside &= self.count(start[rows], end[rows]) > 0
        return inside

    def _awaited(self, messages: pa.Table, sent: Reals, received: Reals, submitted: Reals) -> Flags:
        """When a message was on its way to a rank whose program had asked for more work."""
        start, end = sent.copy(), received.copy()
        rows_of_rank = dict(groups(self.rank))
        for rank, rows in groups(numbers(messages["to_rank"])):
            if (own := rows_of_rank.get(rank)) is not None:
                own = own[self.start[own].argsort()]
                # The first submission among the tasks that were still to start, if any were.
                firsts = np.r_[np.minimum.accumulate(submitted[own][::-1])[::-1], 0]
                asked = firsts[self.start[own].searchsorted(end[rows])]
                start[rows] = np.clip(asked, start[rows], end[rows])
        return self.count(start, end) > 0

    def count(self, start: Reals, end: Reals, weights: Array | None = None) -> Array:
        """How many of these intervals, whose ends lie on the grid, hold each step."""
        opens, closes = (
            np.bincount(self._edges.searchsorted(times), weights, len(self._edges))
            for times in (start, end)
        )
        return np.cumsum(opens - closes)[:-1]

    def integral(self, rate: Array, start: Reals, end: Reals) -> Reals:
        """Of a step function, over each interval."""
        sums = np.r_[0.0, np.cumsum(rate * np.diff(self._edges))]
        return np.asarray(np.interp(end, self._edges, sums) - np.interp(start, self._edges, sums))

    def by_block(self, rate: Array) -> Reals:
        return self.integral(rate, self._cuts[:-1], self._cuts[1:])

    @property
    def block_lengths(self) -> Reals:
        return np.asarray(np.diff(self._cuts))

    def kinds(self, rows: Ints) -> list[str]:
        """The kinds of worker that ran these tasks, the busiest first."""
        table = self.trace.workers.to_pylist()
        kind_of = {(row["rank"], row["worker"]): row["kind"] for row in table}
        counts: dict[str, int] = {}
        for key, own in groups(self.rank[rows], numbers(self.tasks["worker"])[rows]):
            kind = kind_of.get(key) or "unknown"  # type: ignore[arg-type]
            counts[kind] = counts.get(kind, 0) + len(own)
        return sorted(counts, key=lambda kind: -counts[kind])


def _total_bytes(*tables: pa.Table) -> int | None:
    sized = [known(table, "bytes") for table in tables]
    if any(map(len, tables)) and not any(map(len, sized)):
        return None
    return sum(int(numbers(table["bytes"]).sum()) for table in sized)
