"""Statistics of sampled metrics, in bounded memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

PERCENTILES = (0, 5, 25, 50, 75, 95, 100)
_KEPT = 8192


@dataclass(frozen=True)
class Instances:
    """One sample's value on the instances of a unit, such as the SMs, averaged over the samples.

    CUPTI gives these three, and not the value of each instance.
    """

    count: int | None
    minimum: float | None
    mean: float | None
    maximum: float | None


@dataclass(frozen=True)
class Statistics:
    """One metric's statistics over a time. Each figure is None if there was no sample.

    Attributes:
        samples: Their number.
        coverage: The share of the time in which it was sampled.
        mean: The mean of a sample.
        percentiles: At 0, 5, 25, 50, 75, 95 and 100, from a random 8,192 samples if there are more.
        total: The sum, scaled up by the coverage. It is `None` for a rate or ratio.
        instances: For a bare counter, the `count` of its unit's instances, such as SMs, and a
            sample's `minimum`, `mean` and `maximum` over them. CUPTI does not give each instance's
            value.
    """

    samples: int
    coverage: float
    mean: float | None
    percentiles: dict[int, float] | None
    total: float | None
    instances: Instances | None = None


class Series:
    def __init__(self, is_amount: bool) -> None:
        self.is_amount = is_amount
        self._count, self._sum, self._weighted, self._seconds = 0, 0.0, 0.0, 0.0
        self._extremes = np.inf, -np.inf
        self._random = np.random.default_rng(0)
        self._kept = np.empty((0, 2))  # a uniform sample: the values with the lowest random keys

    def add(self, values: NDArray[Any], seconds: NDArray[Any]) -> None:
        good = np.isfinite(values)  # a ratio is NaN while its unit is idle
        values, seconds = values[good], seconds[good]
        if not len(values):
            return
        self._count += len(values)
        self._sum += float(values.sum())
        self._weighted += float(values @ seconds)
        self._seconds += float(seconds.sum())
        self._extremes = min(self._extremes[0], values.min()), max(self._extremes[1], values.max())
        kept = np.vstack([self._kept, np.column_stack([self._random.random(len(values)), values])])
        self._kept = kept[np.argpartition(kept[:, 0], _KEPT)[:_KEPT]] if len(kept) > _KEPT else kept

    @property
    def per_second(self) -> float | None:
        return self._sum / self._seconds if self._count else None

    @property
    def mean(self) -> float | None:
        if not self._count:
            return None
        return self._sum / self._count if self.is_amount else self._weighted / self._seconds

    def statistics(self, seconds: float, instances: Instances | None) -> Statistics:
        if not self._count:
            return Statistics(0, 0.0, None, None, None)
        coverage = min(1.0, self._seconds / seconds)
        inner = np.percentile(self._kept[:, 1], PERCENTILES[1:-1])
        values = map(float, [self._extremes[0], *inner, self._extremes[1]])
        return Statistics(
            samples=self._count,
            coverage=coverage,
            mean=self.mean,
            percentiles=dict(zip(PERCENTILES, values, strict=True)),
            total=self._sum / coverage if self.is_amount else None,
            instances=instances,
        )


def summarize(parts: list[Series], seconds: float) -> Statistics:
    """`parts` is one series, or a counter's sum, mean, minimum and maximum."""
    instances = None
    if len(parts) > 1:
        total, mean, minimum, maximum = parts
        count = None
        if total.per_second and mean.per_second:
            count = round(total.per_second / mean.per_second)
        instances = Instances(count, minimum.mean, mean.mean, maximum.mean)
    return parts[0].statistics(seconds, instances)
