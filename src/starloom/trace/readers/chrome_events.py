"""One pass over a file in Chrome's trace event format, which keeps a few numbers for each span."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from starloom.trace.arrays import NOWHERE, groups
from starloom.trace.readers.building import NarrowRows, Numbering, Rows, scaled
from starloom.trace.readers.json_stream import Damaged, JsonStream, TruncatedError
from starloom.trace.source import Source
from starloom.trace.text import short

Event = dict[str, Any]

MALFORMED = (KeyError, ValueError, TypeError, AttributeError, ArithmeticError)
_EVENT_KEYS = "ph|name|cat|pid|tid|ts|dur|args|id|bp|s|tts|tdur"
_NEXT_EVENT = re.compile(rf'[,\n}}]\s{{0,99}}(?=\{{\s{{0,99}}"({_EVENT_KEYS})"\s{{0,9}}:)')
_NEXT_KEY = re.compile(r'(?="(traceEvents|baseTimeNanoseconds|distributedInfo)"\s{0,9}:)')
_KEPT_KEYS = ("distributedInfo", "baseTimeNanoseconds", "viztracer_metadata")
# The arguments that say what a span is. The others are dropped.
_DETAILS = frozenset(
    (
        *("device", "stream", "direction", "fromDevice", "toDevice"),
        *("Collective name", "Process Group Ranks", "hlo_op"),
    )
)
_OPENS = {"B": 1, "E": 0, "b": 1, "e": 0, "S": 1, "F": 0}
_INSTANTS = frozenset("iInRTp")
_NO_TIME_SPENT = frozenset("stfNODVvc()=")  # flows, objects, memory dumps, clocks and contexts
_PROFILERS_OWN = ("Traces", "Spans", "")  # Kineto's pids for its own bookkeeping
_NO_ARGUMENTS: Event = {}
_EXAMPLES = 3


class Label(NamedTuple):
    """What many spans have in common."""

    name: str
    category: str
    pid: str
    tid: str
    details: dict[str, str]
    nests: bool  # it is part of its thread's call stack, unlike an instant or an async span


class Omissions:
    """Counts events, and describes the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._examples: list[str] = []

    def add(self, what: str, count: int = 1) -> None:
        self.count += count
        if len(self._examples) < _EXAMPLES and what not in self._examples:
            self._examples.append(what)

    def __str__(self) -> str:
        return "; ".join(self._examples) + (", and others" if self.count > _EXAMPLES else "")


