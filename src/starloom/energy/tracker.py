"""Follows one device's meters through a run, and attributes their energy to its tasks."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from starloom.energy import agreement
from starloom.energy.attribution import Attribution, solve
from starloom.energy.ledger import Ledger
from starloom.energy.meter import Meter
from starloom.energy.odometer import Odometer, doubts_of
from starloom.energy.poller import PERIOD_S, period_for, poller
from starloom.energy.updates import Update, Updates
from starloom.signals import RLock

_DOUBTS_IN_A_STEP = 4
_PATIENCE_S = 2.0
_SHARP_S = 0.004


class Tracker:
    """Starts when it is made. `on_power` gets a time and the mean watts from then on."""

    def __init__(
        self, meters: Sequence[Meter], on_power: Callable[[float, float], None] | None = None
    ) -> None:
        self._on_power = on_power
        self._lock = RLock()  # guards all below
        self._odometers = [Odometer(meter) for meter in meters]
        self._start_s = self._read_s = time.monotonic()
        self.period_s = max(meter.period_s for meter in meters)
        self._updates = Updates(self.period_s)
        self._updates.see(self._start_s, self._start_s, 0.0)
        self._shown = self._latest = Update(self._start_s, self.period_s, 0.0)
        self._ledger = Ledger()
        self._stopped = False
        poller.add(self._poll, period_for(meters))

    @property
    def failure(self) -> str | None:
        failed = (f"{o.meter.name}: {o.failure}" for o in self._odometers if o.failure)
        return next(failed, None)

    @property
    def integrated(self) -> bool:
        return any(odometer.integrated for odometer in self._odometers)

    def _poll(self) -> float:
        with self._lock:
            return PERIOD_S if self._stopped else self._read(insist=False)

    def _read(self, insist: bool) -> float:
        before_s, joules = time.monotonic(), 0.0
        for odometer in self._odometers:
            odometer.read(insist)
            joules += odometer.settled_joules
        self._read_s = now = time.monotonic()
        if self.failure:
            return PERIOD_S
        if update := self._updates.see(before_s, now, joules):
            self._latest = update
            self._ledger.add_update(update)
            self._show(update)
        return self._updates.delay_s(now)

    def _show(self, update: Update) -> None:
        shown, seconds = self._shown, update.time_s - self._shown.time_s
        if self._on_power and seconds > _DOUBTS_IN_A_STEP * max(shown.doubt_s, update.doubt_s):
            self._shown = update
            self._on_power(shown.time_s, (update.joules - shown.joules) / seconds)

    def next_update(self) -> Update | None:
        """Wait for an update that surely comes after this call. None if the meter stands still."""
        asked_s, seen = time.monotonic(), set[Update]()
        while time.monotonic() < asked_s + max(_PATIENCE_S, 5 * self.period_s):
            with self._lock:
                self._read(insist=False)
                latest = self._latest
            if latest.time_s - latest.doubt_s / 2 >= asked_s:
                seen.add(latest)
                if latest.doubt_s < _SHARP_S or len(seen) > 3:  # else this thread was held up
                    break
            time.sleep(0.002)
        return min(seen, key=lambda update: update.doubt_s, default=None)

    @property
    def windows(self) -> int:
        return max(len(self._ledger.edges) - 1, 0)

    def add_tasks(
        self, kinds: Sequence[Hashable], which: NDArray[Any], start: NDArray[Any], end: NDArray[Any]
    ) -> None:
        """Task i is of the kind `kinds[which[i]]`. Times are seconds on `time.monotonic`."""
        with self._lock:
            self._ledger.add_tasks(kinds, which, start, end)
            # While the meter is unreadable no edge comes, and tasks must not pile up.
            self._ledger.settle(self._read_s if self.failure else self._updates.settled_s)

    def stop(self) -> None:
        try:
            with self._lock:
                if not self._stopped:
                    self._stopped = True
                    self._read(insist=True)
        finally:
            poller.remove(self._poll)
        agreement.warn_once(doubts_of(self._odometers), stacklevel=1)

    def attribution(self, idle_w: float | None = None) -> Attribution | None:
        """So far. None if a meter failed, or if none has moved."""
        with self._lock:
            if not self._stopped:
                self._read(insist=True)
            total_j = sum(odometer.joules for odometer in self._odometers)
            if self.failure or not total_j:
                return None
            return solve(self._ledger, self._read_s - self._start_s, total_j, idle_w)
