"""The rows of the Gantt chart. A row has layers, and a layer is a stretch of one list of bars."""

import base64
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.trace.analysis.measurements import Analysis
from starloom.trace.arrays import Ints, groups
from starloom.trace.model import known, matched, numbers, texts
from starloom.trace.recording import reader
from starloom.trace.schemas import SUBMITTER
from starloom.trace.text import short

_DEEPEST_MARK = 3
_MARK_LANES_PER_RANK = 6
_LONGEST_LABEL = 300


class Lanes:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._run = analysis, analysis.run
        self.labels = [short(name, _LONGEST_LABEL) for name in analysis.run.names]
        self._bars: list[tuple[Ints, Ints, Ints, Ints]] = []
        self._count = 0
        self._rows: list[dict[str, Any]] = []
        run = self._run
        if len(analysis.path):
            self._row(-1, "critical path", self._tasks(analysis.path, "path"))
        self._add_marks()
        self._add_workers()
        self._add_transfers()
        self.messages = matched(run.trace.messages).sort_by("sent")
        if len(self.messages):
            for rank in run.ranks:
                self._row(rank, "messages", [], network=True)
        self.rows = sorted(self._rows, key=lambda row: row["rank"])

    def columns(self) -> dict[str, NDArray[Any]]:
        run, messages = self._run, self.messages
        starts, ends, labels, details = map(np.concatenate, zip(*self._bars, strict=True))
        on_path = np.zeros(len(run), np.uint8)
        on_path[self._analysis.path] = 1
        return {
            "step": _steps(starts),
            "length": (ends - starts).astype(np.float64),
            "label": labels.astype(np.uint32),
            "detailStep": _steps(details),  # a task's row, or a transfer's bytes
            "idStep": _steps(run.id),
            "source": run.sources[0].astype(np.uint32),
            "queued": (run.start - self._analysis.breakdown.runnable).astype(np.float32),
            "predicted": (run.reals("predicted_s") * 1e9).astype(np.float32),
            "onPath": on_path,
            "sent": run.times(messages, "sent").astype(np.float64),
            "received": run.times(messages, "received").astype(np.float64),
            "sender": numbers(messages["from_rank"]).astype(np.uint32),
            "receiver": numbers(messages["to_rank"]).astype(np.uint32),
        }

    def _row(self, rank: int, name: str, layers: list[dict[str, Any]], **more: Any) -> None:
        title = f"r{rank} {name}" if rank >= 0 and len(self._run.ranks) > 1 else name
        self._rows.append({"rank": rank, "name": short(title), "layers": layers, **more})

    def _layer(
        self, kind: str, starts: Ints, ends: Ints, labels: Any, details: Any = 0
    ) -> list[dict[str, Any]]:
        if not len(starts):
            return []
        order = starts.argsort(kind="stable")
        a, b, c, d = (v[order] for v in np.broadcast_arrays(starts, ends, labels, details))
        self._bars.append((a, np.maximum(a, b), c, d))
        self._count += len(starts)
        return [{"kind": kind, "first": self._count - len(starts), "last": self._count}]

    def _label(self, text: str) -> int:
        self.labels.append(short(text, _LONGEST_LABEL))
        return len(self.labels) - 1

    def _tasks(self, rows: Ints, kind: str = "task") -> list[dict[str, Any]]:
        run = self._run
        return self._layer(kind, run.start[rows], run.end[rows], run.name[rows], rows)

    def _add_workers(self) -> None:
        run = self._run
        numbered = numbers(run.tasks["worker"])
        states = [
            (kind, self._label(state), run.in_state(state))
            for kind, state in (
                ("gil", reader.GIL_WAIT),
                ("transfer", reader.TRANSFER_WAIT),
                ("stopped", reader.HELD_BACK),
                ("stopped", reader.PROGRAM_WAIT),
            )
        ]

        def waits(rank: int, thread: int) -> list[dict[str, Any]]:
            found = ((kind, label, spans[rank, thread]) for kind, label, spans in states)
            return [x for kind, text, s in found for x in self._layer(kind, s.starts, s.ends, text)]

        for rank in run.ranks:
            if layers := waits(rank, SUBMITTER):
                self._row(rank, "program", layers, thin=True)
        for worker, rows in zip(run.workers, run.rows_of_worker, strict=True):
            for number, name in worker.lanes:
                layers = waits(worker.rank, number) + self._tasks(rows[numbered[rows] == number])
                self._row(worker.rank, name, layers)

    def _add_marks(self) -> None:
        run = self._run
        marks = known(run.trace.marks, "start", "end")
        codes, names = texts(marks, "name")
        labels = codes + len(self.labels)
        self.labels += [short(name, _LONGEST_LABEL) for name in names]
        ranks, (starts, ends) = numbers(marks["rank"]), run.spans(marks)
        threads = groups(ranks, numbers(marks["worker"], -9), texts(marks, "thread")[0])
        room = dict.fromkeys(run.ranks, _MARK_LANES_PER_RANK)
        lengths = ends - starts
        for (rank, *_), rows in sorted(threads, key=lambda thread: -lengths[thread[1]].sum()):
            rows = rows[np.lexsort((-ends[rows], starts[rows]))]
            ended = np.sort(ends[rows]).searchsorted(starts[rows], "right")
            depth = np.maximum(np.arange(len(rows)) - ended, 0)
            for level in range(min(_DEEPEST_MARK, depth.max() + 1, room.get(rank, 0))):
                at = rows[depth == level]
                layer = self._layer("mark", starts[at], ends[at], labels[at])
                self._row(rank, "regions", layer, thin=True)
                room[rank] -= 1

    def _add_transfers(self) -> None:
        for rank, name, starts, ends, sizes in links(self._analysis):
            layer = self._layer("transfer", starts, ends, self._label(name), sizes)
            self._row(rank, name, layer, thin=True)


def links(analysis: Analysis) -> Iterator[tuple[int, str, Ints, Ints, Ints]]:
    """For each direction between two memories: its rank and name, and its copies."""
    run = analysis.run
    copies = known(run.trace.transfers, "start", "end")
    columns = [numbers(copies[name], -1) for name in ("rank", "from_memory", "to_memory")]
    sizes, (starts, ends) = numbers(copies["bytes"]), run.spans(copies)
    for (rank, *memories), rows in groups(*columns):
        name = " → ".join(run.memory_name(rank, memory) for memory in memories)
        yield rank, name, starts[rows], ends[rows], sizes[rows]


def _steps(values: Ints) -> NDArray[np.float64]:
    return np.diff(values.astype(np.int64), prepend=0).astype(np.float64)


def pack(columns: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """One compressed text. Bytes of like significance go together, so times shrink threefold."""
    compressor, pieces = zlib.compressobj(1), []
    for column in columns.values():
        values = np.ascontiguousarray(column, column.dtype.newbyteorder("<"))
        planes = values.view(np.uint8).reshape(len(values), values.itemsize).T
        pieces.append(compressor.compress(planes.tobytes()))
    return {
        "columns": [[name, column.dtype.name, len(column)] for name, column in columns.items()],
        "bytes": base64.b64encode(b"".join([*pieces, compressor.flush()])).decode(),
    }
