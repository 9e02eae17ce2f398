"""`Runtime(counters=[...])`: counts for each task, summed by kind and written to the trace."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom import _core
from starloom.counters import CounterError, RangeProfiler, events, perf
from starloom.devices import discovery
from starloom.devices.base import Device
from starloom.metering.metered_run import Kind, MeteredRun
from starloom.signals import RLock

_MAX_KINDS = 4096
_OTHERS = Kind("(other tasks)", "", "any", "")


@dataclass(frozen=True)
class Count:
    """One counter, for one kind of task."""

    tasks: int  # those in which it was counted
    total: float

    @property
    def mean(self) -> float:
        return self.total / self.tasks


@dataclass(frozen=True)
class RunCounts:
    """What `counters=` has counted.

    Attributes:
        tasks: For each kind of task and each counter, the number of `tasks` in which it was
            counted, their `total` and their `mean`. A counter that was never counted for a kind is
            absent.
        missing: The counters that can't be used. Each gives a `RuntimeWarning`, and the run goes
            on.
        user_only: Events that leave out the kernel, for want of permission.
    """

    tasks: dict[Kind, dict[str, Count]]
    missing: dict[str, CounterError]
    user_only: list[str]


class TaskCounts:
    """Making one checks the names and takes hold of the GPUs' counters."""

    def __init__(self, run: MeteredRun, session: _core.Session, asked: Iterable[str]) -> None:
        names = events.split(asked)
        self._run = run
        self._lock = RLock()  # guards the sums
        self._sums: dict[Kind, dict[str, Count]] = {}
        self._plan = perf.Plan.of(name for name in names if not events.is_gpu_metric(name))
        self._missing = dict(self._plan.missing)
        self._profilers: dict[Device, RangeProfiler] = {}
        self._since_ns = time.monotonic_ns()
        self._ran, self._counted = False, set[str]()
        self._probe: _core.CounterProbe | None = None
        with ExitStack() as self._closing:
            if metrics := list(filter(events.is_gpu_metric, names)):
                self._open_gpus(metrics)
            if self._plan.groups and run.cpus:
                self._probe = _core.CounterProbe(self._plan.group_attributes(), run.cpus)
                self._probe.attach(session)
                self._closing.callback(self._probe.close)
            elif self._plan.groups:
                why = CounterError("the runtime has no CPU worker", cause="absent")
                self._missing.update(dict.fromkeys(self._plan.parts, why))
            for name, error in self._missing.items():
                warnings.warn(f"{name} is not counted: {error}", RuntimeWarning, stacklevel=2)
            self._closing = self._closing.pop_all()

    def _open_gpus(self, metrics: list[str]) -> None:
        gpus = [device for device in self._run.devices if device.kind == "cuda"]
        if not gpus:
            why = CounterError("the runtime has no CUDA device", "See `starloom info`", "absent")
            self._missing.update(dict.fromkeys(metrics, why))
        for device in gpus:
            try:
                ordinal = discovery.find("cuda").index(device)
                profiler = RangeProfiler(metrics, ordinal, device_wide=False)
            except CounterError as error:
                self._missing.update(dict.fromkeys(metrics, error))
                continue
            self._closing.enter_context(profiler)
            self._missing.update(profiler.missing)
            if profiler.sets:
                self._profilers[device] = profiler

    def profiles(self, device: Device) -> bool:
        return device in self._profilers

    def around_launch(
        self, device: Device, task: int, entry: int
    ) -> AbstractContextManager[None] | None:
        return self._range(device, task, entry) if self.profiles(device) and entry else None

    @contextmanager
    def _range(self, device: Device, task: int, entry: int) -> Iterator[None]:
        profiler, values = self._profilers[device], {}
        with ExitStack() as scope:
            with self._giving_up_on_faults(device):
                values = scope.enter_context(profiler.range(self._run.kind_of(entry)))
            start_ns = time.monotonic_ns()
            yield
            with self._giving_up_on_faults(device):
                scope.close()
        for name, value in values.items():
            if value is not None:
                unit = profiler.units[name]
                self._add(name, unit, np.array([task]), np.array([entry]), np.array([value]))
                self._run.write_sample(f"{name} {self._run.label(device)}", unit, start_ns, value)

    @contextmanager
    def _giving_up_on_faults(self, device: Device) -> Iterator[None]:
        """A fault of the profiler ends the profiling, and never fails the task."""
        try:
            yield
        except CounterError as error:
            profiler = self._profilers.pop(device)
            self._missing.update(dict.fromkeys(profiler.names, error))
            profiler.close()

    def collect(self) -> None:
        """Take what the CPU workers have counted since the last call."""
        if (probe := self._probe) is None:
            return
        with self._lock:
            rows = np.frombuffer(probe.take_rows(), np.int64).reshape(-1, probe.row_words)
            since_ns, self._since_ns = self._since_ns, time.monotonic_ns()
            seconds = max(self._since_ns - since_ns, 1) * 1e-9
        raw = rows[:, _columns(self._plan)]
        self._ran |= len(rows) > 0
        for name in self._plan.parts:
            values, unit = self._plan.scaled(name, raw)[0], self._plan.unit(name)
            counted, total = ~np.isnan(values), np.nansum(values)
            self._add(name, unit, rows[counted, 0], rows[counted, 1], values[counted])
            if counted.any() or not len(rows):
                self._run.write_sample(name, f"{unit}/s", since_ns, total / seconds)

    def _add(
        self, name: str, unit: str, tasks: NDArray[Any], entries: NDArray[Any], values: NDArray[Any]
    ) -> None:
        if not len(tasks):
            return
        self._run.write_metric(name, unit, tasks, values)
        counts, totals = np.bincount(entries), np.bincount(entries, values)
        kinds = {int(entry): self._run.kind_of(int(entry)) for entry in np.flatnonzero(counts)}
        with self._lock:
            self._counted.add(name)
            for entry, kind in kinds.items():
                has_room = kind in self._sums or len(self._sums) < _MAX_KINDS
                sums = self._sums.setdefault(kind if has_room else _OTHERS, {})
                old = sums.get(name, Count(0, 0.0))
                sums[name] = Count(old.tasks + int(counts[entry]), old.total + float(totals[entry]))

    def report(self) -> RunCounts:
        missing = dict(self._missing)
        for name in self._plan.parts:
            if self._probe is not None and (code := self._probe.error):
                missing[name] = perf.explain(OSError(code, os.strerror(code)))
            elif self._ran and name not in self._counted:
                missing[name] = perf.NEVER_RAN
        with self._lock:
            tasks = {kind: dict(sums) for kind, sums in self._sums.items()}
        return RunCounts(tasks, missing, list(self._plan.user_only))

    def close(self) -> None:
        with self._closing:
            self.collect()
            if self._run.trace is not None:
                missing = self.report().missing
                self._run.trace.note("counters_missing", {n: str(e) for n, e in missing.items()})


def _columns(plan: perf.Plan) -> NDArray[np.intp]:
    """Where a probe's row has each event's count, time enabled and time running."""
    columns, first = [], 2
    for group in plan.groups:
        columns += [(first + 2 + member, first, first + 1) for member in range(len(group))]
        first += 2 + len(group)
    return np.array(columns)
