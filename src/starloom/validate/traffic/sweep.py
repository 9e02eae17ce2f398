"""Times and verifies the steps of babel, pebb and pbqt, pass after pass.

The clock runs from a call's launch until the device has finished it. Resets and checks fall between
calls. Every call is verified, unless the pauses would spoil a load that is meant to be continuous.
"""

import math
import statistics
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from starloom.energy import Sensors
from starloom.validate.loads import SLICE_S
from starloom.validate.measure import VERIFY_SHARE, WARM_UP_S, Measurement
from starloom.validate.operands import Check
from starloom.validate.results import Part

_SAMPLES = 10_000  # of each step's times, for its median


class Step(ABC):
    """One kernel, or the copies of one size."""

    name: str
    nbytes: int  # that one call moves

    def prepare(self) -> None:  # noqa: B027
        """Untimed work before any call."""

    @abstractmethod
    def run(self, calls: int) -> None:
        """Make exactly this many calls, and wait for them."""

    @abstractmethod
    def reset(self) -> None:
        """Undo earlier calls, so that only the next one can leave the right answer."""

    @abstractmethod
    def check(self, corrupt: int) -> Check: ...


@dataclass(frozen=True)
class Pace:
    passes: int  # unless the action has a duration
    continuous: bool  # checks stay within a small share of the time
    queued: bool = False  # each step has a turn of its own, and many calls are launched at once
    timed: bool = True


class Sweep(Measurement):
    @abstractmethod
    def _make(self, owned: ExitStack) -> tuple[Sequence[Step], Pace]: ...

    def set_up(self, owned: ExitStack) -> None:
        self._start = self._clock()
        owned.enter_context(self._engine.in_use())
        steps, self._pace = self._make(owned)
        self._parts = {step: Part(step.name) for step in steps}
        self._times = {step: array("d") for step in steps}
        for step in steps:
            self._call(step, 1, checked=True)
        self._sensors = Sensors(self._engine.device)

    def run(self) -> None:
        result, steps = self._result, list(self._parts)
        if self._pace.timed:
            self._warm_up(steps)
            result.parts = list(self._parts.values())
            self._sensors.read()
            self._opened = self._clock(), 0, 0.0  # the interval: when, and the bytes and seconds
            turns = [[step] for step in steps] if self._pace.queued else [steps]
            for number, turn in enumerate(turns):
                self._repeat(turn, number, len(turns))
            if self._stop.requested:
                return
            self._close_interval(is_last=True)
            usual_s = sum(statistics.median(self._times[s]) * self._parts[s].calls for s in steps)
            result.typical = result.moved / max(usual_s, 1e-9) / 1e9
        result.run_s = self._clock() - self._start
        result.completed = True

    def _warm_up(self, steps: Sequence[Step]) -> None:
        """Setting up has made the first call."""
        end = self._clock() + min(WARM_UP_S, self._action.duration_ms / 4000)
        done = 1
        while done < self._action.warm_calls or self._clock() < end:
            for step in steps:
                if self._stop.requested:
                    return
                self._call(step, 1, checked=False)
            done += 1

    def _repeat(self, steps: Sequence[Step], turn: int, turns: int) -> None:
        action, pace, result = self._action, self._pace, self._result
        duration_s = action.duration_ms / 1000 or math.inf
        passes = math.inf if action.duration_ms else pace.passes
        every = action.check_every_batch or not pace.continuous
        start, verify_s = self._clock(), result.verify_s
        done, pass_s, check_s = 0, 0.0, result.verify_s
        while True:
            now = self._clock()
            left_s = start + duration_s - now
            last = done + 1 >= passes or left_s < 1.5 * pass_s
            affordable = result.verify_s - verify_s + check_s <= VERIFY_SHARE * (now - start)
            checked = every or last or affordable
            calls = 1
            if pace.queued and done and not checked:  # one lucky call must not start a flood
                room = min(SLICE_S, left_s - pass_s) / max(pass_s, 1e-9)
                calls = int(max(1, min(room, 8 * done, passes - done - 1)))
            before_s = result.verify_s
            for step in steps:
                if self._stop.requested:
                    return
                self._credit(step, calls, self._call(step, calls, checked))
            check_s = result.verify_s - before_s if checked else check_s
            pass_s = (self._clock() - now) / calls
            done += calls
            share = 1 if last else max(done / passes, (self._clock() - start) / duration_s)
            result.progress = (turn + min(share, 1)) / turns
            if last:
                return
            if not pace.queued:  # else each interval would hold another kernel
                self._close_interval(is_last=False)

    def _call(self, step: Step, calls: int, checked: bool) -> float:
        if checked:
            start = self._clock()
            step.reset()
            self._result.verify_s += self._clock() - start
        step.prepare()
        start = self._clock()
        step.run(calls)
        seconds = self._clock() - start
        if checked:
            self._parts[step].wrong_checks += not self._verify(step.check)
        return seconds

    def _credit(self, step: Step, calls: int, seconds: float) -> None:
        result, times = self._result, self._times[step]
        self._parts[step].add(calls, step.nbytes, seconds)
        result.calls, result.seconds = result.calls + calls, result.seconds + seconds
        result.moved += calls * step.nbytes
        if len(times) == _SAMPLES:
            del times[::2]
        times.append(seconds / calls)

    def _close_interval(self, is_last: bool) -> None:
        result, now = self._result, self._clock()
        opened, moved, seconds = self._opened
        if is_last or now - opened >= (self._action.interval_ms / 1000 or math.inf):
            self._end_interval(result.moved - moved, result.seconds - seconds)
            self._opened = now, result.moved, result.seconds
