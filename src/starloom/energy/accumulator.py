"""Turns one meter's readings into the energy used since a start, and cross-checks them."""

import math
import time
import warnings
from collections.abc import Iterable

from starloom.energy.meter import Meter

_STUCK_PERIODS = 5
_STUCK_S = 0.5
_LONG_GAP_S = 30.0
_RETRIES = 3
_LATE_S = 1.0  # an update may hold this much more than the time between two readings
_LEAST_S = 1.0
_LEAST_PERIODS = 10
_TOLERANCE = 0.2
_LAG_S = 1.0  # a power reading may be a mean over this long
_LONGEST_GAP_S = 1.5  # between readings; what the power did in a longer one is unknown

_warned: set[str] = set()


class Accumulator:
    """Follows wraps, and integrates power wherever the counter is missing or stuck.

    The caller makes sure that only one thread uses it at a time.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.cross_check = CrossCheck(meter)
        self._lost: str | None = None  # why the total can't be known any more
        self._error: str | None = None  # of the latest reading
        self._total = 0.0
        self._uncounted = 0.0  # integrated power since the counter last moved
        self._substituted = False
        self._counter: float | None = None
        self._watts: float | None = None
        self._moved_s = self.read_s = time.monotonic()
        self.read(insist=True)
        self._lost = self._error

    def read(self, insist: bool = False) -> None:
        """One failed reading in the middle loses nothing, so only those at the ends insist."""
        for attempt in range(_RETRIES if insist else 1):
            if attempt:
                time.sleep(0.002)
            try:
                counter, watts = self._sample()
            except Exception as error:  # an outside meter must not end the polling thread
                self._error = f"it could not be read ({error})"
            else:
                self._error = None
                self._advance(time.monotonic(), counter, watts)
                return

    def _sample(self) -> tuple[float | None, float | None]:
        counter = self.meter.joules()
        if counter is not None and not math.isfinite(counter):
            raise ValueError(f"its counter is {counter}")
        try:
            watts = self.meter.watts()
        except OSError:
            if counter is None:
                raise
            watts = None
        return counter, watts if watts is not None and 0 <= watts < math.inf else None

    def _advance(self, now: float, counter: float | None, watts: float | None) -> None:
        gap = now - self.read_s
        if watts is not None and self._watts is not None:
            self._uncounted += (watts + self._watts) / 2 * gap
        self.cross_check.see_power(watts, gap)
        if counter is not None and self._counter is not None:
            wraps_at = self.meter.range_j
            if wraps_at and gap > max(_LONG_GAP_S, wraps_at / self.meter.peak_w):
                self._lost = f"it went unread for {gap:.0f} s, which can hide a wrap"
            step = self._step(self._counter, counter, gap)
            if step is None:
                self._lost = "its counter was reset, or wrapped at an unknown value"
            elif step < 0:
                counter = self._counter  # it counts again once it has caught up
            elif step > 0:
                self.cross_check.see_step(
                    step, self._uncounted, now - self._moved_s, self._is_stuck()
                )
                # A counter that wakes up may or may not include what it slept through.
                if self._is_stuck() and self._uncounted > step:
                    step, self._substituted = self._uncounted, True
                self._total += step
                self._uncounted, self._moved_s = 0.0, now
        self._counter = self._counter if counter is None else counter
        self._watts = self._watts if watts is None else watts
        self.read_s = now

    def _step(self, before: float, after: float, gap_s: float) -> float | None:
        """Negative for a slight step back, and None for a reset.

        A fall is a wrap only if the device could have used that much energy in the time.
        """
        meter, step = self.meter, after - before
        most = meter.peak_w * (gap_s + meter.period_s + _LATE_S)
        slight = meter.peak_w * meter.period_s
        if step >= 0:
            if meter.range_j and step > most and 0 < meter.range_j - step <= slight:
                return step - meter.range_j  # back across the wrap
            return step
        if meter.range_j and 0 <= step + meter.range_j <= most:
            return step + meter.range_j
        return step if -step <= min(slight, before / 100) else None

    def _is_stuck(self) -> bool:
        return self.read_s - self._moved_s > max(_STUCK_S, _STUCK_PERIODS * self.meter.period_s)

    def _counts_power(self) -> bool:
        return self._uncounted > 0 and (self._total == 0 or self._is_stuck())

    @property
    def integrated(self) -> bool:
        return self._substituted or self._counts_power()

    @property
    def failure(self) -> str | None:
        return self._lost or self._error

    @property
    def settled_joules(self) -> float:
        """Like `joules`, but a counter's first step is waited for, so it never goes back."""
        counts_power = self._counter is None or self._is_stuck()
        return self._total + (self._uncounted if counts_power else 0.0)

    @property
    def joules(self) -> float:
        """The energy so far, which means nothing after a `failure`."""
        return self._total + (self._uncounted if self._counts_power() else 0.0)


def doubts_of(accumulators: Iterable[Accumulator]) -> dict[str, str]:
    """A message for each meter whose counter and power reading disagree, by its name."""
    return {a.meter.name: doubt for a in accumulators if (doubt := a.cross_check.doubt)}


class CrossCheck:
    """Compares a meter's counter with its power reading, since some GPUs' counters are far off.

    It sums both from one step of the counter to the next, so the meter's period does not matter.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._counted_j = self._integrated_j = self._seconds = 0.0
        self._low_w, self._high_w = math.inf, 0.0
        self._comparable = False  # since the counter's latest step

    def see_power(self, watts: float | None, gap_s: float) -> None:
        if watts is None or gap_s > _LONGEST_GAP_S:
            self._comparable = False
        else:
            self._low_w, self._high_w = min(self._low_w, watts), max(self._high_w, watts)

    def see_step(self, counted_j: float, integrated_j: float, seconds: float, stuck: bool) -> None:
        if self._comparable and not stuck:
            self._counted_j += counted_j
            self._integrated_j += integrated_j
            self._seconds += seconds
        self._comparable = True

    @property
    def doubt(self) -> str | None:
        counted, integrated, seconds = self._counted_j, self._integrated_j, self._seconds
        if seconds < max(_LEAST_S, _LEAST_PERIODS * self._meter.period_s):
            return None
        allowed = _TOLERANCE * max(counted, integrated) + (self._high_w - self._low_w) * _LAG_S
        if abs(counted - integrated) <= allowed:
            return None
        return (
            f"its energy counter gives {counted / seconds:.1f} W, but its power reading "
            f"{integrated / seconds:.1f} W. The counter is used, and may be wrong"
        )


def warn_once(doubts: dict[str, str], stacklevel: int) -> None:
    for name, doubt in doubts.items():
        if name not in _warned:
            _warned.add(name)
            warnings.warn(f"energy meter {name}: {doubt}", RuntimeWarning, stacklevel + 1)
