"""`measure`: the counts of a stretch of code."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

from starloom.barriers import wait_at_barriers
from starloom.counters import events, perf
from starloom.counters.cupti.ranges import RangeProfiler
from starloom.counters.errors import CounterError
from starloom.signals import interruptible, shielded

DEFAULT_EVENTS = (
    "task-clock",
    "context-switches",
    "cpu-migrations",
    "page-faults",
    "cycles",
    "instructions",
    "branches",
    "branch-misses",
)

_NEXT_PASS = CounterError(
    "it does not fit one pass with the metrics before it",
    "Use sl.counters.RangeProfiler on repeated work, or sl.counters.Sampler",
    "absent",
)


class Counts:
    """The counts of a block, which are filled in when it ends.

    Attributes:
        values (dict): By name. A value is `None` if, and only if, its name is in `missing`.
        units (dict): By name. The clocks are in nanoseconds.
        missing (dict): A `CounterError` for each `None`.
        scaled (dict): Values that are estimates, because the hardware was shared, each with the
            part of the time that was counted.
        user_only (list): Events that leave out the kernel, for want of permission.
        seconds (float): The block's length.
    """

    def __init__(self, names: list[str], scope: str, device: int) -> None:
        self.names, self._scope, self._device = names, scope, device
        self._plan = perf.Plan.of(name for name in names if not events.is_gpu_metric(name))
        self._closing: ExitStack | None = None
        self._reset()

    def _reset(self) -> None:
        self.values: dict[str, float | None] = dict.fromkeys(self.names)
        self.missing: dict[str, CounterError] = dict(self._plan.missing)
        self.units = {name: self._plan.unit(name) for name in self.names}
        self.scaled: dict[str, float] = {}  # for estimates: the share of the time that was counted
        self.user_only = list(self._plan.user_only)
        self.seconds: float | None = None

    def __enter__(self) -> Self:
        if self._closing is not None:
            raise RuntimeError("this measurement is already open: call measure() again to nest")
        self._reset()
        self._wait()
        try:
            self._open()
        except BaseException:  # perhaps a signal that was held back until the end
            if self._closing is not None:
                self.__exit__(KeyboardInterrupt)
            raise
        return self

    @shielded
    def _open(self) -> None:
        with ExitStack() as closing:
            if metrics := list(filter(events.is_gpu_metric, self.names)):
                self._open_gpu(metrics, closing)
            self._cpu = perf.OpenCounters(self._plan, self._scope, closing)
            self._start_s = time.monotonic()
            self._closing = closing.pop_all()

    @shielded
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._closing is not None
        closing, self._closing = self._closing, None
        with closing:
            if error_type is None or issubclass(error_type, Exception):  # Ctrl-C does not wait
                interruptible(self._wait)()
            differences = self._cpu.differences()
            self.seconds = time.monotonic() - self._start_s
        for name, parts in self._plan.parts.items():
            value, share = map(float, self._plan.scaled(name, differences))
            if math.isnan(value):
                failures = (self._cpu.failed[part] for part in parts if part in self._cpu.failed)
                self.missing[name] = next(failures, perf.NEVER_RAN)
                continue
            self.values[name] = round(value) if parts[0].scale == 1 else value
            if share < 0.9999:
                self.scaled[name] = share

    def _wait(self) -> None:
        if self._scope == "process":
            wait_at_barriers()

    def _open_gpu(self, names: list[str], closing: ExitStack) -> None:
        try:
            profiler = closing.enter_context(RangeProfiler(names, self._device))
            scope = profiler.range()
            values = scope.__enter__()
        except CounterError as error:
            self.missing.update(dict.fromkeys(names, error))
            return

        def finish() -> None:
            try:
                scope.__exit__(None, None, None)
                cause = CounterError("CUPTI gave no number: its unit was idle", cause="absent")
            except CounterError as error:
                cause = error
            later = {name: _NEXT_PASS for members in profiler.sets[1:] for name in members}
            self.values.update(values)
            self.units.update(profiler.units)
            for name in names:
                if values[name] is None:
                    self.missing[name] = profiler.missing.get(name) or later.get(name, cause)

        closing.callback(finish)

    def as_dict(self) -> dict[str, Any]:
        """All of those, for JSON."""
        return {
            "seconds": self.seconds,
            "values": self.values,
            "units": self.units,
            "scaled": self.scaled,
            "user_only": self.user_only,
            "missing": [explained(name, error) for name, error in self.missing.items()],
        }

    def __repr__(self) -> str:
        return f"<counts {self.values}>"


def explained(what: str, error: CounterError) -> dict[str, str]:
    return {"what": what, "why": error.why, "remedy": error.remedy, "cause": error.cause}


def measure(
    names: str | Iterable[str] = DEFAULT_EVENTS, *, scope: str = "process", device: int = 0
) -> Counts:
    """Count perf events, and CUPTI metrics on the GPU `device`, over a `with` block.

    `names` is a list, or one string with commas. By default it is the first eight events of `perf
    stat`. A misspelt name is a `ValueError` with suggestions.

    The scope `"process"` counts every thread, and the threads and processes that they start. Both
    ends then wait for the active runtime's tasks, and it takes a file descriptor for each thread
    and event. The scope `"thread"` counts the calling thread alone.
    """
    if scope not in ("process", "thread"):
        raise ValueError(f"scope must be 'process' or 'thread', not {scope!r}")
    if not (chosen := events.split(names)):
        raise ValueError("name at least one counter, such as 'page-faults'")
    return Counts(chosen, scope, device)
