"""Fits for footprints that have not been seen. All of them minimise relative error."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from starloom.models.records import Estimate, Summary

Vector = np.ndarray[Any, np.dtype[np.float64]]

NEGLIGIBLE = 1e-30  # a cost as good as zero; dividing by a smaller one could overflow
_MAX_EXPONENT = 4.0  # a steeper slope is a cliff or noise, and does not go on
_MAX_POINTS = 64  # more sizes are averaged in groups
_NARROW = math.log(1.1)  # sizes this close together say nothing about a slope
_CLOSE = 0.03  # a relative miss too small to act on
_UNCHECKED = 0.15  # the relative error assumed of a fit with no points to spare
_DRIFT = 0.15  # relative spread added for each factor of e beyond the sizes seen
_GUESS = 0.5  # the same, when the slope itself is a guess


class PowerLaw(NamedTuple):
    """`a * (size / unit)**b + c`, with its relative error on the points it was fitted to."""

    a: float
    b: float
    c: float
    log_unit: float
    error: float

    @property
    def source(self) -> str:
        return "power+constant" if self.c else "power"

    def log_at(self, log_size: float) -> float:
        return math.log(self.a * _exp(self.b * (log_size - self.log_unit)) + self.c)


class SizeCurve:
    """Cost against total bytes."""

    def __init__(self, by_size: Mapping[int, Summary]) -> None:
        self._empty = by_size.get(0)  # has no logarithm, but is a floor for the other sizes
        sizes = sorted(size for size in by_size if size > 0)
        seen = [by_size[size] for size in sizes]
        least = min((summary.mean for summary in seen if summary.mean > NEGLIGIBLE), default=0.0)
        self._free = bool(seen) and least == 0
        self._x: list[float] = []  # logarithms of the sizes
        self._y: list[float] = []
        self.law: PowerLaw | None = None
        if least == 0:
            return
        means = np.maximum([summary.mean for summary in seen], least / 10)
        noise = np.array([summary.std for summary in seen]) / means
        x, y = np.log(np.array(sizes, dtype=float)), np.log(means)
        if x[-1] - x[0] < _NARROW:
            noise = np.array([math.hypot(noise.mean(), y.std())])
            x, y = x.mean(keepdims=True), y.mean(keepdims=True)
        elif len(x) > _MAX_POINTS:
            x, y, noise = _grouped(x, y, noise)
        self._x, self._y, self._noise = x.tolist(), y.tolist(), noise.tolist()
        if len(x) > 1:
            self.law = _best_law(x, y)
            misses = _interpolation_misses(x, y)
            self._local_error = _error(misses, 0)
            # Noise throws most points off their neighbours' line, and a cliff only two.
            typical = sorted(np.abs(misses))[len(misses) // 2] if len(misses) >= 6 else 0.0
            self._is_noise = self.law.error < 1.6 * typical

    def predict(self, size: int) -> Estimate | None:
        if self._free:
            return Estimate(0.0, 0.0, "proportional")
        if not self._x:
            return None
        at = math.log(max(size, 1))
        if self.law is None:
            beyond = at - self._x[0]
            log_mean, source = self._y[0] + beyond, "proportional"
            spread = math.hypot(self._noise[0], _GUESS * beyond)
        elif self._x[0] < at < self._x[-1]:
            log_mean, spread, source = self._between(at, self.law)
        else:
            log_mean, spread, source = self._beyond(at, self.law)
        mean = _exp(log_mean)
        if self._empty is not None:
            mean = max(mean, min(self._empty.mean, _exp(min(self._y))))
        return Estimate(mean, mean * spread, source)

    def _miss(self, law: PowerLaw, index: int) -> float:
        return self._y[index] - law.log_at(self._x[index])

    def _between(self, at: float, law: PowerLaw) -> tuple[float, float, str]:
        right = bisect_left(self._x, at)
        left = right - 1
        share = (at - self._x[left]) / (self._x[right] - self._x[left])
        noise = self._noise[left] + share * (self._noise[right] - self._noise[left])
        miss = max(abs(self._miss(law, left)), abs(self._miss(law, right)))
        if miss < _CLOSE or self._is_noise:
            return law.log_at(at), math.hypot(noise, law.error), law.source
        rise = self._y[right] - self._y[left]
        # What the general slope does not explain may be a cliff anywhere in the gap.
        cliff = rise - (law.log_at(self._x[right]) - law.log_at(self._x[left]))
        doubt = math.hypot(self._local_error, cliff) * math.sqrt(share * (1 - share))
        return self._y[left] + share * rise, math.hypot(noise, doubt), "interpolation"

    def _beyond(self, at: float, law: PowerLaw) -> tuple[float, float, str]:
        end = 0 if at <= self._x[0] else -1
        drift = math.hypot(_DRIFT, 2 * law.error / (self._x[-1] - self._x[0]))
        spread = math.hypot(self._noise[end], law.error, drift * (at - self._x[end]))
        # Going on from the nearest measurement keeps any cliff that the law smooths over.
        shift = 0.0 if self._is_noise else self._miss(law, end)
        return law.log_at(at) + shift, spread, law.source


def _exp(value: float) -> float:
    return math.exp(max(-300.0, min(value, 300.0)))


def _grouped(x: Vector, y: Vector, noise: Vector) -> tuple[Vector, Vector, Vector]:
    steps = np.minimum((x - x[0]) / (x[-1] - x[0]) * _MAX_POINTS, _MAX_POINTS - 1).astype(int)
    _, group, count = np.unique(steps, return_inverse=True, return_counts=True)

    def mean(values: Vector) -> Vector:
        return np.asarray(np.bincount(group, values) / count, dtype=np.float64)

    centre = mean(y)
    return mean(x), centre, np.sqrt(mean(noise**2 + (y - centre[group]) ** 2))


def _error(misses: Vector, parameters: int) -> float:
    spare = len(misses) - parameters
    squares = float(misses @ misses)
    return math.sqrt(squares / spare) if spare > 0 else math.sqrt(squares + _UNCHECKED**2)


def _best_law(x: Vector, y: Vector) -> PowerLaw:
    log_unit, level = float(x.mean()), float(y.mean())
    x = x - log_unit
    slope = min(max(float(x @ (y - level) / (x @ x)), 0.0), _MAX_EXPONENT)
    plain = PowerLaw(_exp(level), slope, 0.0, log_unit, _error(y - level - slope * x, 2))
    if len(x) < 3 or plain.error < 1e-6:
        return plain
    offset = _with_constant(x, y, log_unit)
    return offset if offset is not None and offset.error < 0.8 * plain.error else plain


def _with_constant(x: Vector, y: Vector, log_unit: float) -> PowerLaw | None:
    """For a fixed exponent the fit is linear, so search the exponent on ever finer grids."""
    level = float(y.mean())
    low, high = 0.2, _MAX_EXPONENT
    with np.errstate(all="ignore"):
        ones = np.exp(level - y)  # rows are divided by their cost, so that the target is 1
        ones_ones, ones_sum = ones @ ones, ones.sum()
        for _ in range(3):
            exponents = np.linspace(low, high, 24)
            powers = np.exp(np.outer(exponents, x)) * ones
            squares, cross, sums = (powers * powers).sum(1), powers @ ones, powers.sum(1)
            determinant = squares * ones_ones - cross * cross
            a = (sums * ones_ones - cross * ones_sum) / determinant
            c = (squares * ones_sum - cross * sums) / determinant
            misses = np.log(a[:, None] * powers + c[:, None] * ones)
            scores = np.where((a > 0) & (c > 0), (misses * misses).sum(1), np.inf)
            best = int(scores.argmin())
            if not math.isfinite(scores[best]):
                return None
            low, high = exponents[max(best - 1, 0)], exponents[min(best + 1, 23)]
    scale = _exp(level)
    factor, constant = float(a[best]) * scale, float(c[best]) * scale
    return PowerLaw(factor, float(exponents[best]), constant, log_unit, _error(misses[best], 3))


def _interpolation_misses(x: Vector, y: Vector) -> Vector:
    """How far each inner point lies from the line through its two neighbours."""
    share = (x[1:-1] - x[:-2]) / np.maximum(x[2:] - x[:-2], 1e-12)
    return y[1:-1] - y[:-2] - share * (y[2:] - y[:-2])


class TermFit:
    """A constant plus a multiple of each term that the user named."""

    def __init__(self, rows: Sequence[Sequence[float]], seen: Sequence[Summary]) -> None:
        means = np.array([summary.mean for summary in seen])
        costly = means[means > NEGLIGIBLE]
        scale = np.maximum(means, costly.min() / 10 if costly.size else 1.0)
        design = np.column_stack([np.ones(len(rows)), np.array(rows, dtype=float)]) / scale[:, None]
        self._units = np.abs(design).max(0)
        self._units[self._units == 0] = 1
        left, strengths, right = np.linalg.svd(design / self._units, full_matrices=False)
        rank = int((strengths > 1e-9 * strengths[0]).sum())
        left, self._strengths, self._span = left[:, :rank], strengths[:rank], right[:rank]
        self._target = left.T @ (means / scale)
        self._error = _error(left @ self._target - means / scale, rank)
        self._noise = float(np.mean([summary.std for summary in seen] / scale))

    def predict(self, terms: Sequence[float]) -> Estimate | None:
        """None if the entries so far do not determine this point, or make it negative."""
        point = np.array([1.0, *terms]) / self._units
        inside = self._span @ point
        if np.abs(point - inside @ self._span).max() > 1e-6 * np.abs(point).max():
            return None
        inside /= self._strengths
        mean = float(inside @ self._target)
        if not 0 <= mean < math.inf:
            return None
        unsure = self._error * math.hypot(mean, *inside)
        return Estimate(mean, math.hypot(unsure, self._noise * mean), "terms")
