"""Perfetto's protobuf format: a process for each rank, with track events, flows and counters.

The numbers are field numbers in Perfetto's `perfetto_trace.proto`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array, groups, lanes
from starloom.trace.graph import task_graph
from starloom.trace.model import Trace, known, names_by, numbers, text_codes
from starloom.trace.schemas import COMMUNICATOR, SUBMITTER
from starloom.trace.timeline import Track, bounds, extent, series, spans, task_counts, task_metrics
from starloom.trace.traffic import bandwidth
from starloom.trace.writers.columns import (
    BATCH_ROWS,
    Content,
    flat,
    gather,
    join,
    map_text,
    optional,
)
from starloom.trace.writers.protobuf import fixed, sized, whole

_PACKET = 1
_TIMESTAMP, _SEQUENCE, _EVENT, _SEQUENCE_FLAGS, _DESCRIPTOR = 8, 10, 11, 13, 60
_UUID, _TRACK_NAME, _PROCESS, _PARENT, _COUNTER = 1, 2, 3, 5, 8
_PID, _PROCESS_NAME, _UNIT_NAME = 1, 6, 6
_ANNOTATION, _TYPE, _TRACK, _CATEGORY, _NAME = 4, 9, 11, 22, 23
_VALUE, _FLOW, _FLOW_END = 44, 47, 48
_INTEGER, _DOUBLE, _STRING, _KEY = 4, 5, 6, 10
_BEGIN, _END, _INSTANT, _SAMPLE = 1, 2, 3, 4
_STATE_CLEARED = 1

_NO_WORKER = -1000
_THREADS = {SUBMITTER: "submitter", COMMUNICATOR: "communication", _NO_WORKER: "program"}
_TASK_DETAILS = ("id", "priority", "predicted_s", "cpu_s", "flops", "bytes", "cores")
_TASK_TEXTS = ("source", "implementation", "outcome")

# Given some rows of a table and their positions in it, the fields of their events.
Describe = Callable[[pa.Table, Array], list[Any]]


def files(trace: Trace, path: Path) -> dict[Path, Content]:
    return {path: _Timeline(trace).packets()}


def _annotations(rows: pa.Table, *names: str) -> list[Any]:
    return [_annotation(name, rows[name]) for name in names if rows[name].null_count < len(rows)]


def _annotation(name: str, values: Any) -> Any:
    if pa.types.is_dictionary(values.type):
        value = map_text(values, lambda text: sized(_STRING, text))
    elif pa.types.is_floating(values.type):
        value = fixed(_DOUBLE, values, "<f8")
    else:
        value = whole(_INTEGER, values)
    return sized(_ANNOTATION, sized(_KEY, name), value)


def _named(column: pa.ChunkedArray, field: int = _NAME) -> Any:
    return map_text(column, lambda text: sized(field, text))


class _Timeline:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._tracks: dict[tuple[int, str | None, Any], int] = {}
        self._descriptors: list[bytes] = []
        self._zero = extent(trace)[0]

    def packets(self) -> Iterator[Any]:
        trace = self._trace
        yield sized(_PACKET, whole(_SEQUENCE, 1), whole(_SEQUENCE_FLAGS, _STATE_CLEARED))
        for rank in trace.metadata.ranks:
            self._track(rank, None)
        yield self._new_tracks()
        yield from self._tasks()
        yield from self._states()
        yield from self._marks()
        yield from self._memory()
        yield from self._messages()
        for track in (*task_counts(trace), *series(bandwidth(trace)), *series(trace.tracks)):
            yield from self._counter(track)

    def _track(self, rank: int, name: str | None, which: Any = 0, unit: str | None = None) -> int:
        """A track's id; with no name, the rank's. Tracks of one name show as lanes of one row."""
        if (rank, name, which) not in self._tracks:
            if name is None:
                title = f"rank {rank}" + " (simulated)" * self._trace.metadata.simulated
                body = sized(_PROCESS, whole(_PID, rank + 1), sized(_PROCESS_NAME, title))
            else:
                body = whole(_PARENT, self._track(rank, None)) + sized(_TRACK_NAME, name)
            if unit is not None:
                body += sized(_COUNTER, sized(_UNIT_NAME, unit) if unit else b"")
            self._tracks[rank, name, which] = uuid = len(self._tracks) + 1
            descriptor = sized(_DESCRIPTOR, whole(_UUID, uuid), body)
            self._descriptors.append(sized(_PACKET, whole(_SEQUENCE, 1), descriptor))
        return self._tracks[rank, name, which]

    def _new_tracks(self) -> bytes:
        descriptors, self._descriptors = self._descriptors, []
        return b"".join(descriptors)

    def _events(self, kind: int, times: Array, tracks: Any, *fields: Any) -> pa.Array:
        present = (field if isinstance(field, bytes) else optional(field) for field in fields)
        event = sized(_EVENT, whole(_TYPE, kind), whole(_TRACK, tracks), *present)
        return sized(_PACKET, whole(_TIMESTAMP, times - self._zero), whole(_SEQUENCE, 1), event)

    def _slices(
        self, table: pa.Table, keys: list[Array], title: Callable[..., str], describe: Describe
    ) -> Iterator[Any]:
        """Each row is a span, or an instant if the table has a `time`.

        `keys` are the rank and then whatever tells tracks apart, which `title` gets.
        """
        instants = "time" in table.column_names
        start, end = (numbers(table["time"]),) * 2 if instants else bounds(table)
        track = np.zeros(len(table), np.int64)
        for key, rows in groups(*keys):
            lane = lanes(start[rows], end[rows])
            uuids = [self._track(key[0], title(*key), (key, at)) for at in range(lane.max() + 1)]
            track[rows] = np.array(uuids)[lane]
        yield self._new_tracks()
        # At equal times Perfetto keeps the order of the file, so each end follows its start.
        order = np.lexsort((end, start))
        for first in range(0, len(order), BATCH_ROWS):
            rows = order[first : first + BATCH_ROWS]
            fields = describe(table.take(rows), rows)
            if instants:
                yield flat(self._events(_INSTANT, start[rows], track[rows], *fields))
            else:
                begin = self._events(_BEGIN, start[rows], track[rows], *fields)
                yield flat(join(begin, self._events(_END, end[rows], track[rows])))

    def _on_workers(self, suffix: str = "") -> Callable[[int, int], str]:
        names = names_by(self._trace.workers, "worker")

        def title(rank: int, worker: int) -> str:
            return (names.get((rank, worker)) or _THREADS.get(worker, f"worker {worker}")) + suffix

        return title

    def _tasks(self) -> Iterator[Any]:
        trace = self._trace
        tasks = spans(trace.tasks.append_column("row", pa.array(np.arange(len(trace.tasks)))))
        row = numbers(tasks["row"])
        graph = task_graph(trace)
        before, after = numbers(graph["before"]), numbers(graph["after"])
        drawn = np.isin(before, row) & np.isin(after, row)
        flows = len(trace.messages) + 1 + np.flatnonzero(drawn)
        arrows = [
            gather(fixed(field, flows, "<u8"), np.searchsorted(row, ends[drawn]), len(tasks))
            for field, ends in ((_FLOW, before), (_FLOW_END, after))
        ]
        metrics = {name: values for (name, _), values in task_metrics(trace, tasks)}

        def describe(some: pa.Table, rows: Array) -> list[Any]:
            return [
                _named(some["name"]),
                sized(_CATEGORY, "task"),
                *_annotations(some, *_TASK_DETAILS, *_TASK_TEXTS),
                *(_annotation(k, pa.array(v[rows], from_pandas=True)) for k, v in metrics.items()),
                *(each.take(rows) for each in arrows),
            ]

        keys = [numbers(tasks["rank"]), numbers(tasks["worker"], _NO_WORKER)]
        yield from self._slices(tasks, keys, self._on_workers(), describe)

    def _states(self) -> Iterator[Any]:
        def describe(some: pa.Table, _: Array) -> list[Any]:
            return [_named(some["state"]), sized(_CATEGORY, "state")]

        states = spans(self._trace.states)
        keys = [numbers(states["rank"]), numbers(states["worker"], SUBMITTER)]
        return self._slices(states, keys, self._on_workers(" states"), describe)

    def _marks(self) -> Iterator[Any]:
        marks = spans(self._trace.marks)
        thread, threads = text_codes(marks["thread"])
        on_worker = self._on_workers(" marks")

        def title(rank: int, worker: int, at: int) -> str:
            return threads[at] if at >= 0 and worker < 0 else on_worker(rank, worker)

        def describe(some: pa.Table, _: Array) -> list[Any]:
            category = _named(some["category"], _CATEGORY).fill_null(sized(_CATEGORY, "mark"))
            return [_named(some["name"]), category]

        keys = [numbers(marks["rank"]), numbers(marks["worker"], _NO_WORKER), thread]
        return self._slices(marks, keys, title, describe)

    def _memory(self) -> Iterator[Any]:
        names = names_by(self._trace.memories, "memory")

        def memory(rank: int, number: int) -> str:
            return names.get((rank, number), f"memory {number}" if number >= 0 else "elsewhere")

        copies, evictions = spans(self._trace.transfers), self._trace.evictions
        yield from self._slices(
            copies,
            [numbers(copies[name], -1) for name in ("rank", "from_memory", "to_memory")],
            lambda rank, source, target: f"{memory(rank, source)} to {memory(rank, target)}",
            lambda some, _: [
                _named(some["kind"]).fill_null(sized(_NAME, "transfer")),
                sized(_CATEGORY, "transfer"),
                *_annotations(some, "bytes", "region", "task"),
            ],
        )
        yield from self._slices(
            evictions,
            [numbers(evictions[name], -1) for name in ("rank", "memory")],
            lambda rank, number: f"evictions from {memory(rank, number)}",
            lambda some, _: [
                sized(_NAME, "eviction") + sized(_CATEGORY, "eviction"),
                *_annotations(some, "bytes", "region"),
            ],
        )

    def _messages(self) -> Iterator[Any]:
        messages = self._trace.messages
        whole_and_causal = pc.less_equal(messages["sent"], messages["received"])
        flow = pc.if_else(whole_and_causal, pa.array(np.arange(len(messages)) + 1), None)
        messages = messages.append_column("flow", flow)

        def describe(verb: str, peer: str, field: int) -> Describe:
            return lambda some, _: [
                sized(_NAME, verb, optional(some[peer], "?")),
                sized(_CATEGORY, "message"),
                *_annotations(some, "tag", "bytes"),
                fixed(field, some["flow"], "<u8"),
            ]

        sent, received = messages["sent"], messages["received"]
        flights = messages.append_column("start", sent)
        flights = spans(flights.append_column("end", pc.coalesce(received, sent)))
        send = describe("send to rank ", "to_rank", _FLOW)
        yield from self._slices(flights, [numbers(flights["from_rank"])], lambda _: "sends", send)
        ends = known(messages.append_column("time", received), "time")
        receive = describe("receive from rank ", "from_rank", _FLOW_END)
        yield from self._slices(ends, [numbers(ends["to_rank"])], lambda _: "receives", receive)

    def _counter(self, track: Track) -> Iterator[Any]:
        uuid = self._track(track.rank, track.name, track.unit, track.unit)
        yield self._new_tracks()
        for first in range(0, len(track.times), BATCH_ROWS):
            rows = slice(first, first + BATCH_ROWS)
            values = fixed(_VALUE, track.values[rows], "<f8")
            yield flat(self._events(_SAMPLE, track.times[rows], uuid, values))
