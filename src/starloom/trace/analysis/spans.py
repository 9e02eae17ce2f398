"""Sets of time, and rates over time, as sorted arrays."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from starloom.trace.arrays import Flags, Ints, Reals, load_curve, union

_FOREVER = np.array([2**62])


@dataclass(frozen=True)
class Spans:
    """Intervals [start, end) that are in order, apart and not empty."""

    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, starts: Any, ends: Any) -> Self:
        """The union of any intervals."""
        return cls(*union(np.asarray(starts, np.int64), np.asarray(ends, np.int64)))

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Spans") -> "Spans":
        if not (self and other):
            return self or other
        return Spans.of(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> "Spans":
        starts, ends = np.r_[-_FOREVER, self.ends], np.r_[self.starts, _FOREVER]
        real = ends > starts
        return Spans(starts[real], ends[real])

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other) if self and other else self

    def __and__(self, other: "Spans") -> "Spans":
        return self - ~other if other else other

    @property
    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    def longer_than(self, length: int) -> "Spans":
        long = self.ends - self.starts > length
        return Spans(self.starts[long], self.ends[long])

    def holds(self, times: Ints) -> Flags:
        return count_open(self.starts, self.ends, times) > 0

    def within(self, starts: Ints, ends: Ints) -> Reals:
        """How much of each of these intervals is in the set."""
        return self.indicator().over(starts, ends)

    def indicator(self) -> "Rate":
        edges = np.column_stack([self.starts, self.ends]).ravel()
        return Rate(edges, (np.arange(len(edges)) % 2 == 0)[:-1])


NEVER = Spans.of([], [])


def count_open(starts: Ints, ends: Ints, times: Ints) -> Ints:
    """How many of the intervals hold each time."""
    real = ends > starts
    begun = np.sort(starts[real], kind="stable").searchsorted(times, "right")
    return begun - np.sort(ends[real], kind="stable").searchsorted(times, "right")


class Rate:
    """A step function, with `values[i]` between `edges[i]` and `edges[i + 1]`, and 0 outside."""

    def __init__(self, edges: Ints, values: NDArray[Any]) -> None:
        self.edges, self.values = edges, values
        self._knots = edges.astype(np.float64)
        self._sums = np.r_[0.0, np.cumsum(values * np.diff(edges))]

    @classmethod
    def summing(cls, starts: Ints, ends: Ints, heights: Reals | Ints) -> Self:
        """The sum of boxes."""
        edges, sums = load_curve(starts, ends, heights)
        return cls(edges, np.maximum(sums[:-1], 0))

    def over(self, starts: Ints, ends: Ints) -> Reals:
        """The integral over each interval."""
        if not (len(starts) and len(self.values)):
            return np.zeros(len(starts))
        upper, lower = (np.interp(times, self._knots, self._sums) for times in (ends, starts))
        return np.asarray(upper - lower)

    def across(self, spans: Spans) -> float:
        return float(self.over(spans.starts, spans.ends).sum())
