"""One run, as step functions over one grid of times: what was going on at each instant."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from starloom.trace import disk
from starloom.trace.arrays import Array, Flags, Ints, Reals, groups
from starloom.trace.errors import TraceError
from starloom.trace.model import (
    Trace,
    conform,
    known,
    matched,
    matching,
    numbers,
    text_column,
    texts,
)
from starloom.trace.recording.reader import TRANSFER_WAIT
from starloom.trace.span_names import activity, any_is_mpi, is_collective_kernel
from starloom.trace.summarising import task_times
from starloom.trace.windows import active_stretches, elapsed

BLOCKS = 16  # a run is cut into these, to see how much it scatters
_TELLING_SHARE = 0.1  # of the time in tasks
_WAITS = ("blocked", "sleep", "synchronisation", "data_loader")


class Timeline:
    """Times are seconds from the run's start. Arrays of flags and counts have one per step.

    `tasks` are those that computed, in order of their ends. Collectives count as transfers.
    """

    def __init__(self, trace: Trace, label: str) -> None:
        self.trace = trace
        ran = known(trace.tasks, "start", "end", "worker").sort_by("end")
        is_collective, waits = _roles(trace, ran)
        tasks = ran.filter(~(is_collective | waits))
        if not len(tasks) and trace.metadata.format == "paje" and any_is_mpi(texts(ran, "name")[1]):
            tasks = _between_calls(ran)
        self.tasks = tasks
        self._calls = ran.filter(is_collective | waits)
        if not len(tasks):
            causes = "".join(f" {note.message}" for note in trace.notes)
            raise TraceError(
                f"Run {label} holds no task that computed, so nothing to compare.{causes}"
            )
        collectives, copies = ran.filter(is_collective), known(trace.transfers, "start", "end")
        messages = matched(trace.messages)
        starts, ends = task_times(trace, ran)
        if _is_profiled(trace):  # a runtime may bring data home long after its makespan
            starts, ends = (
                np.r_[starts, numbers(copies["start"])],
                np.r_[ends, numbers(copies["end"])],
            )
        self._counted = active_stretches(trace, starts, np.maximum(starts, ends))
        self.makespan = int((self._counted[1] - self._counted[0]).sum()) / 1e9

        self.start, self.end = self._spans(tasks)
        self.rank = numbers(tasks["rank"])
        self.name, self.names = texts(tasks, "name", "(unnamed)")
        submitted = np.minimum(self._times(tasks, "submitted"), self.start)
        self.disk = disk.traffic(trace)
        moving = [self._spans(copies), self._spans(collectives)]
        if self.disk:
            states = known(trace.states, "start", "end")
            moving.append(self._spans(states.filter(matching(states, "state", TRANSFER_WAIT))))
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
        if self.disk:
            self.is_moving |= self.count(*moving[2]) > 0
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

    def _times(self, table: pa.Table, column: str) -> Reals:
        """What is unknown is at the start, and pauses in the recording do not count."""
        times = numbers(table[column], int(self._counted[0][0]))
        return np.asarray(elapsed(*self._counted, times) / 1e9).clip(0, self.makespan)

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

    @cached_property
    def stolen(self) -> float:
        """The share of their time that tasks which never slept were kept off their cores."""
        tasks, lengths = self.tasks, self.end - self.start
        cpu_s = numbers(tasks["cpu_s"], np.nan)
        rows = (numbers(tasks["sleeps"], -1) == 0) & np.isfinite(cpu_s)
        if lengths[rows].sum() <= _TELLING_SHARE * lengths.sum():
            return 0.0
        return float((lengths - cpu_s)[rows].clip(0).sum() / lengths[rows].sum())

    def spans_during(self, flags: Flags) -> dict[str, tuple[float, float]]:
        """For each name of a mark or a waiting call: its seconds in these steps, and in all."""
        found: dict[str, tuple[float, float]] = {}
        for table in (known(self.trace.marks, "start", "end"), self._calls):
            (codes, names), (start, end) = texts(table, "name"), self._spans(table)
            inside, whole = (
                np.bincount(codes, seconds, len(names)).tolist()
                for seconds in (self.integral(flags, start, end), end - start)
            )
            found |= {n: (inside[at], whole[at]) for at, n in enumerate(names) if whole[at]}
        return found

    def kinds(self, rows: Ints) -> list[str]:
        """The kinds of worker that ran these tasks, the busiest first."""
        table = self.trace.workers.to_pylist()
        kind_of = {(row["rank"], row["worker"]): row["kind"] for row in table}
        counts: dict[str, int] = {}
        for key, own in groups(self.rank[rows], numbers(self.tasks["worker"])[rows]):
            kind = kind_of.get(key) or "unknown"  # type: ignore[arg-type]
            counts[kind] = counts.get(kind, 0) + len(own)
        return sorted(counts, key=lambda kind: -counts[kind])


def _is_profiled(trace: Trace) -> bool:
    """No task runtime made it, so some of its tasks may be calls that only wait."""
    facts = trace.metadata
    return facts.format in ("kineto", "chrome") or facts.extra.get("from_starpu") is False


def _roles(trace: Trace, ran: pa.Table) -> tuple[Flags, Flags]:
    """Which tasks communicate, and which wait."""
    if not _is_profiled(trace):
        return np.zeros(len(ran), bool), np.zeros(len(ran), bool)
    codes, names = texts(ran, "name")
    if not matching(trace.workers, "kind", "cpu|unknown|").all():
        named = np.array(list(map(is_collective_kernel, names)), bool)[codes]
        return named | numbers(ran["collective"].is_valid()), np.zeros(len(ran), bool)
    doing = ["blocked" if "barrier" in name.lower() else activity(name) for name in names]
    communicates = np.array([each == "communication" for each in doing], bool)[codes]
    return communicates, np.array([each in _WAITS for each in doing], bool)[codes]


def _between_calls(calls: pa.Table) -> pa.Table:
    """A tracer of MPI records only the calls, so the program computes between them."""
    rank, worker, start, end = (numbers(calls[c]) for c in ("rank", "worker", "start", "end"))
    order = np.lexsort((start, worker, rank))
    before, after = order[:-1], order[1:]
    gaps = (rank[before] == rank[after]) & (worker[before] == worker[after])
    gaps &= start[after] > end[before]
    before, after = before[gaps], after[gaps]
    columns = {
        "id": np.arange(len(after)),
        "name": text_column(np.zeros(len(after), np.int8), ["computing"]),
        "rank": rank[after],
        "worker": worker[after],
        "start": end[before],
        "end": start[after],
    }
    return conform("tasks", columns).sort_by("end")


def _total_bytes(*tables: pa.Table) -> int | None:
    sized = [known(table, "bytes") for table in tables]
    if any(map(len, tables)) and not any(map(len, sized)):
        return None
    return sum(int(numbers(table["bytes"]).sum()) for table in sized)
