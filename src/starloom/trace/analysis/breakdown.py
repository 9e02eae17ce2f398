"""Splits the time of a task runtime's workers into parts that add up to the makespan.

A worker's own records explain some of its time: its tasks, its waits, and the time between a task
being ready for it and starting. For the rest it was free. Free workers are then matched, instant
by instant, with the tasks that might have kept them busy, and take the reason why those did not.
"""

import numpy as np

from starloom.trace import disk
from starloom.trace.analysis.causes import PARTS, Cause, WorkerTime
from starloom.trace.analysis.gil import has_several_cpus, serial_flags
from starloom.trace.analysis.order import Order
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import NEVER, Rate, Spans, count_open
from starloom.trace.analysis.task_causes import TaskCauses
from starloom.trace.arrays import Ints, find_rows, rows_by_group
from starloom.trace.model import known, numbers
from starloom.trace.recording import reader
from starloom.trace.schemas import HOST, SUBMITTER

_FETCHING = rf"{reader.TRANSFER_WAIT}|fetching ?input|allocating.*|reclaiming|writing ?back.*"
_OVERHEAD = r"scheduling|overhead|callback|pushing ?output|progressing"


class Breakdown(WorkerTime):
    def __init__(self, run: Run, order: Order | None, gil_inside: Ints) -> None:
        self.order, self.gil_inside = order, gil_inside
        self.knows_readiness = order is not None or run.has("ready")
        runnable = np.maximum(run.submitted, run.times(run.tasks, "ready"))
        runnable = np.maximum(runnable, order.arrived) if order else runnable
        super().__init__(
            run, np.minimum(runnable, run.start) if self.knows_readiness else run.start
        )
        self.causes = TaskCauses(self)
        self.waits_for_gil = dict.fromkeys(run.ranks, NEVER)
        self.gil, self.fetching = run.in_state(reader.GIL_WAIT), run.in_state(_FETCHING)
        self.internal = run.in_state(reader.BOOKKEEPING if self.knows_readiness else _OVERHEAD)
        self.held, self.waiting = run.in_state(reader.HELD_BACK), run.in_state(reader.PROGRAM_WAIT)
        extra = np.nan_to_num(run.reals("cores") - 1)
        self.extra_cores = np.clip(extra, 0, len(run.workers)).astype(np.int64)
        self.copies = self._copies_by_worker()
        self.spilled = disk.traffic_by_rank(run.trace)
        self.anyone_computing = Spans.of(run.start, run.end)
        self.computing = self.anyone_computing.indicator()
        for rank, workers in run.workers_of_rank().items():
            rows = run.rows_of(workers)
            # A ready serial task waits for its turn with the GIL, and so in effect do free workers.
            serial = rows[serial_flags(run)[rows] & has_several_cpus(run)]
            self.queued = Spans.of(self.runnable[serial], run.start[serial])
            bodies = run.occupied(rows) if self.gil or self.queued else NEVER
            wide = run.occupied(rows[self.extra_cores[rows] > 0])
            free, stalled = zip(
                *(self._attribute(worker, bodies, wide) for worker in workers), strict=True
            )
            if self.knows_readiness:
                for name, rate in self._reasons(rank, rows, free, stalled).items():
                    self.parts[name][workers] += [rate.across(spans) for spans in free]
        explained = sum(self.parts[name] for name in PARTS)
        self.parts["unexplained"] = np.maximum(run.makespan - explained, 0).round()
        self.causes.finish()

    def _copies_by_worker(self) -> list[Ints]:
        """The starts, ends and labels of copies to the worker's memory, or from it to make room."""
        run = self.run
        copies = known(run.trace.transfers, "start", "end")
        memories = sorted({(worker.rank, worker.memory) for worker in run.workers})
        ranks, source, target = (
            numbers(copies[c], -1) for c in ("rank", "from_memory", "to_memory")
        )

        def route(rank: int, *ends: int) -> Cause:
            return Cause("copy", " to ".join(run.memory_name(rank, memory) for memory in ends))

        columns = np.stack([*run.spans(copies), self.labels.each(route, ranks, source, target)])
        moving = dict.fromkeys(memories, columns[:, :0])
        for side in (target, source):
            found = find_rows(tuple(np.array(memories).T), (ranks, side))
            for memory, rows in zip(memories, rows_by_group(found, len(memories)), strict=True):
                if side is target or memory[1] != HOST:
                    moving[memory] = np.hstack([moving[memory], columns[:, rows]])
        return [moving[worker.rank, worker.memory] for worker in run.workers]

    def _attribute(self, index: int, bodies: Spans, wide: Spans) -> tuple[Spans, Spans]:
        """Adds what the worker's own records show to `parts`. Returns its free and stalled time.

        During `wide`, a task had several cores, so others may have had to wait for them.
        """
        run, worker, rows = self.run, self.run.workers[index], self.run.rows_of_worker[index]
        busy = run.occupied(rows)
        due = Spans.of(self.runnable[rows], run.start[rows])
        rest = self.whole - busy
        gil = rest & (self.gil.of(worker) | (self.queued if worker.kind == "cpu" else NEVER))
        rest -= gil
        # A worker waits for a copy only if a task is due, or if that is all its device has to do.
        beside_devices = worker.memory == HOST and len(run.kinds) > 1
        copying = Spans.of(*self.copies[index][:2])
        copies = copying & (due if beside_devices else due | run.outside)
        # A device may take a task early, and then its wait is for the producer at first.
        fetching = self.fetching.of(worker) & due if self.order else self.fetching.of(worker)
        transfers = rest & (fetching | copies)
        self.causes.copying(transfers, *self.copies[index])
        if worker.rank in self.spilled:  # a wait for data that no copy explains is for its pages
            self.parts["disk"][index] = (transfers - copying).total
        rest -= transfers
        overhead = rest & ((due - wide) | self.internal.of(worker))
        inside = min(int(self.gil_inside[rows].sum()), busy.total)
        self.parts["computing"][index] = busy.total - inside
        self.parts["gil"][index] = gil.total + inside
        self.parts["gil_of_program"][index] = (gil - bodies).total
        for part, spans in (("transfers", transfers), ("overhead", overhead)):
            self.parts[part][index] = spans.total
            computing = self.computing.across(spans)
            self.parts[f"{part} alone"][index] = spans.total - computing
        self.waits_for_gil[worker.rank] |= gil
        return rest - overhead, gil | transfers | overhead

    def _reasons(
        self, rank: int, rows: Ints, free: tuple[Spans, ...], stalled: tuple[Spans, ...]
    ) -> dict[str, Rate]:
        """At each instant, the share of this rank's free workers that each reason accounts for."""
        run, order = self.run, self.order
        submitted, runnable = run.submitted[rows], self.runnable[rows]
        arrived = order.arrived[rows] if order else submitted
        produced = order.produced[rows] if order else submitted
        extra = self.extra_cores[rows]
        intervals = {
            "free": _joined(free),
            "stalled": _joined(stalled),
            "lent": (np.repeat(run.start[rows], extra), np.repeat(run.end[rows], extra)),
            "ready": (runnable, run.start[rows]),
            "unsubmitted": (arrived, submitted),
            "in transit": (np.maximum(produced, submitted), arrived),
            "pending": (submitted, run.end[rows]),
            "held": _joined((self.held[rank, SUBMITTER],)),
            "waiting": _joined((self.waiting[rank, SUBMITTER],)),
            "computing": _joined((self.anyone_computing,)),
        }
        someone_free = Spans.of(*intervals["free"])
        changes = [
            times[someone_free.holds(times)] for pair in intervals.values() for times in pair
        ]
        edges = np.sort(np.concatenate([*changes, someone_free.ends]))
        edges = edges[np.diff(edges, prepend=-1) > 0]
        now = edges[:-1]
        count = {name: count_open(*pair, now) for name, pair in intervals.items()}

        lent = np.minimum(count["lent"], count["free"])
        left = count["free"] - lent
        placement = np.clip(count["ready"] - count["stalled"], 0, left)
        left = left - placement
        messages = np.minimum(count["in transit"], left)
        left = left - messages
        drained = count["pending"] == 0
        if order:  # the next task may be waiting for another rank anyway
            drained &= count["unsubmitted"] > 0
        submitter = np.where(drained & (now < submitted.max(initial=0)), left, 0)
        submitter = np.maximum(submitter, np.minimum(count["unsubmitted"], left))
        left = left - submitter
        workers = {
            "computing": lent,
            "placement": placement,
            "transfers": messages,
            "messages": messages,
            "submitter": submitter,
            "held_back": submitter * count["held"],
            "program_waits": submitter * count["waiting"] * (1 - count["held"]),
            "transfers alone": messages * (1 - count["computing"]),
            "submitter alone": submitter * (1 - count["computing"]),
            "dependencies": left,
            "serial": left * count["computing"],
        }
        counts = {
            "program_works": submitter - workers["held_back"] - workers["program_waits"],
            "messages": messages,
            "dependencies": left,
        }
        rates = {name: Rate(edges, n) for name, n in counts.items() if n.any()}
        self.causes.free(rank, run.occupied(rows), rates)
        free_now = np.maximum(count["free"], 1)
        return {name: Rate(edges, n / free_now) for name, n in workers.items() if n.any()}


def _joined(sets: tuple[Spans, ...]) -> tuple[Ints, Ints]:
    return np.concatenate([s.starts for s in sets]), np.concatenate([s.ends for s in sets])
