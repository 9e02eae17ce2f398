"""Chrome's trace event format, as PyTorch's profiler, JAX, VizTracer and others write it.

The tasks are the kernels, and the workers their streams. Without kernels, they are the outermost
calls on the host, and its threads. All other spans are marks.
"""

import re
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from starloom.text import encodable
from starloom.trace.arrays import (
    NOWHERE,
    Array,
    Ints,
    find,
    groups,
    null_if_negative,
    pick_or_null,
)
from starloom.trace.errors import TraceError
from starloom.trace.model import Metadata, Note, Trace, text_column
from starloom.trace.readers.building import Numbering, scaled
from starloom.trace.readers.chrome_calls import outermost_calls
from starloom.trace.readers.chrome_events import MALFORMED, Events, Label, is_event_a_line
from starloom.trace.readers.chrome_roles import Role, device_kind, meanings, tool_of
from starloom.trace.readers.chrome_strays import strays
from starloom.trace.schemas import HOST, MAX_RANKS, SUBMITTER
from starloom.trace.source import Source
from starloom.trace.span_names import FILLS, LAUNCHES, OPERATORS, PYTHON
from starloom.trace.text import natural_order, short

_KEYS = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:')
_YEAR_2001_NS = 10**18


def recognises(source: Source) -> bool:
    head = source.head_text.lstrip()
    if head.startswith("["):
        return bool(re.match(r"\[\s*\{", head) and re.search(r'"ph"\s*:', head))
    if not head.startswith("{"):
        return False
    tail = ""
    for text in source.text():  # the events may follow a long table of stack frames
        if _KEYS.search(tail + text):
            return True
        tail = text[-99:]
    return is_event_a_line(source)


def read(source: Source) -> Trace:
    events = Events(source)
    if "traceEvents" not in events.header and not (events.truncated or source.cut_short):
        raise TraceError(f"{source.path} is not a trace: it is JSON without `traceEvents`.")
    file = _File(events)
    metadata, tasks = _metadata(source, file), file.tasks()
    workers = tasks["worker"]
    return Trace(
        metadata,
        _notes(source, file, len(workers)),
        workers=file.workers(),
        memories=file.memories,
        tasks=tasks,
        transfers=file.transfers,
        dependencies=lambda: stream_order(workers) if file.streams else {},
        marks=file.marks,
        tracks=file.tracks,
        windows=file.windows,
    )


def stream_order(workers: Array) -> dict[str, Any]:
    """Each kernel waits for the one before it on its stream. No other order is recorded."""
    order = np.argsort(workers, kind="stable")
    follows = np.flatnonzero(np.diff(workers[order]) == 0)
    kind = text_column(np.zeros(len(follows), np.int8), ["after"])
    return {"from_task": order[follows], "to_task": order[follows + 1], "kind": kind}


