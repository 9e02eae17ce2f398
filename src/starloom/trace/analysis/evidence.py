"""What the trace of a profiled program shows beside its kernels, and a ledger to settle it in."""

from functools import cached_property

import numpy as np

from starloom.trace.analysis.causes import Cause, Labels
from starloom.trace.analysis.host import HostSpans
from starloom.trace.analysis.meetings import Calls, Meetings
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.analysis.stretches import Stretches
from starloom.trace.arrays import NOWHERE, Ints, groups, rows_by_group
from starloom.trace.model import known, numbers, texts
from starloom.trace.schemas import SUBMITTER

# What a host does of its own accord, whatever a device or another thread is doing.
OWN_WORK = ("data_loader", "compilation", "io", "garbage_collection")


class Ledger:
    """One worker's time. Each instant goes to the first evidence that claims it."""

    def __init__(self, whole: Spans, labels: Labels) -> None:
        self.free = whole
        self._labels = labels
        self._claimed: list[Stretches] = []

    def claim(self, evidence: Stretches, within: Spans | None = None) -> None:
        if not len(evidence):
            return
        if len(pieces := evidence & (self.free if within is None else self.free & within)):
            self._claimed.append(pieces)
            self.free -= pieces.spans

    def claim_as(self, kind: str, spans: Spans) -> None:
        self.claim(Stretches.of(spans, self._labels.one(kind)))

    def timeline(self) -> Stretches:
        return Stretches.joined(self._claimed)


class Evidence:
    def __init__(self, run: Run, labels: Labels) -> None:
        self.run, self.labels = run, labels
        self.host = HostSpans(run, labels)
        self._spans_of_lane = dict(groups(self.host.rank, self.host.lane))
        self.calls = self._communication()
        self.meetings = Meetings(run, self.calls)
        self.calls_of_worker = rows_by_group(self.calls.worker, len(run.workers))

    def only(self, evidence: Stretches, *kinds: str) -> Stretches:
        return evidence.where(self.labels.are(evidence.labels, *kinds))

    def lane(self, rank: int, lane: int) -> Ints:
        """Rows of `host`."""
        return self._spans_of_lane.get((rank, lane), np.zeros(0, np.int64))

    def lanes(self, index: int) -> list[Ints]:
        worker = self.run.workers[index]
        return [self.lane(worker.rank, number) for number, _ in worker.lanes]

    def _communication(self) -> Calls:
        """The collective kernels, and then the calls on the host."""
        run, host = self.run, self.host
        kernels = np.flatnonzero(run.collective)
        said, described = texts(run.tasks, "collective")
        names = [*described, *run.names, *host.names]
        has_words = np.array(list(map(bool, described)), bool)[said[kernels]]
        what = np.where(has_words, said[kernels], len(described) + run.name[kernels])
        columns = [(run.worker[kernels], run.start[kernels], run.end[kernels], what)]
        for index, each in enumerate(run.workers):
            lanes = (
                self.lanes(index) if run.in_process[index] else [self.lane(each.rank, SUBMITTER)]
            )
            rows = np.concatenate(lanes)
            rows = rows[host.communicates[rows]]
            what = len(names) - len(host.names) + host.name[rows].astype(np.int64)
            columns.append((np.full(len(rows), index), host.start[rows], host.end[rows], what))
        worker, start, end, what = map(np.concatenate, zip(*columns, strict=True))
        used, what = np.unique(what, return_inverse=True)
        on_host = np.arange(len(what)) >= len(kernels)
        return Calls(worker, start, end, what, [names[at] for at in used], on_host)

    def communicating(self, rows: Ints, starts: Ints) -> Stretches:
        """These calls, from `starts` on. While any moves data, the worker does not merely wait."""
        calls, met = self.calls, self.meetings
        arrival = np.maximum(met.arrival[rows], starts)

        def rest(what: int, split: bool) -> Cause:
            name = calls.names[what]
            unsplit = "late_rank" if "barrier" in name.lower() else "communication"
            return Cause("network" if split else unsplit, name)

        def waiting(what: int, late: int) -> Cause:
            return Cause("late_rank", calls.names[what], None if late == NOWHERE else late)

        labels = self.labels.each(rest, calls.what[rows], met.split[rows])
        moving = Stretches.outermost(arrival, calls.end[rows], labels)
        labels = self.labels.each(waiting, calls.what[rows], met.late[rows])
        waits = Stretches.outermost(starts, arrival, labels)
        return Stretches.joined([moving, waits & ~moving.spans])

    @cached_property
    def _transfers(self) -> dict[tuple[int, ...], Ints]:
        copies = known(self.run.trace.transfers, "start", "end")
        codes, names = texts(copies, "kind")
        labels = self.labels.each(lambda name: Cause("copy", names[name] or None), codes)
        both_ends = np.tile(np.stack([*self.run.spans(copies), labels]), 2)
        memory = np.r_[numbers(copies["from_memory"], -1), numbers(copies["to_memory"], -1)]
        places = groups(np.tile(numbers(copies["rank"]), 2), memory)
        return {place: both_ends[:, rows] for place, rows in places}

    def copies(self, index: int) -> Ints:
        """The starts, ends and labels of copies from or to this worker's memory, and fills."""
        worker, host = self.run.workers[index], self.host
        rows = np.concatenate(self.lanes(index))
        rows = rows[host.is_memset[rows]]
        labels = self.labels.each(lambda name: Cause("copy", host.names[name]), host.name[rows])
        fills = np.stack([host.start[rows], host.end[rows], labels])
        return np.hstack([self._transfers.get((worker.rank, worker.memory), fills[:, :0]), fills])
