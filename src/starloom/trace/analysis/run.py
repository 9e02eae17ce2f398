"""A trace in the shape that the analyses share: the tasks that ran, as NumPy arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from starloom.trace.analysis.spans import NEVER, Spans
from starloom.trace.arrays import Flags, Ints, Reals, find_rows, groups, number_keys, rows_by_group
from starloom.trace.errors import TraceError
from starloom.trace.model import Trace, known, matching, names_by, numbers, texts
from starloom.trace.schemas import HOST
from starloom.trace.summarising import makespan_ns


@dataclass(frozen=True)
class Worker:
    rank: int
    name: str  # with its rank, if there are several
    kind: str
    memory: int
    lanes: list[tuple[int, str]]  # numbers and names in the trace; a GPU's streams are one


class Run:
    """Arrays have a row for each task that ran. Times count from the makespan's start."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tasks = tasks = known(trace.tasks, "start", "end", "worker")
        if not len(tasks):
            causes = "".join(f" {note.message}" for note in trace.notes)
            raise TraceError(f"The trace holds no task that ran, so nothing to explain.{causes}")
        self.origin: int = pc.max(tasks["end"]).as_py() - makespan_ns(trace)
        self.start = self.times(tasks, "start")
        self.end = np.maximum(self.times(tasks, "end"), self.start)
        self.duration = self.end - self.start
        self.makespan = int(self.end.max())
        self.submitted = np.minimum(self.times(tasks, "submitted"), self.start)
        self.rank, self.id = numbers(tasks["rank"]), numbers(tasks["id"])
        self.name, self.names = texts(tasks, "name", "(unnamed)")
        self.is_native = trace.metadata.format == "starloom"  # so remedies may name our options
        self.streams = trace.metadata.format == "kineto"
        self.memory_names = names_by(trace.memories, "memory")
        self.workers = self._find_workers()
        self.ranks = sorted({worker.rank for worker in self.workers})
        self.worker = self._worker_of_tasks()
        self.rows_of_worker = rows_by_group(self.worker, len(self.workers))

    def __len__(self) -> int:
        return len(self.start)

    def has(self, column: str) -> bool:
        return bool(self.tasks[column].null_count < len(self))

    def reals(self, column: str) -> Reals:
        """A column of the tasks, with NaN for what is unknown."""
        if not self.has(column):
            return np.full(len(self), np.nan)
        return numbers(self.tasks[column].cast(pa.float64(), safe=False), np.nan)

    def times(self, table: pa.Table, column: str) -> Ints:
        """A column of any table on the run's clock, with 0 for what is unknown."""
        return np.asarray(numbers(table[column], self.origin) - self.origin)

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
        """Kernels that only move data between GPUs."""
        if not self.streams:
            return np.zeros(len(self), bool)
        return matching(self.tasks, "name", r"(?s)(void )?[nr]ccl.*")

    @cached_property
    def sources(self) -> tuple[NDArray[np.int32], list[str]]:
        return texts(self.tasks, "source")

    def _find_workers(self) -> list[Worker]:
        rows = {(row["rank"], row["worker"]): row for row in self.trace.workers.to_pylist()}
        for row in self.tasks.group_by(["rank", "worker"]).aggregate([]).to_pylist():
            rows.setdefault((row["rank"], row["worker"]), row)
        several = len({rank for rank, _ in rows}) > 1
        workers: dict[tuple[int, int], Worker] = {}
        for (rank, number), row in sorted(rows.items()):
            lane, memory = row.get("name") or f"worker {number}", row.get("memory") or 0
            name = self.memory_names.get((rank, memory), "GPU") if self.streams else lane
            name = f"rank {rank} {name}" if several else name
            new = Worker(rank, name, row.get("kind") or "unknown", memory, lanes=[])
            unit = rank, memory if self.streams else number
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
