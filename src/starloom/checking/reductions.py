"""Values that a `Reduce` argument could have held, and what a body must then make of it.

A body that only accumulates turns `start` into `op(start, contribution)`, where its contribution is
what it makes of the identity. That is what lets each task work on a private copy.
"""

from typing import Any

import numpy as np

from starloom.checking.agreement import Tolerance, largest_magnitude
from starloom.checking.byte_sets import Array
from starloom.data.modes import Reduction

# A large start shows even slight scaling, and crosses the thresholds that a body may test for.
FACTORS = (1.0, -1.0, 1e6, -1e6)
_FEWEST_TERMS = 1 << 18  # a body may loop far longer than its inputs are
_MOST_DRIFT = 0.25


def combined(reduction: Reduction, start: Array, contribution: Array) -> Array:
    total = start.copy()
    with np.errstate(all="ignore"):
        reduction.combine(total, contribution.copy())
    return total


def made_up_start(reduction: Reduction, contribution: Array, factor: float) -> Array:
    """Of about that many times the contribution's size, and so that nothing overflows."""
    operator, dtype = reduction.operator, contribution.dtype
    identity = reduction.start(contribution)
    if not isinstance(operator, np.ufunc) or dtype.kind not in "biufc":
        # The program's own operator may be defined only for values that the program makes.
        return contribution if factor > 0 else identity
    if dtype.kind == "b":
        return combined(reduction, identity, np.full_like(identity, factor > 0))
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    low, high = max(float(limits.min), -1e300) / 2, min(float(limits.max), 1e300) / 2
    with np.errstate(all="ignore"):
        size = factor * (largest_magnitude(contribution) or 1.0)
        values: Any = size * np.random.default_rng(0).uniform(2, 3, contribution.shape)
        values = np.clip(values, low / 2, high / 2) * (1 + 0.5j if dtype.kind == "c" else 1)
        start = combined(reduction, identity, np.asarray(values).astype(dtype))
        if operator in (np.add, np.multiply):
            wide = np.result_type(dtype, np.float64)
            overflows = np.abs(operator(start.astype(wide), contribution.astype(wide))) > high
            np.copyto(start, identity, where=overflows)
    return start


class Regrouping(Tolerance):
    """Also allows for the rounding of each of many terms, which depends on what it is added to."""

    def __init__(self, reduction: Reduction, contribution: Array, inputs: list[Array]) -> None:
        super().__init__(None, lambda: inputs)
        self._terms = max([_FEWEST_TERMS, *(array.size for array in inputs)])
        self._contribution = contribution if reduction.operator is np.add else None

    def allowance(self, scale: float, precision: float) -> float:
        drift = self._terms * precision * scale
        if self._contribution is None:
            drift = min(drift, _MOST_DRIFT * scale)
        else:  # a term is at worst lost or doubled
            drift = min(drift, 4 * largest_magnitude(self._contribution))
        return super().allowance(scale, precision) + drift