class Events:
    def __init__(self, source: Source) -> None:
        self.header: dict[str, Any] = {}
        self.spans = NarrowRows("start", "length", "label", "correlation")
        self.sizes = Rows("span", "bytes")
        self.samples = Rows("time", "name")
        self.values: list[float] = []
        self.counters = Numbering[str]()
        self.process_names: dict[str, str] = {}
        self.thread_names: dict[tuple[str, str], str] = {}
        self.phases = defaultdict[str, int](int)
        self.malformed, self.salvaged, self.unpaired = Omissions(), Omissions(), Omissions()
        self.truncated = False
        self._count = 0
        self._labels = Numbering[tuple[Any, ...]]()
        self._stacks = Numbering[tuple[str, ...]]()
        self._edges = Rows("stack", "time", "opens", "label", "correlation", "bytes")
        self._read(source)
        self._pair_edges()
        self.labels = [
            Label(_text(name), _text(category), str(pid), str(tid), dict(details), nests)
            for name, category, pid, tid, details, nests in self._labels
        ]

    def _read(self, source: Source) -> None:
        empty = 0
        try:
            for event in self._events(source):
                if not event and isinstance(event, dict):
                    empty += 1
                    continue
                if empty:  # JAX ends its list with one, which is no damage
                    self.malformed.add("an empty event", empty)
                    empty = 0
                try:
                    self._add(event)
                except MALFORMED as error:
                    self._refuse(event, error)
        except TruncatedError:
            self.truncated = True

    def _events(self, source: Source) -> Iterator[Any]:
        stream = JsonStream(source.text(), _NEXT_EVENT, _NEXT_KEY)
        # The format lets a bare list lack its last bracket.
        if stream.next_is("[") or is_event_a_line(source):
            self.header["traceEvents"] = None
            yield from stream.items()
            return
        stream.next_is("{")
        for key, value in stream.members("traceEvents"):
            if isinstance(value, Iterator):
                self.header["traceEvents"] = None
                yield from value
            elif isinstance(value, Damaged):
                self.salvaged.add(f"the header at line {value.line}")
                if key == "distributedInfo":
                    self.header[key] = value.fields()
            elif key and key != "traceEvents":
                self.header[key] = value if key in _KEPT_KEYS else bool(value)

    def _refuse(self, event: Any, error: Exception) -> None:
        if isinstance(event, Damaged):
            fields = event.fields()
            try:
                self._add({**fields, "name": fields["name"], "args": fields})
                self.salvaged.add(f"{short(fields['name'], 40)} at line {event.line}")
            except MALFORMED:
                self.malformed.add(f"what is not valid JSON at line {event.line}")
        elif isinstance(event, dict):
            why = f"no {error}" if isinstance(error, KeyError) else short(str(error), 60)
            self.malformed.add(f"{short(_text(event.get('name')), 40) or 'an event'} ({why})")
        else:
            self.malformed.add("a value that is no event")

    def _add(self, event: Event) -> None:
        phase = event["ph"]
        if phase == "X":
            start, length = scaled(event["ts"], 3), scaled(event["dur"], 3)
            if length < 0:
                raise ValueError("a negative duration")
            self._add_span(start, start + length, *self._describe(event, True))
        elif phase in _NO_TIME_SPENT or phase == "P":
            pass
        elif phase in _OPENS:
            nests = phase in "BE"
            stack = self._stacks[_thread(event) if nests else _operation(event)]
            time = scaled(event["ts"], 3)
            self._edges.add(stack, time, _OPENS[phase], *self._describe(event, nests))
        elif phase in _INSTANTS:
            if event.get("pid") not in _PROFILERS_OWN:
                time = scaled(event["ts"], 3)
                self._add_span(time, time, *self._describe(event, False))
        elif phase == "C":
            self._add_samples(event)
        elif phase != "M":
            raise ValueError(f"the unknown phase {phase!r}")
        elif event["name"] == "thread_name":
            self.thread_names[_thread(event)] = str(event["args"]["name"]).strip()
        elif event["name"] == "process_name":
            self.process_names[_thread(event)[0]] = str(event["args"]["name"]).strip()
        self.phases[phase] += 1

    def _describe(self, event: Event, nests: bool) -> tuple[int, int, int]:
        """Its label, what joins a launch to its kernel, and its bytes."""
        get = event.get
        arguments = get("args")
        if type(arguments) is not dict:  # Chrome writes a string where it has stripped them
            arguments = _NO_ARGUMENTS
        details: tuple[tuple[str, str], ...] = ()
        if keys := _DETAILS.intersection(arguments):
            details = tuple([(key, str(arguments[key])) for key in keys])
        correlation = arguments.get("correlation", arguments.get("correlation_id"))
        size = arguments.get("bytes", arguments.get("size") if "direction" in keys else None)
        correlation = NOWHERE if correlation is None else scaled(correlation, 0)
        if size is not None:
            try:
                size = scaled(size, 0)
            except MALFORMED:  # a program's own argument may have that name
                size = None
        label = self._labels[get("name"), get("cat"), get("pid"), get("tid"), details, nests]
        return label, correlation, NOWHERE if size is None else size

    def _add_span(self, start: int, end: int, label: int, correlation: int, size: int) -> None:
        self.spans.add(start, end - start, label, correlation)
        if size != NOWHERE:
            self.sizes.add(self._count, size)
        self._count += 1

    def _add_samples(self, event: Event) -> None:
        time = scaled(event["ts"], 3)
        name = f"{event['name']}[{event['id']}]" if "id" in event else event["name"]
        for key, value in event["args"].items():
            with suppress(*MALFORMED):
                if math.isfinite(number := float(value)):
                    self.samples.add(time, self.counters[f"{name} {key}".strip()])
                    self.values.append(number)

    def _pair_edges(self) -> None:
        """An end closes the latest open span of its name, or if it names none, the latest."""
        edges, keys = self._edges.columns(), list(self._labels)
        for _, rows in groups(edges["stack"]):
            if (np.diff(edges["time"][rows]) < 0).any():
                rows = rows[np.lexsort((edges["opens"][rows], edges["time"][rows]))]
            stack: list[tuple[int, ...]] = []
            open_names = Counter[Any]()
            columns = (column[rows].tolist() for column in list(edges.values())[1:])
            for time, opens, label, correlation, size in zip(*columns, strict=True):
                name = keys[label][0]
                if opens:
                    stack.append((time, label, correlation, size))
                    open_names[name] += 1
                    continue
                if not stack or (name and not open_names[name]):
                    self.unpaired.add(f"an end of {short(_text(name), 40) or 'nothing'}")
                    continue
                while True:
                    start, first, early, known = stack.pop()
                    open_names[keys[first][0]] -= 1
                    if not name or keys[first][0] == name:
                        break
                    self.unpaired.add(f"{short(_text(keys[first][0]), 40)}, which never ends")
                if more := keys[label][4]:
                    first = self._labels[*keys[first][:4], keys[first][4] + more, keys[first][5]]
                self._add_span(start, time, first, max(early, correlation), max(known, size))
            for _, first, *_ in stack:
                self.unpaired.add(f"{short(_text(keys[first][0]), 40)}, which never ends")


def is_event_a_line(source: Source) -> bool:
    """Whether the file is events with no list around them, as some loggers write."""
    first = source.head_text.lstrip().partition("\n")[0].rstrip(", \r")
    is_object = first.startswith("{") and first.endswith("}") and '"traceEvents"' not in first
    return is_object and bool(re.search(r'"ph"\s*:', first))


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _thread(event: Event) -> tuple[str, str]:
    return str(event.get("pid")), str(event.get("tid"))


def _operation(event: Event) -> tuple[str, ...]:
    """What the events of one asynchronous operation share. Only a global id crosses processes."""
    ids = event.get("id2") or {"global": event["id"]}
    where = "" if "global" in ids else event.get("pid")
    name = event.get("name") if event["ph"] in "SF" else ""
    return tuple(map(str, (event.get("cat"), event.get("scope"), where, name, *ids.values())))
