"""Windows between a meter's updates, with the time that each kind of task ran in each."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.energy.updates import Update

MAX_KINDS = 96
MAX_WINDOWS = 2048
OTHERS = "(other tasks)"
_WINDOW_IN_UNCERTAINTIES = 8  # an uncertain edge would blur the tasks on its two sides


class BusyTimes:
    """When it is full, neighbouring windows merge. So memory is bounded, and a long task that is
    reported only at its end still goes to the windows in which it ran.
    """

    def __init__(self) -> None:
        self.edges: list[Update] = []
        self.kinds: dict[Hashable, int] = {}  # to columns
        self.counts = np.zeros(MAX_KINDS + 1, np.int64)
        # Row i is the time before edge i, so the first and the last lie outside all windows.
        self.busy_s = np.zeros((MAX_WINDOWS + 2, MAX_KINDS + 1))
        self._shortest_s = 0.0
        self._waiting: list[tuple[NDArray[Any], ...]] = []

    def add_update(self, update: Update) -> None:
        if self.edges:
            last = self.edges[-1]
            needed_s = _WINDOW_IN_UNCERTAINTIES * max(last.uncertainty_s, update.uncertainty_s)
            if update.time_s - last.time_s < max(needed_s, self._shortest_s):
                is_sharper = update.uncertainty_s < last.uncertainty_s / 2
                if len(self.edges) == 1 and is_sharper:  # a better start
                    self.edges[0] = update
                    self.busy_s[0] += self.busy_s[1]
                    self.busy_s[1] = 0
                return
        self.edges.append(update)
        if len(self.edges) > MAX_WINDOWS:
            half = MAX_WINDOWS // 2
            self.edges = self.edges[::2]
            self.busy_s[1 : half + 1] = self.busy_s[1:-1:2] + self.busy_s[2:-1:2]
            self.busy_s[half + 1] = self.busy_s[-1]
            self.busy_s[half + 2 :] = 0
            self._shortest_s = 0.75 * (self.edges[-1].time_s - self.edges[0].time_s) / half

    def add_tasks(
        self, kinds: Sequence[Hashable], which: NDArray[Any], start: NDArray[Any], end: NDArray[Any]
    ) -> None:
        """Task i is of the kind `kinds[which[i]]`."""
        columns = np.array([self._column(kind) for kind in kinds], np.intp)[which]
        self.counts += np.bincount(columns, minlength=len(self.counts))
        self._waiting.append((columns, start, end))

    def _column(self, kind: Hashable) -> int:
        if kind not in self.kinds and len(self.kinds) >= MAX_KINDS:
            kind = OTHERS
        return self.kinds.setdefault(kind, len(self.kinds))

    def settle(self, until_s: float) -> None:
        """Enter the tasks that ended by a time before which no edge will be added."""
        if not self._waiting:
            return
        columns, start, end = map(np.concatenate, zip(*self._waiting, strict=True))
        later = end > until_s
        self._waiting = [(columns[later], start[later], end[later])] if later.any() else []
        columns, start, end = columns[~later], start[~later], end[~later]
        times = np.array([edge.time_s for edge in self.edges])
        first, last = np.searchsorted(times, start, "right"), np.searchsorted(times, end, "right")
        inside = first == last
        flat = first[inside] * self.busy_s.shape[1] + columns[inside]
        np.add.at(self.busy_s.reshape(-1), flat, (end - start)[inside])
        for i in np.flatnonzero(~inside):
            cuts = np.concatenate([start[i : i + 1], times[first[i] : last[i]], end[i : i + 1]])
            self.busy_s[first[i] : last[i] + 1, columns[i]] += np.diff(cuts)
