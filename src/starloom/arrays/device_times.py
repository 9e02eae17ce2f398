"""Gives the device's kernels to the user's lines, for traces and for `starloom run --explain`."""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import TYPE_CHECKING

from starloom import _core
from starloom.devices.base import Device, Event
from starloom.runtime.hooks import line_of, source_line
from starloom.runtime.registry import open_runs

if TYPE_CHECKING:
    from starloom.devices.kernels.queue import Queue
    from starloom.trace.recording.writer import Writer

Site = tuple[CodeType | None, int]
Label = tuple[list[Site], int, int]  # each operation's site, and the elements and bytes
Launch = tuple[Event, Event, Label, int]  # with the host's time when it was submitted

# The engine counts its tasks, entries and sites up from zero.
_FIRST_TASK, _FIRST_ENTRY = 1 << 40, 1 << 31

seconds_by_site: defaultdict[Site, float] = defaultdict(float)
notes: set[str] = set()  # why kernels stayed on the CPUs

_tasks = itertools.count(_FIRST_TASK)
_entries = itertools.count(_FIRST_ENTRY)


class Timeline:
    """In a trace, the device's queue is a worker with a memory of its own."""

    def __init__(self, device: Device, queue: "Queue") -> None:
        self._device, self._queue = device, queue
        self._trace: Writer | None = None

    def trace_in(self, session: _core.Session | None) -> None:
        run = open_runs.get(session) if session else None
        if run is None or run.trace is None or run.trace is self._trace:
            return
        self._trace = trace = run.trace
        self._worker, self._memory = len(run.setup.workers()), 1 + len(run.setup.devices)
        self._entries: dict[tuple[Site, int], int] = {}
        self._known: tuple[Event, int] | None = None  # an event, and its time on the host's clock
        self._previous = 0, 0  # the latest kernel's number and end
        kind = self._device.kind
        trace.declare("memory", id=self._memory, name=self._device.name, capacity=None)
        worker = {"name": f"{kind} arrays", "kind": kind, "memory": self._memory}
        trace.declare("worker", id=self._worker, **worker, runs_arrays=True)
        self._queue.wait(event := self._queue.mark())
        self._known = event, time.monotonic_ns()

    def transfer(self, nbytes: int, is_upload: bool) -> AbstractContextManager[None]:
        return self._transfer(self._trace, nbytes, is_upload) if self._trace else nullcontext()

    @contextmanager
    def _transfer(self, trace: "Writer", nbytes: int, is_upload: bool) -> Iterator[None]:
        start = time.monotonic_ns()
        yield
        source, target = (0, self._memory) if is_upload else (self._memory, 0)
        trace.transfer(source, target, nbytes, start, time.monotonic_ns())

    def add(self, launches: Sequence[Launch], latest: Event, began: int, now: int) -> None:
        """They have finished, and so has `latest`. The program has waited for it since `began`."""
        trace = self._trace if self._trace and self._trace.active else None
        for start, end, label, submitted in launches:
            seconds, sites = self._queue.seconds_between(start, end), label[0]
            for site in sites:
                seconds_by_site[site] += seconds / len(sites)
            if trace:
                first, last = (min(max(self._time_of(e), submitted), now) for e in (start, end))
                self._record(trace, submitted, first, last, label)
        if trace:
            from starloom.trace.recording import layout

            wait = layout.packer("waits").pack(began, now, layout.PROGRAM, layout.PROGRAM_WAIT)
            trace.write_records("waits", wait)
            # The time between two events loses digits as it grows.
            self._known = latest, min(self._time_of(latest), now)

    def _time_of(self, event: Event) -> int:
        assert self._known is not None
        return self._known[1] + max(
            round(self._queue.seconds_between(self._known[0], event) * 1e9), 0
        )

    def _record(self, trace: "Writer", submitted: int, start: int, end: int, label: Label) -> None:
        from starloom.trace.recording import layout

        sites, elements, nbytes = label
        code, instruction = site = sites[-1]
        if (entry := self._entries.get((site, elements))) is None:
            entry = self._entries[site, elements] = next(_entries)
            sizes = {"footprint": f"{elements} elements", "bytes": nbytes, "flops": None}
            names = {"name": kernel_name(code, instruction), "implementation": "generated"}
            trace.declare("entry", id=entry, **names, **sizes, cores=1)
            if code:
                trace.declare("site", id=entry, where=source_line(code, instruction))
        task, (before, free) = next(_tasks), self._previous
        self._previous = task, end
        if before:  # the queue is in order
            follows = layout.packer("accesses").pack(task << 3 | layout.AFTER, task - before)
            trace.write_records("accesses", follows)
        ready = min(max(submitted, free), start)
        times, unknown = (submitted, ready, start, start, end), float("nan")
        where = entry, entry if code else 0, 0, self._worker
        fields = task, *times, 0, unknown, unknown, *where, layout.RAN, 0
        trace.write_records("tasks", layout.packer("tasks").pack(*fields))


def kernel_name(code: CodeType | None, instruction: int) -> str:
    """A fused kernel is named for the line that it ends on."""
    return f"{os.path.basename(code.co_filename)}:{line_of(code, instruction)}" if code else "array"