class _File:
    """`role` has a row for each span. Lists have an item for each label."""

    def __init__(self, events: Events) -> None:
        self.events, self.labels = events, events.labels
        self.tool = tool_of(events)
        self.meanings = meanings(events, self.tool)
        start, self.length, self.label, correlation = events.spans.columns().values()
        self.start: Ints = start.astype(np.int64, copy=False)
        self.role = self._of_spans([meaning.role for meaning in self.meanings], np.int8)
        self.strays = self._leave_out_strays()
        kernels = (self.meanings[label] for label in self._labels_with(Role.KERNEL))
        self.streams = sorted(
            {kernel.stream for kernel in kernels if kernel.stream},
            key=lambda stream: (stream[0], natural_order(stream[1])),
        )
        if not (self.streams or (self.role == Role.HOST).any()):
            self.role[(self.role == Role.ASIDE) & (self.length > 0)] = Role.HOST
        self.threads = [] if self.streams else self._host_threads()
        places: dict[Any, int] = {at: n for n, at in enumerate(self.streams or self.threads)}
        # A stream that only fills memory has no worker, so its device's first stands in.
        firsts = {device: places[device, stream] for device, stream in reversed(self.streams)}
        for meaning in self.meanings:
            if meaning.stream and re.fullmatch(FILLS, meaning.category, re.IGNORECASE):
                places.setdefault(meaning.stream, firsts.get(meaning.stream[0], NOWHERE))
        self.worker_of_label = np.array(
            [
                places.get(meaning.stream if self.streams else (label.pid, label.tid), NOWHERE)
                for label, meaning in zip(self.labels, self.meanings, strict=True)
            ],
            np.int32,
        )
        self._submitted = self._launches(correlation) if self.streams else None

    def _end(self, rows: Ints | slice = slice(None)) -> Ints:
        return np.asarray(self.start[rows] + self.length[rows])

    def _of_spans(self, by_label: list[Any], kind: type = bool) -> Array:
        return np.asarray(np.array(by_label, kind)[self.label])

    def _labels_with(self, role: Role) -> list[int]:
        return np.flatnonzero(np.bincount(self.label[self.role == role])).tolist()

    def _text(self, rows: Ints, by_label: list[str | None]) -> pa.Array:
        texts = Numbering[str]()
        codes = np.full(len(by_label), NOWHERE, np.int32)
        for label in np.flatnonzero(np.bincount(self.label[rows])).tolist():
            if (text := by_label[label]) is not None:
                codes[label] = texts[text]
        return texts.column(codes[self.label[rows]])

    def _leave_out_strays(self) -> Ints:
        for label in self._labels_with(Role.MALFORMED):
            what = f"{short(self.labels[label].name, 40)} (no such device)"
            self.events.malformed.add(what, int((self.label == label).sum()))
        own = np.flatnonzero(self.role == Role.PROFILE)
        profile = (int(self.start[own].min()), int(self._end(own).max())) if len(own) else None
        streams = Numbering[Any]()
        stream = [streams[m.stream] if m.role <= Role.COPY else NOWHERE for m in self.meanings]
        found = strays(self.start, self._end(), self._of_spans(stream, np.int32), profile)
        rows = np.flatnonzero(found & (self.role != Role.MALFORMED))
        self.role[rows] = Role.MALFORMED
        return rows

    def _host_threads(self) -> list[tuple[str, str]]:
        """Process by process, with the main thread first."""
        names = self.events.thread_names
        threads = dict.fromkeys(self.labels[at][2:4] for at in self._labels_with(Role.HOST))
        processes = Numbering[str]()

        def order(thread: Any) -> tuple[int, bool]:
            is_main = thread[0] == thread[1] or names.get(thread) in ("MainThread", "python")
            return processes[thread[0]], not is_main

        return sorted(threads, key=order)

    def _task_rows(self) -> Ints:
        if self.streams:
            rows = np.flatnonzero(self.role == Role.KERNEL)
        else:
            rows = np.flatnonzero(self.role == Role.HOST)
            categories = [meaning.category for meaning in self.meanings]
            operator = self._of_spans([each in OPERATORS for each in categories])
            if has_operators := bool(operator[rows].any()):
                frame = self._of_spans([each in (PYTHON, "xla_runtime") for each in categories])
                rows = rows[~frame[rows]]
            chosen = [rows[:0]]
            for _, some in groups(self.worker_of_label[self.label[rows]]):
                mine = rows[some]
                flags = operator[mine] if has_operators else None
                chosen.append(mine[outermost_calls(self.start[mine], self._end(mine), flags)])
            rows = np.concatenate(chosen)
        return rows[np.argsort(self.start[rows], kind="stable")]

    def tasks(self) -> dict[str, Any]:
        rows = self._task_rows()
        tasks = {
            "id": np.arange(len(rows)),
            "name": self._text(rows, [label.name for label in self.labels]),
            "worker": self.worker_of_label[self.label[rows]],
            "start": self.start[rows],
            "end": self._end(rows),
        }
        if not self.streams:
            return tasks | {"implementation": self._categories(rows)}
        tasks["submitted"] = self._submitted
        if any(collectives := list(map(_collective, self.labels))):
            tasks["collective"] = self._text(rows, collectives)
        return tasks

    def _launches(self, correlation: Array) -> pa.Array:
        """When each kernel was launched."""
        launches = [bool(re.fullmatch(LAUNCHES, m.category)) for m in self.meanings]
        calls = self._of_spans(launches) & (correlation != NOWHERE) & (self.role == Role.HOST)
        launch = find(correlation[calls], correlation[self._task_rows()])
        return pick_or_null(self.start[calls], launch)

    def _categories(self, rows: Ints) -> pa.Array:
        return self._text(rows, [meaning.category or None for meaning in self.meanings])

    def _device_name(self, device: int) -> str:
        return f"{self._kind.upper() if self._kind in ('tpu', 'mtia') else 'GPU'}{device}"

    @cached_property
    def _kind(self) -> str:
        return device_kind(self.events)

    @cached_property
    def _processes(self) -> dict[str, int]:
        """Each process has a memory of its own. The first is the host's."""
        pids = dict.fromkeys(pid for pid, _ in self.threads)
        return {pid: at and MAX_RANKS + at for at, pid in enumerate(pids)}

    @cached_property
    def _thread_titles(self) -> dict[tuple[str, str], str]:
        names = self.events.thread_names
        threads = {(label.pid, label.tid) for label in self.labels}
        uses = Counter(names.get(thread) for thread in threads)
        return {
            thread: encodable(name if name and uses[name] == 1 else f"{name} {ids}".strip())
            for thread in threads
            for name, ids in [(names.get(thread, ""), " ".join(thread))]
        }

    def workers(self) -> dict[str, Any]:
        if self.streams:
            names = [encodable(f"{self._device_name(d)} stream {s}") for d, s in self.streams]
            memories = [1 + device for device, _ in self.streams]
        else:
            names = [self._thread_titles[thread] for thread in self.threads]
            memories = [self._processes[pid] for pid, _ in self.threads]
        kinds = [self._kind if self.streams else "cpu"] * len(names)
        return {"worker": np.arange(len(names)), "name": names, "kind": kinds, "memory": memories}

    def memories(self) -> dict[str, Any]:
        used = {end for at in self._labels_with(Role.COPY) for end in self.meanings[at].route}
        used.update(1 + device for device, _ in self.streams)
        names = {HOST: "host"} | {m: self._device_name(m - 1) for m in sorted(used) if m > 0}
        if len(self._processes) > 1:
            for pid, memory in self._processes.items():
                names[memory] = encodable(f"{self.events.process_names.get(pid, 'process')} {pid}")
        return {"memory": list(names), "name": list(names.values())}

    def transfers(self) -> dict[str, Any]:
        rows, sizes = np.flatnonzero(self.role == Role.COPY), self.events.sizes.columns()
        routes = np.array([meaning.route for meaning in self.meanings], np.int32).reshape(-1, 2)
        source, target = routes[self.label[rows]].T
        kinds = [f"{each.name} {each.details.get('direction', '')}" for each in self.labels]
        return {
            "start": self.start[rows],
            "end": self._end(rows),
            "from_memory": null_if_negative(source),
            "to_memory": null_if_negative(target),
            "bytes": pick_or_null(sizes["bytes"], find(sizes["span"], rows)),
            "kind": self._text(rows, [kind.strip() for kind in kinds]),
        }

    def marks(self) -> dict[str, Any]:
        chosen = np.isin(self.role, (Role.BESIDE_KERNELS, Role.HOST, Role.ASIDE))
        chosen[self._task_rows()] = False
        rows = np.flatnonzero(chosen)
        role, worker = self.role[rows], self.worker_of_label[self.label[rows]]
        is_known = (role == Role.HOST) | ((role == Role.BESIDE_KERNELS) & (worker != NOWHERE))
        threads: list[str | None] = [
            self._thread_titles[label.pid, label.tid] + " (aside)" * (meaning.role == Role.ASIDE)
            for label, meaning in zip(self.labels, self.meanings, strict=True)
        ]
        return {
            "start": self.start[rows],
            "end": self._end(rows),
            "name": self._text(rows, [label.name for label in self.labels]),
            "category": self._categories(rows),
            "thread": self._text(rows, threads),
            "worker": pa.array(np.where(worker == NOWHERE, SUBMITTER, worker), mask=~is_known),
        }

    def tracks(self) -> dict[str, Any]:
        samples = self.events.samples.columns()
        order = np.argsort(samples["time"], kind="stable")
        if self.extent:  # a stray sample would be an error, as a time years from the start
            order = order[np.abs(samples["time"][order] - self.extent[0]) < _YEAR_2001_NS // 1000]
        return {
            "name": self.events.counters.column(samples["name"][order]),
            "time": samples["time"][order],
            "value": np.array(self.events.values)[order],
        }

    def windows(self) -> dict[str, Any]:
        if not (self.extent and (self.role == Role.PROFILE).any()):
            return {}
        return {"start": self.extent[:1], "end": self.extent[1:]}

    @cached_property
    def extent(self) -> tuple[int, int] | None:
        kept = self.role != Role.MALFORMED
        if not kept.any():
            return None
        first = self.start.min(where=kept, initial=2**63 - 1)
        return int(first), int(self._end().max(where=kept, initial=first))

    def spans_by_category(self) -> dict[str, int]:
        counts = Counter[str]()
        for label, count in zip(self.labels, np.bincount(self.label).tolist(), strict=False):
            counts[label.category] += count * label.nests
        return dict(+counts)

    def host_processes(self) -> list[str]:
        return sorted({self.labels[label].pid for label in self._labels_with(Role.HOST)})


def _collective(label: Label) -> str | None:
    name = label.details.get("Collective name")
    return name and f"{name} {label.details.get('Process Group Ranks', '')}".strip()


def _notes(source: Source, file: _File, tasks: int) -> list[Note]:
    events, path = file.events, source.path
    notes = []
    if events.truncated or source.cut_short:
        how = (
            "is truncated" if events.truncated else "is truncated or damaged, by its gzip checksum"
        )
        notes.append(source.truncation(how))
    for kind, found, what in (
        ("malformed", events.malformed, "malformed event(s), which are left out"),
        ("unfinished", events.unpaired, "event(s) with no begin or no end, which are left out"),
        ("salvaged", events.salvaged, "value(s) of invalid JSON, which are read as far as can be"),
    ):
        if found.count:
            notes.append(Note(kind, f"{path} has {found.count} {what}: {found}."))
    if len(file.strays):
        names = dict.fromkeys(short(file.labels[at].name, 40) for at in file.label[file.strays[:3]])
        message = (
            f"{path} has {len(file.strays)} event(s) with times far outside the rest, which are "
            f"left out: {', '.join(names)}."
        )
        notes.append(Note("stray", message))
    samples = events.phases.get("P") or events.header.get("samples")
    unread = {"stack samples": samples, "system events": events.header.get("systemTraceEvents")}
    if any(unread.values()):
        which = " and ".join(name for name, present in unread.items() if present)
        notes.append(Note("skipped", f"{path} also holds {which}, which are left out."))
    if not tasks:
        notes.append(Note("no_tasks", f"{path} holds no kernel and no call, so it has no tasks."))
    return notes


def _metadata(source: Source, file: _File) -> Metadata:
    header = file.events.header
    try:
        job = header.get("distributedInfo") or {}
        rank, size, base = (
            None if value is None else scaled(value, 0)
            for value in (
                job.get("rank"),
                job.get("world_size"),
                (header.get("viztracer_metadata") or header).get("baseTimeNanoseconds"),
            )
        )
    except MALFORMED as error:
        raise TraceError(f"{source.path} has a malformed rank or base time: {error}.") from None
    if not 0 <= (rank or 0) < (MAX_RANKS if size is None else size) <= MAX_RANKS:
        raise TraceError(f"{source.path} is damaged: it claims to be rank {rank} of {size}.")
    first, last = file.extent or (0, None)
    # With no base, times are Unix times, unless the base was lost with the end of the file.
    dated = file.extent and (base is not None or first > _YEAR_2001_NS)
    return Metadata(
        "kineto" if file.tool == "pytorch" else "chrome",
        ranks=(rank or 0,),
        names_rank=rank is not None,
        world_size=size,
        start_ns=first,
        end_ns=last,
        unix_ns=(base or 0) if dated else None,
        extra={
            "tool": file.tool,
            "processes": file.host_processes(),
            "base_time_ns": base,
            "events_by_phase": dict(file.events.phases),
            "spans_by_category": file.spans_by_category(),
        },
    )
