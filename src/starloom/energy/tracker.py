"""Follows one device's meters through a run, and attributes their energy to its tasks."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from starloom.energy.accumulator import Accumulator, doubts_of, warn_once
from starloom.energy.attribution import Attribution, solve
from starloom.energy.busy_times import BusyTimes
from starloom.energy.meter import Meter
from starloom.energy.poller import PERIOD_S, period_for, poller
from starloom.energy.updates import Update, UpdateDetector
from starloom.signals import RLock

_STEP_IN_UNCERTAINTIES = 4  # the shortest step of the power curve
_TIMEOUT_S = 2.0
_PRECISE_S = 0.004


class Tracker:
    """Starts when it is made. `on_power` gets a time and the mean watts from then on."""

    def __init__(
        self, meters: Sequence[Meter], on_power: Callable[[float, float], None] | None = None
    ) -> None:
        self._on_power = on_power
        self._lock = RLock()  # guards all below
        self._accumulators = [Accumulator(meter) for meter in meters]
        self._start_s = self._read_s = time.monotonic()
        self.period_s = max(meter.period_s for meter in meters)
        self._updates = UpdateDetector(self.period_s)
        self._updates.see(self._start_s, self._start_s, 0.0)
        self._shown = self._latest = Update(self._start_s, self.period_s, 0.0)
        self._busy = BusyTimes()
        self._stopped = False
        poller.add(self._poll, period_for(meters))

    @property
    def failure(self) -> str | None:
        failed = (f"{a.meter.name}: {a.failure}" for a in self._accumulators if a.failure)
        return next(failed, None)

    @property
    def integrated(self) -> bool:
        return any(accumulator.integrated for accumulator in self._accumulators)

    def _poll(self) -> float:
        with self._lock:
            return PERIOD_S if self._stopped else self._read(insist=False)

    def _read(self, insist: bool) -> float:
        before_s, joules = time.monotonic(), 0.0
        for accumulator in self._accumulators:
            accumulator.read(insist)
            joules += accumulator.settled_joules
        self._read_s = now = time.monotonic()
        if self.failure:
            return PERIOD_S
        if update := self._updates.see(before_s, now, joules):
            self._latest = update
            self._busy.add_update(update)
            self._show(update)
        return self._updates.delay_s(now)

    def _show(self, update: Update) -> None:
        shown, seconds = self._shown, update.time_s - self._shown.time_s
        uncertainty_s = max(shown.uncertainty_s, update.uncertainty_s)
        if self._on_power and seconds > _STEP_IN_UNCERTAINTIES * uncertainty_s:
            self._shown = update
            self._on_power(shown.time_s, (update.joules - shown.joules) / seconds)

    def next_update(self) -> Update | None:
        """Wait for an update that surely comes after this call. None if the meter stands still."""
        asked_s, seen = time.monotonic(), set[Update]()
        while time.monotonic() < asked_s + max(_TIMEOUT_S, 5 * self.period_s):
            with self._lock:
                self._read(insist=False)
                latest = self._latest
            if latest.time_s - latest.uncertainty_s / 2 >= asked_s:
                seen.add(latest)
                # A vague update means that this thread was held up, so look for a better one.
                if latest.uncertainty_s < _PRECISE_S or len(seen) > 3:
                    break
            time.sleep(0.002)
        return min(seen, key=lambda update: update.uncertainty_s, default=None)

    @property
    def windows(self) -> int:
        return max(len(self._busy.edges) - 1, 0)

    def add_tasks(
        self, kinds: Sequence[Hashable], which: NDArray[Any], start: NDArray[Any], end: NDArray[Any]
    ) -> None:
        """Task i is of the kind `kinds[which[i]]`. Times are seconds on `time.monotonic`."""
        with self._lock:
            self._busy.add_tasks(kinds, which, start, end)
            # While the meter is unreadable no edge comes, and tasks must not pile up.
            self._busy.settle(self._read_s if self.failure else self._updates.settled_s)

    def stop(self) -> None:
        try:
            with self._lock:
                if not self._stopped:
                    self._stopped = True
                    self._read(insist=True)
        finally:
            poller.remove(self._poll)
        warn_once(doubts_of(self._accumulators), stacklevel=1)

    def attribution(self, idle_w: float | None = None) -> Attribution | None:
        """Splits the energy so far among the tasks. None if a meter failed, or none has moved."""
        with self._lock:
            if not self._stopped:
                self._read(insist=True)
            total_j = sum(accumulator.joules for accumulator in self._accumulators)
            if self.failure or not total_j:
                return None
            return solve(self._busy, self._read_s - self._start_s, total_j, idle_w)
