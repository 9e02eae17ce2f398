"""Finds the moments at which a meter updates. A reading is the energy up to the latest one."""

from collections import deque
from typing import NamedTuple

from starloom.energy.poller import PERIOD_S

_SLOW_S = 0.03
_STEPS = 16  # readings in a period, while an update is due
_REST = 0.92  # the part of a period after an update in which the next is not looked for


class Update(NamedTuple):
    time_s: float
    uncertainty_s: float  # the length of the span in which it happened
    joules: float


class UpdateDetector:
    """Starts from the meter's stated period, and corrects that from what it sees."""

    def __init__(self, period_s: float) -> None:
        self.period_s = period_s
        self.settled_s = -float("inf")  # no later update will be dated before this
        self._joules: float | None = None
        self._intervals: deque[float] = deque(maxlen=9)
        self._latest = Update(0.0, 0.0, 0.0)
        self._dated = False  # whether `_latest` is an update, and not the first reading
        self._looked_s: float | None = None  # where the latest update's span began, if just seen

    def see(self, before_s: float, after_s: float, joules: float) -> Update | None:
        """A reading that was taken between two times."""
        previous_s, self.settled_s = self.settled_s, before_s
        if self._joules is None:
            self._joules, self._latest = joules, Update(after_s, 0.0, joules)
            return None
        if joules == self._joules:
            still_s = before_s - (self._latest.time_s + self._latest.uncertainty_s / 2)
            if still_s > 2 * self.period_s:
                self.period_s = still_s
            self._looked_s = None
            return None
        if self._looked_s is not None:  # two updates within these two gaps
            self.period_s = min(self.period_s, after_s - self._looked_s)
        earliest_s = max(previous_s, before_s - self.period_s)
        update = Update((earliest_s + after_s) / 2, after_s - earliest_s, joules)
        if self._dated and self._looked_s is None:
            # At its shortest: too short a period costs a reading, too long a one hides updates.
            self._intervals.append(
                update.time_s - self._latest.time_s - self._latest.uncertainty_s / 2
            )
            self.period_s = sorted(self._intervals)[(len(self._intervals) - 1) // 2]
        self._joules, self._latest, self._dated, self._looked_s = joules, update, True, previous_s
        return update

    def delay_s(self, now: float) -> float:
        """A slow meter is read often only while its update is due."""
        since_s = now - (self._latest.time_s - self._latest.uncertainty_s / 2)
        if self.period_s < _SLOW_S or since_s > 3 * self.period_s:
            return PERIOD_S
        rest_s = _REST * self.period_s - since_s if self._dated else 0
        return max(rest_s, self.period_s / _STEPS, 0.004)
