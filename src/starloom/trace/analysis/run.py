"""A trace in the shape that the analyses share: the tasks that ran, as NumPy arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from starloom.trace.analysis.spans import NEVER, Spans
from starloom.trace.arrays import (
    Flags,
    Ints,
    Reals,
    find,
    find_rows,
    groups,
    number_keys,
    rows_by_group,
)
from starloom.trace.errors import TraceError
from starloom.trace.model import Trace, known, matching, names_by, numbers, texts
from starloom.trace.schemas import HOST
from starloom.trace.span_names import FILLS, PYTHON, any_is_mpi, is_collective_kernel
from starloom.trace.summarising import task_times
from starloom.trace.windows import active_stretches, elapsed

_CHROME = ("kineto", "chrome")


@dataclass(frozen=True)
class Worker:
    rank: int
    name: str  # with its rank, if there are several
    kind: str
    memory: int
    lanes: list[
        tuple[int, str]
    ]  # numbers and names in the trace; a GPU's streams, or a process's threads


class Run:
    """Arrays have a row for each task that ran. Times count from the makespan's start.

    `profiled` means that no task runtime made the trace. Its workers are then devices, which
    `streams` says, or processes.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tasks = tasks = known(trace.tasks, "start", "end", "worker")
        if not len(tasks):
            causes = "".join(f" {note.message}" for note in trace.notes)
            raise TraceError(f"The trace holds no task that ran, so nothing to explain.{causes}")
        facts = trace.metadata
        self.is_native = facts.format == "starloom"
        self.profiled = facts.format in _CHROME or facts.extra.get("from_starpu") is False
        self._counted, self.outside = self._counted_time()
        self.start = self.times(tasks, "start")
        self.end = np.maximum(self.times(tasks, "end"), self.start)
        self.duration = self.end - self.start
        self.makespan = int((self._counted.ends - self._counted.starts).sum())
        self.submitted = np.minimum(self.times(tasks, "submitted"), self.start)
        self.rank, self.id = numbers(tasks["rank"]), numbers(tasks["id"])
        self.name, self.names = texts(tasks, "name", "(unnamed)")
        self.memory_names = names_by(trace.memories, "memory")
        self.workers = self._find_workers()
        on_cpu = [worker.kind in ("cpu", "unknown") for worker in self.workers]
        self.in_process: Flags = np.array(on_cpu) & self.profiled
        self.streams = self.profiled and not self.in_process.all()
        self.ranks = sorted({worker.rank for worker in self.workers})
        self.worker = self._worker_of_tasks()
        self.rows_of_worker = rows_by_group(self.worker, len(self.workers))

    def __len__(self) -> int:
        return len(self.start)

    def _counted_time(self) -> tuple[Spans, Spans]:
        """The makespan on the trace's clock, and on the run's what it has beyond the tasks."""
        trace = self.trace
        starts, ends = task_times(trace, self.tasks)
        ends = np.maximum(starts, ends)
        of_tasks = Spans(*active_stretches(trace, starts, ends))
        more = [known(trace.transfers, "start", "end")]
        if self.profiled:
            marks = known(trace.marks, "start", "end", "worker")
            if matching(trace.workers, "kind", "cpu|").all():
                counts = ~matching(marks, "category", PYTHON)  # the profiler's own are among those
            else:
                counts = matching(marks, "category", FILLS)
            more.append(marks.filter(counts & (numbers(marks["worker"]) >= 0)))
        begins, stops = (
            np.concatenate([numbers(t[end]) for t in more]) for end in ("start", "end")
        )
        if self.profiled:
            counted = Spans(*active_stretches(trace, np.r_[starts, begins], np.r_[ends, stops]))
        else:  # a runtime may bring data home long after its last task, and is not idle meanwhile
            counted = of_tasks | Spans.of(begins, stops)
        beyond = counted - of_tasks
        times = (elapsed(counted.starts, counted.ends, t) for t in (beyond.starts, beyond.ends))
        return counted, Spans.of(*times)

    def clock(self, times: NDArray[Any]) -> Ints:
        """Times of the trace as times of the run, which leave out pauses in recording."""
        return elapsed(self._counted.starts, self._counted.ends, times)

    @cached_property
    def tool(self) -> str | None:
        """What made the trace, so that remedies can use its words."""
        facts = self.trace.metadata
        if self.is_native or facts.format == "fxt":
            return "starloom" if self.is_native else "starpu"
        if self.profiled and facts.format == "paje":
            names = (*self.names, *texts(self.trace.marks, "name")[1])
            return "mpi" if any_is_mpi(names) else None
        return facts.extra.get("tool")

    def first_worker(self, ranks: NDArray[Any]) -> Ints:
        """The position of each rank's first worker, or -1."""
        return find(np.array([worker.rank for worker in self.workers]), ranks)

    def has(self, column: str) -> bool:
        return bool(self.tasks[column].null_count < len(self))

    def reals(self, column: str) -> Reals:
        """A column of the tasks, with NaN for what is unknown."""
        if not self.has(column):
            return np.full(len(self), np.nan)
        return numbers(self.tasks[column].cast(pa.float64(), safe=False), np.nan)

    def times(self, table: pa.Table, column: str) -> Ints:
        """A column of any table on the run's clock, with 0 for what is unknown."""
        return self.clock(numbers(table[column], int(self._counted.starts[0])))

    def spans(self, table: pa.Table) -> tuple[Ints, Ints]:
        return self.times(table, "start"), self.times(table, "end")

    def _worker_of_tasks(self) -> Ints:
        lanes = [(w.rank, n, index) for index, w in enumerate(self.workers) for n, _ in w.lanes]
        ranks, ids, indices = np.array(lanes).T
        keys = number_keys(
            np.r_[ranks, numbers(self.tasks["rank"])], np.r_[ids, numbers(self.tasks["worker"])]
        )
        return np.asarray(indices[keys[len(lanes) :]])  # the lanes came first, so they are 0, 1...

    def row_of(self, ranks: NDArray[Any], ids: NDArray[Any]) -> Ints:
        """The rows of these tasks, or -1."""
        if not len(ids):
            return np.zeros(0, np.int64)
        return find_rows((self.rank, self.id), (ranks, ids))

    def workers_of_rank(self) -> dict[int, list[int]]:
        members: dict[int, list[int]] = {rank: [] for rank in self.ranks}
        for index, worker in enumerate(self.workers):
            members[worker.rank].append(index)
        return members

    def rows_of(self, workers: list[int]) -> Ints:
        return np.sort(np.concatenate([self.rows_of_worker[w] for w in workers]), kind="stable")

    def occupied(self, rows: Ints | Flags) -> Spans:
        return Spans.of(self.start[rows], self.end[rows])

    def in_state(self, pattern: str) -> "SpansByThread":
        """When each (rank, worker number) was in a state whose whole name matches."""
        states = self.trace.states.filter(matching(self.trace.states, "state", pattern))
        states = known(states, "start", "end", "worker")
        starts, ends = self.spans(states)
        threads = groups(numbers(states["rank"]), numbers(states["worker"]))
        return SpansByThread((key, Spans.of(starts[rows], ends[rows])) for key, rows in threads)

    @cached_property
    def submission_is_known(self) -> Flags:
        return numbers(self.tasks["submitted"].is_valid())

    @cached_property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(worker.kind for worker in self.workers))

    @cached_property
    def kind_of_worker(self) -> Ints:
        return np.array([self.kinds.index(worker.kind) for worker in self.workers])

    @cached_property
    def kind(self) -> Ints:
        return self.kind_of_worker[self.worker]

    def kind_is(self, kind: str) -> Flags:
        return np.array([worker.kind == kind for worker in self.workers])[self.worker]

    @cached_property
    def job(self) -> Ints:
        """Equal for tasks that do the same work: one name on data of one size."""
        sizes = (numbers(self.tasks[column]) for column in ("footprint", "bytes"))
        return number_keys(self.name, *sizes)

    @cached_property
    def variant(self) -> Ints:
        """Equal for tasks that should take the same time: one job, done one way on one kind."""
        return number_keys(self.job, self.kind, texts(self.tasks, "implementation")[0])

    @cached_property
    def collective(self) -> Flags:
        """Kernels that only communicate with other devices."""
        if not self.streams:
            return np.zeros(len(self), bool)
        by_name = np.array(list(map(is_collective_kernel, self.names)), bool)[self.name]
        is_marked = numbers(self.tasks["collective"].is_valid())
        return np.asarray((by_name | is_marked) & ~self.in_process[self.worker])

    @cached_property
    def sources(self) -> tuple[NDArray[np.int32], list[str]]:
        return texts(self.tasks, "source")

    def _find_workers(self) -> list[Worker]:
        rows = {(row["rank"], row["worker"]): row for row in self.trace.workers.to_pylist()}
        for row in self.tasks.group_by(["rank", "worker"]).aggregate([]).to_pylist():
            rows.setdefault((row["rank"], row["worker"]), row)
        several = len({rank for rank, _ in rows}) > 1
        by_memory = self.trace.metadata.format in _CHROME
        workers: dict[tuple[int, int], Worker] = {}
        for (rank, number), row in sorted(rows.items()):
            lane, memory = row.get("name") or f"worker {number}", row.get("memory") or 0
            name = self.memory_names.get((rank, memory), "GPU") if by_memory else lane
            name = f"rank {rank} {name}" if several else name
            new = Worker(rank, name, row.get("kind") or "unknown", memory, lanes=[])
            unit = rank, memory if by_memory else number
            workers.setdefault(unit, new).lanes.append((number, lane))
        return list(workers.values())

    def memory_name(self, rank: int, memory: int) -> str:
        usual = "host" if memory == HOST else "?" if memory < 0 else f"memory {memory}"
        return self.memory_names.get((rank, memory), usual)


class SpansByThread(dict[tuple[int, ...], Spans]):
    def __missing__(self, key: tuple[int, ...]) -> Spans:
        return NEVER

    def of(self, worker: Worker) -> Spans:
        spans = NEVER
        for number, _ in worker.lanes:
            spans |= self[worker.rank, number]
        return spans
