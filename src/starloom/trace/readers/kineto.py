"""Traces of the PyTorch profiler. The tasks are the GPU kernels, and the workers their streams.

Host events far outnumber kernels, so they cost a second pass, made when `marks` is first used.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from starloom.trace.arrays import NOWHERE, Array, find, null_if_negative, pick_or_null
from starloom.trace.errors import TraceError
from starloom.trace.model import Metadata, Note, Trace, text_column
from starloom.trace.readers.building import Numbering, Rows, scaled
from starloom.trace.readers.json_stream import EndedEarlyError, JsonStream, Number
from starloom.trace.schemas import HOST, MAX_RANKS
from starloom.trace.source import Source

Event = dict[str, Any]

_KEYS = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:')
# The capitalised categories are those of 2021.
_KERNELS = frozenset(("kernel", "Kernel"))
_COPIES = frozenset(("gpu_memcpy", "Memcpy"))
_LAUNCHES = frozenset(("cuda_runtime", "cuda_driver", "Runtime"))
_ON_STREAMS = frozenset(("gpu_memset", "Memset", "gpu_user_annotation"))
_NOT_MARKS = _KERNELS | _COPIES | {"Trace"}
_DIRECTION = re.compile(r"\b([HDAP])to([HDAP])\b")
_MALFORMED = (KeyError, ValueError, TypeError, AttributeError, ArithmeticError)
_YEAR_2001_NS = 10**18
_NO_ARGUMENTS: Event = {}


def recognises(source: Source) -> bool:
    return source.head_text.lstrip().startswith("{") and bool(_KEYS.search(source.head_text))


class _Pass:
    """One pass over the file, which gives each event to `handle`."""

    def __init__(self, source: Source, handle: Callable[[Event], None]) -> None:
        source.require_unchanged()
        self.header: dict[str, Any] = {}
        self.problem: str | None = None
        self.malformed = 0
        try:
            for event in self._events(JsonStream(source.text())):
                try:
                    handle(event)
                except _MALFORMED:
                    self.malformed += 1
        except EndedEarlyError as error:
            self.problem = str(error)
        if source.cut_short:
            self.problem = self.problem or "is truncated or damaged, by its gzip checksum"

    def _events(self, stream: JsonStream) -> Iterator[Any]:
        for key in stream.keys():  # noqa: SIM118
            self.header[key] = None if key == "traceEvents" else stream.value()
            if key == "traceEvents":
                yield from stream.items()


def _whole(number: object) -> int:
    """A tool that rewrites the file may spell 7 as 7.0 or "7"."""
    return scaled(number, 0)


def _span(event: Event) -> tuple[int, int]:
    start, length = scaled(event["ts"], 3), scaled(event["dur"], 3)
    if length < 0:
        raise ValueError("a negative duration")
    return start, start + length


def _stream_of(event: Event) -> tuple[int, int]:
    arguments = event.get("args") or _NO_ARGUMENTS
    stream = arguments["stream"] if "stream" in arguments else str(event["tid"]).split()[-1]
    device = _whole(arguments["device"] if "device" in arguments else event["pid"])
    if not 0 <= device < MAX_RANKS:
        raise ValueError("no such device")
    return device, _whole(stream)


class _GpuWork:
    def __init__(self) -> None:
        self.names = Numbering[str]()
        self.streams = Numbering[tuple[int, int]]()
        self.kernels = Rows("start", "end", "name", "stream", "correlation")
        self.launches = Rows("time", "correlation")
        self.copies = Rows("start", "end", "from_memory", "to_memory", "bytes", "kind")
        self.copy_kinds = Numbering[str]()
        self.phases = defaultdict[str, int](int)
        self.categories = defaultdict[str, int](int)
        self.first: int | None = None
        self.last: int | None = None
        self.hip = False

    def add(self, event: Event) -> None:
        self.phases[phase := str(event["ph"])] += 1
        if phase != "X":
            return
        start, end = _span(event)
        self.categories[category := str(event.get("cat"))] += 1
        if self.first is None or start < self.first:
            self.first = start
        if self.last is None or end > self.last:
            self.last = end
        arguments = event.get("args") or _NO_ARGUMENTS
        if category in _KERNELS:
            name, stream = self.names[str(event["name"])], self.streams[_stream_of(event)]
            correlation = _whole(arguments.get("correlation", NOWHERE))
            self.kernels.add(start, end, name, stream, correlation)
        elif category in _LAUNCHES and "correlation" in arguments:
            self.launches.add(start, _whole(arguments["correlation"]))
            self.hip = self.hip or event["name"].startswith("hip")
        elif category in _COPIES:
            self._add_copy(event, arguments, start, end)

    def _add_copy(self, event: Event, arguments: Event, start: int, end: int) -> None:
        ends = [NOWHERE, NOWHERE]
        if "fromDevice" in arguments and "toDevice" in arguments:
            ends = [1 + _whole(arguments[end]) % MAX_RANKS for end in ("fromDevice", "toDevice")]
        elif direction := _DIRECTION.search(event["name"]):
            own = 1 + _stream_of(event)[0]
            ends = [{"H": HOST, "P": NOWHERE}.get(side, own) for side in direction.groups()]
        kind = self.copy_kinds[str(event["name"])]
        self.copies.add(start, end, *ends, _whole(arguments.get("bytes", NOWHERE)), kind)


def read(source: Source) -> Trace:
    work = _GpuWork()
    file = _Pass(source, work.add)
    if "traceEvents" not in file.header and not file.problem:
        raise TraceError(f"{source.path} is not a trace: it is JSON without `traceEvents`.")
    notes = [source.truncation(file.problem)] if file.problem else []
    if file.malformed:
        message = f"{source.path} has {file.malformed} malformed event(s). They are left out."
        notes.append(Note("malformed", message))

    streams = sorted(work.streams)
    numbers = {stream: worker for worker, stream in enumerate(streams)}
    tasks = _tasks(work, np.array([numbers[stream] for stream in work.streams], np.int32))
    if not streams:
        notes.append(Note("no_tasks", f"{source.path} holds no GPU kernel, so it has no tasks."))
    copies = work.copies.columns()
    memories = {HOST, *(1 + device for device, _ in streams)}
    memories.update(np.union1d(copies["from_memory"], copies["to_memory"]).tolist())
    memories.discard(NOWHERE)
    workers = tasks["worker"]
    host_side = cache(lambda: _host_side(source, numbers))
    return Trace(
        _metadata(source, file, work),
        notes,
        workers={
            "worker": np.arange(len(streams)),
            "name": [f"GPU{device} stream {stream}" for device, stream in streams],
            "kind": ["hip" if work.hip else "cuda"] * len(streams),
            "memory": [1 + device for device, _ in streams],
        },
        memories={
            "memory": sorted(memories),
            "name": [f"GPU{memory - 1}" if memory else "host" for memory in sorted(memories)],
        },
        tasks=tasks,
        transfers={
            **copies,
            **{end: null_if_negative(copies[end]) for end in ("from_memory", "to_memory", "bytes")},
            "kind": work.copy_kinds.column(copies["kind"]),
        },
        dependencies=lambda: _stream_order(workers),
        marks=lambda: host_side()["marks"],
        tracks=lambda: host_side()["tracks"],
    )


def _metadata(source: Source, file: _Pass, work: _GpuWork) -> Metadata:
    try:
        job = file.header.get("distributedInfo") or {}
        rank, size = (
            None if job.get(key) is None else _whole(job[key]) for key in ("rank", "world_size")
        )
        base = file.header.get("baseTimeNanoseconds")
        base = None if base is None else _whole(base)
    except _MALFORMED as error:
        raise TraceError(f"{source.path} has a malformed rank or base time: {error}.") from None
    if not 0 <= (rank or 0) < (MAX_RANKS if size is None else size) <= MAX_RANKS:
        raise TraceError(f"{source.path} is damaged: it claims to be rank {rank} of {size}.")
    # With no base, times are Unix times, unless the base was lost with the end of the file.
    dated = base is not None or (work.first or 0) > _YEAR_2001_NS
    return Metadata(
        "kineto",
        ranks=(rank or 0,),
        names_rank=rank is not None,
        world_size=size,
        start_ns=work.first or 0,
        end_ns=work.last,
        unix_ns=(base or 0) if dated and work.first is not None else None,
        extra={
            "base_time_ns": base,
            "events_by_phase": dict(work.phases),
            "spans_by_category": dict(work.categories),
        },
    )


def _tasks(work: _GpuWork, worker_of_stream: Array) -> dict[str, Any]:
    kernels, launches = work.kernels.columns(), work.launches.columns()
    order = np.argsort(kernels["start"], kind="stable")
    launch = find(launches["correlation"], kernels["correlation"][order])
    return {
        "id": np.arange(len(order)),
        "name": work.names.column(kernels["name"][order]),
        "worker": worker_of_stream[kernels["stream"][order]],
        "submitted": pick_or_null(launches["time"], launch),
        "start": kernels["start"][order],
        "end": kernels["end"][order],
    }


def _stream_order(workers: Array) -> dict[str, Any]:
    """Each kernel waits for the one before it on its stream. No other order is recorded."""
    order = np.argsort(workers, kind="stable")
    follows = np.flatnonzero(np.diff(workers[order]) == 0)
    kind = text_column(np.zeros(len(follows), np.int8), ["after"])
    return {"from_task": order[follows], "to_task": order[follows + 1], "kind": kind}


def _host_side(source: Source, workers: dict[tuple[int, int], int]) -> dict[str, dict[str, Any]]:
    names, categories, counters = Numbering[str](), Numbering[str](), Numbering[str]()
    threads = Numbering[tuple[str, str]]()
    titles: dict[tuple[str, str], str] = {}
    spans = Rows("start", "end", "name", "category", "thread", "worker")
    samples = Rows("time", "name")
    values: list[float] = []

    def add(event: Event) -> None:
        phase, category = event["ph"], str(event.get("cat"))
        thread = str(event.get("pid")), str(event.get("tid"))
        if phase == "X" and category not in _NOT_MARKS:
            on = workers.get(_stream_of(event), NOWHERE) if category in _ON_STREAMS else NOWHERE
            name = names[str(event["name"])]
            spans.add(*_span(event), name, categories[category], threads[thread], on)
        elif phase == "M" and event["name"] == "thread_name":
            titles[thread] = str(event["args"]["name"]).strip()
        elif phase == "C":
            for key, value in event["args"].items():
                if isinstance(value, int | Number) and np.isfinite(number := float(value)):
                    samples.add(scaled(event["ts"], 3), counters[f"{event['name']} {key}".strip()])
                    values.append(number)

    _Pass(source, add)
    marks, tracks = spans.columns(), samples.columns()
    labels = Numbering[str]()
    label_of = np.array([labels[titles.get(key, " ".join(key))] for key in threads], np.int32)
    order = np.argsort(tracks["time"], kind="stable")
    return {
        "marks": {
            **marks,
            "name": names.column(marks["name"]),
            "category": categories.column(marks["category"]),
            "thread": labels.column(label_of[marks["thread"]]),
            "worker": null_if_negative(marks["worker"]),
        },
        "tracks": {
            "name": counters.column(tracks["name"][order]),
            "time": tracks["time"][order],
            "value": np.array(values)[order],
        },
    }
