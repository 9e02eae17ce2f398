"""Names the regions, copies and ranks behind the idle time of a task runtime's workers."""

from functools import cached_property

import numpy as np

from starloom.trace.analysis.causes import Cause, WorkerTime
from starloom.trace.analysis.spans import Rate, Spans
from starloom.trace.analysis.stretches import NOTHING, Stretches
from starloom.trace.arrays import NOWHERE, Ints, groups, pick
from starloom.trace.model import known, numbers, texts
from starloom.trace.schemas import SUBMITTER

_ByRank = dict[tuple[int, ...], Ints]


class TaskCauses:
    """Adds to `time.idle`. What no evidence names stays under its part's own cause."""

    def __init__(self, time: WorkerTime) -> None:
        self._time, self._run, self._labels = time, time.run, time.labels

    def copying(self, waits: Spans, starts: Ints, ends: Ints, labels: Ints) -> None:
        self._add(Stretches.outermost(starts, ends, labels), waits.indicator())

    def free(self, rank: int, busy: Spans, workers: dict[str, Rate]) -> None:
        """`workers` is how many of the rank's were free for each reason."""
        if rate := workers.get("program_works"):
            rows = self._regions.get((rank,))
            self._add(NOTHING if rows is None else Stretches.innermost(*rows), rate)
        if len(self._run.ranks) < 2:
            return
        sent, received, sender = self._messages.get((rank,), np.zeros((3, 0), np.int64))
        if rate := workers.get("messages"):
            ranks = [worker.rank for worker in self._run.workers]
            labels = self._labels.each(
                lambda at: Cause("network", f"from rank {ranks[at]}"), sender
            )
            self._add(Stretches.outermost(sent, received, labels), rate)
        if rate := workers.get("dependencies"):
            # A rank that stands still waits for the last message that arrives before it goes on.
            still = self._time.whole - busy
            last = received.searchsorted(still.ends, "right") - 1
            late = np.where(pick(received, last) > still.starts, pick(sender, last), NOWHERE)
            late[still.ends == self._run.makespan] = self._run.worker[self._run.end.argmax()]
            late = np.where(pick(self._ranks, late) == rank, NOWHERE, late)
            labels = self._labels.each(lambda at: Cause("late_rank", None, at), late)
            self._add(Stretches(still.starts, still.ends, labels).where(late != NOWHERE), rate)

    def finish(self) -> None:
        total = {name: float(each.sum()) for name, each in self._time.parts.items()}
        waits = total["held_back"] + total["program_waits"]
        rest = {
            "other_tasks": total["dependencies"],
            "network": total["messages"],
            "disk": total["disk"],
            "copy": total["transfers"] - total["messages"] - total["disk"],
            "window": total["held_back"],
            "synchronisation": total["program_waits"],
            "host": total["submitter"] - waits,
            **{part: total[part] for part in ("gil", "overhead", "placement")},
            "unknown": total["unexplained"],
        }
        for cause, time in self._time.idle.items():
            rest["other_tasks" if cause.kind == "late_rank" else cause.kind] -= time
        for kind, time in rest.items():
            self._time.idle[Cause(kind)] += max(time, 0)

    def _add(self, evidence: Stretches, workers: Rate) -> None:
        times = workers.over(evidence.starts, evidence.ends)
        for cause, time in self._labels.totals(evidence.labels, times):
            self._time.idle[cause] += time

    @cached_property
    def _ranks(self) -> Ints:
        return np.array([worker.rank for worker in self._run.workers])

    @cached_property
    def _regions(self) -> _ByRank:
        marks = known(self._run.trace.marks, "start", "end", "worker")
        marks = marks.filter(numbers(marks["worker"]) == SUBMITTER)
        codes, names = texts(marks, "name", "(unnamed)")
        labels = self._labels.each(lambda code: Cause("host", names[code]), codes)
        columns = np.stack([*self._run.spans(marks), labels])
        return {rank: columns[:, rows] for rank, rows in groups(numbers(marks["rank"]))}

    @cached_property
    def _messages(self) -> _ByRank:
        run = self._run
        table = known(run.trace.messages, "sent", "received", "from_rank", "to_rank")
        sender = run.first_worker(numbers(table["from_rank"]))
        table, sender = table.filter(sender >= 0), sender[sender >= 0]
        columns = np.stack([run.times(table, "sent"), run.times(table, "received"), sender])
        order = columns[1].argsort(kind="stable")
        receivers = groups(numbers(table["to_rank"])[order])
        return {rank: columns[:, order[rows]] for rank, rows in receivers}
