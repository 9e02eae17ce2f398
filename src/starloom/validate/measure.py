"""Runs one action on one device, and fills in its result as it goes.

Work goes out in slices of about a tenth of a second. The clock runs from before a slice's first
launch until the device has finished its last, and exactly those calls are credited. Uploads,
verification and sensors fall between slices.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starloom.energy import Health, Sensors
from starloom.validate.engines.base import Engine
from starloom.validate.loads import SLICE_S, CopyLoad, GemmLoad, Load
from starloom.validate.operands import Check
from starloom.validate.plan import LINK_MODULES, Action
from starloom.validate.results import Result

WARM_UP_S = 0.1
_OPEN_BURST_S = 1.0  # of a perf action with neither hot_calls nor a duration
VERIFY_SHARE = 0.025  # checks beyond the first and last stay within this share of the run
_POWER_INTERVAL_S = 1.0  # NVML's reading is a mean over that long
_MOST_MESSAGES = 100  # about wrong results, from one device


@dataclass
class Stop:
    """A flag that a signal handler may set, which rules out anything with a lock."""

    requested: bool = False


@dataclass(frozen=True)
class Company:
    """Who else takes part."""

    peer: Engine | None = None  # the other end of a copy
    is_crowded: bool = False  # other loads run at the same time
    sharers: int = 1  # the loads on all ranks that may draw on the host's memory at once


class Measurement(ABC):
    """`notify` gets "ramp" and "ramped", "interval" with a figure, and "wrong" with a message."""

    _start: float  # `set_up` gives these
    _sensors: Sensors

    def __init__(
        self,
        action: Action,
        engine: Engine,
        company: Company,
        result: Result,
        stop: Stop,
        notify: Callable[[str, Any], None],
    ) -> None:
        self._action, self._engine, self._company, self._result = action, engine, company, result
        self._stop, self._notify, self._clock = stop, notify, engine.clock
        self._check_s = 0.0  # what the latest check cost

    @abstractmethod
    def set_up(self, owned: ExitStack) -> None:
        """All that comes before loads in parallel start together."""

    @abstractmethod
    def run(self) -> None: ...

    def _verify(self, make_check: Callable[[int], Check]) -> bool:
        """`make_check` is told how many elements to spoil first. Returns whether all is right."""
        action, result = self._action, self._result
        start = self._clock()
        injects = action.inject_every and (result.checks + 1) % action.inject_every == 0
        check = make_check(action.inject_count if injects else 0)
        result.max_error = max(result.max_error, check.error)
        if check.wrong:
            message = check.wrong + (" (error_inject is on)" if injects else "")
            result.wrong, result.wrong_checks = result.wrong or message, result.wrong_checks + 1
            if result.wrong_checks <= _MOST_MESSAGES:
                self._notify("wrong", message)
        result.checks += 1
        self._check_s = self._clock() - start
        result.verify_s += self._check_s
        result.run_s = self._clock() - self._start
        return not check.wrong

    def _read_sensors(self) -> Health:
        result, health = self._result, self._sensors.read()
        result.health = _worst(result.health, health)
        if health.watts is not None:
            result.power.append(health.watts)
        return health

    def _end_interval(self, work: int, seconds: float) -> None:
        result = self._result
        result.intervals.append(work / max(seconds, 1e-9) / 1e9)
        health = self._read_sensors()
        figure = health.watts if self._action.module == "iet" else result.intervals[-1]
        if figure is not None:
            self._notify("interval", figure)


class SteadyLoad(Measurement):
    """Products or plain copies, one after another."""

    def set_up(self, owned: ExitStack) -> None:
        """Make the loads, and one untimed call of each, which pays for whatever is done once."""
        action, engine = self._action, self._engine
        self._start = self._clock()
        owned.enter_context(engine.in_use())
        loads: list[Load] = []
        if action.gemm:
            loads.append(GemmLoad(engine, engine.adapt(action.gemm), self._result.repeat, owned))
        if action.copy_bytes:
            way = action.module if action.module in LINK_MODULES else "memory"
            loads.append(CopyLoad(engine, way, action.copy_bytes))
        self._main, *self._secondary = loads
        self._result.work = self._main.work
        for load in (self._main, *self._secondary):
            self._slice(load, 1)
        if action.gemm:
            self._verify(self._main.check)
        self._sensors = Sensors(engine.device)

    def run(self) -> None:
        action = self._action
        ramp_s, self._duration_s, self._interval_s = _schedule(action)
        self._notify("ramp", None)
        self._ramp(max(ramp_s, WARM_UP_S))
        self._notify("ramped", None)
        self._sensors.read()  # starts the CPU's counters of power and throttling
        self._sustain()
        if self._stop.requested:
            return
        for load in self._secondary:
            self._slice(load, 1, fresh=True)
            self._verify(load.check)
        if isinstance(self._main, CopyLoad) and action.module in LINK_MODULES:
            self._result.latency_s = self._main.latency_s()
        self._result.run_s = self._clock() - self._start
        self._result.completed = True

    def _ramp(self, seconds: float) -> None:
        action, load = self._action, self._main
        end = self._clock() + seconds
        left = 0
        while (remaining := end - self._clock()) > load.call_s / 2 and not self._stop.requested:
            if left == 0:
                left = (action.module == "gst" and action.warm_calls) or load.calls_in(remaining)
                if action.copy_matrix:
                    load.upload()
            calls = min(left, load.calls_in(remaining))
            self._slice(load, calls)
            left -= calls
            self._run_secondary()

    def _sustain(self) -> None:
        """Batches until the time is up, or one batch. The last call is always verified."""
        action, load, result = self._action, self._main, self._result
        one_batch = action.module == "perf" or self._duration_s == math.inf
        size = action.hot_calls
        start = opened = self._clock()
        before = 0, 0.0  # calls and seconds when the interval opened
        left = 0.0
        while not self._stop.requested:
            if left == 0:
                left = size or (math.inf if action.module == "perf" else load.calls_in(SLICE_S))
                if action.copy_matrix:
                    load.upload()
            now = self._clock()
            remaining = start + self._duration_s - now
            ends_checked = one_batch or action.check_every_batch
            last = remaining < 1.5 * load.call_s or (one_batch and left == 1)
            checked = last or (ends_checked and left == 1) or self._can_afford_check(now)
            room = min(remaining - load.call_s, opened + self._interval_s - now)
            calls = 1 if checked else int(min(left - ends_checked, load.calls_in(room)))

            seconds = self._slice(load, calls, fresh=checked)
            result.seconds, result.calls = result.seconds + seconds, result.calls + calls
            left -= calls
            self._run_secondary()
            now = self._clock()
            counted = result.calls / size if one_batch and size else 0
            result.progress = 1 if last else min(1, max((now - start) / self._duration_s, counted))

            # A short tail is too noisy to judge alone. It still counts in the overall rate.
            tail = last and (not result.intervals or now - opened >= self._interval_s / 2)
            if tail or now - opened >= self._interval_s:
                work = (result.calls - before[0]) * result.work
                self._end_interval(work, result.seconds - before[1])
                opened, before = now, (result.calls, result.seconds)
            if checked:
                self._verify(load.check)
            if last:
                return

    def _slice(self, load: Load, calls: int, fresh: bool = False) -> float:
        if fresh:
            start = self._clock()
            load.reset()
            self._result.verify_s += self._clock() - start
        start = self._clock()
        load.run(calls)
        seconds = self._clock() - start
        load.learn(calls, seconds)
        return seconds

    def _run_secondary(self) -> None:
        for load in self._secondary:
            self._slice(load, load.calls_in(self._main.call_s * max(self._action.hot_calls, 1)))

    def _can_afford_check(self, now: float) -> bool:
        action, result = self._action, self._result
        if not action.gemm or action.module == "iet":  # the pause would lower the power
            return False
        budget = VERIFY_SHARE * (now - self._start)
        due = (result.checks + 1) * SLICE_S <= result.seconds
        return due and result.verify_s + 2 * self._check_s <= budget


def _schedule(action: Action) -> tuple[float, float, float]:
    """The ramp, the judged time and an interval, in seconds. An endless time means one batch."""
    ramp, duration, interval = (
        ms / 1000 for ms in (action.ramp_ms, action.duration_ms, action.interval_ms)
    )
    if action.module == "perf":
        if action.hot_calls:
            return 0, duration if action.duration_is_limit and duration else math.inf, math.inf
        return 0, duration or _OPEN_BURST_S, math.inf
    if action.module == "iet":  # RVS counts its ramp as part of the duration
        duration = duration or _POWER_INTERVAL_S
        ramp = min(ramp, duration / 2)
        return ramp, duration - ramp, max(interval, _POWER_INTERVAL_S)
    return ramp, duration or math.inf, interval


def _worst(so_far: Health, now: Health) -> Health:
    """The highest temperature and power, the lowest clocks, and every throttle reason."""

    def pick(choose: Any, name: str) -> Any:
        values = [getattr(health, name) for health in (so_far, now)]
        return choose([value for value in values if value is not None], default=None)

    known = [h.throttle_reasons for h in (so_far, now) if h.throttle_reasons is not None]
    return Health(
        temperature_c=pick(max, "temperature_c"),
        clock_mhz=pick(min, "clock_mhz"),
        memory_clock_mhz=pick(min, "memory_clock_mhz"),
        watts=pick(max, "watts"),
        throttle_reasons=tuple(sorted(set().union(*known))) if known else None,
    )
