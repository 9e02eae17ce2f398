"""Compares a meter's energy counter with its power reading. Some GPUs' counters are far off."""

import math
import warnings

from starloom.energy.meter import Meter

_LEAST_S = 1.0
_LEAST_PERIODS = 10
_TOLERANCE = 0.2
_LAG_S = 1.0  # a power reading may be a mean over this long
_LONGEST_GAP_S = 1.5  # between readings; what the power did in a longer one is unknown

_warned: set[str] = set()


class Agreement:
    """Sums both from one step of the counter to the next, so that its period does not matter."""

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
