"""Finds a body that does more with a `Reduce` array than accumulate into it.

A body that only accumulates turns `start` into `op(start, contribution)`, where its contribution is
what it makes of the identity. That is what lets each task work on a private copy.
"""

from typing import Any

import numpy as np

from starloom.checking.byte_sets import Array
from starloom.checking.comparison import EXACT, Tolerance, difference, largest_magnitude
from starloom.checking.findings import MISUSED_REDUCTION
from starloom.checking.reruns import Outcome, Reruns
from starloom.data.arguments.nodes import Node
from starloom.data.modes import Reduction

# A large start shows even slight scaling, and crosses the thresholds that a body may test for.
_FACTORS = (1.0, -1.0, 1e6, -1e6)
_FEWEST_TERMS = 1 << 18  # a body may loop far longer than its inputs are
_MOST_DRIFT = 0.25


def check(reruns: Reruns) -> None:
    """Each call starts from what its target holds, and a line's first also from made-up values."""
    reduced, real = {n: n.reduction for n in reruns.body.reduced if n.reduction}, reruns.real
    if not reduced:
        return
    trials = [{node: np.array(node.object) for node in reduced}]
    for factor in _FACTORS if reruns.is_first_from_line else ():
        trials.append({n: _made_up_start(r, real.values[n], factor) for n, r in reduced.items()})
    for trial in trials:
        if not _misuse(reruns, reduced, trial):
            continue
        # To name the array, each is then tried alone.
        for starts in [*({node: start} for node, start in trial.items()), trial]:
            if found := _misuse(reruns, reduced, starts):
                effect, outcome = found
                reruns.confirm(outcome, Tolerance(None, reruns.inputs), starts)
                site, node = reruns.body.call.site, next(iter(starts))
                raise site.finding(MISUSED_REDUCTION, node, effect=effect) from outcome.error


def _misuse(
    reruns: Reruns, reduced: dict[Node, Reduction], starts: dict[Node, Array]
) -> tuple[str, Outcome] | None:
    """What goes wrong in a run from these starts, if anything, and that run's outcome."""
    real = reruns.real.values
    try:
        expected = {n: _combined(reduced[n], start, real[n]) for n, start in starts.items()}
    except Exception:  # the operator is not defined for these
        return None
    outcome = reruns.run(starts)
    if outcome.error:
        return "whether the body raises depends on what it holds", outcome
    rest = Outcome({node: value for node, value in real.items() if node not in starts}, None)
    if found := rest.difference(outcome, Tolerance(None, reruns.inputs)):
        return f"{found[0]} ends up depending on what it holds", outcome
    for node, wanted in expected.items():
        if difference(outcome.values[node], wanted, EXACT):
            tolerance = _Regrouping(reduced[node], real[node], reruns.inputs())
            if how := difference(outcome.values[node], wanted, tolerance):
                return f"between updating it in place and through a copy, {how}", outcome
    return None


def _combined(reduction: Reduction, start: Array, contribution: Array) -> Array:
    total = start.copy()
    with np.errstate(all="ignore"):
        reduction.combine(total, contribution.copy())
    return total


def _made_up_start(reduction: Reduction, contribution: Array, factor: float) -> Array:
    """Values of about `factor` times the contribution's size, with which nothing overflows."""
    operator, dtype = reduction.operator, contribution.dtype
    identity = reduction.start(contribution)
    if not isinstance(operator, np.ufunc) or dtype.kind not in "biufc":
        # The program's own operator may be defined only for values that the program makes.
        return contribution if factor > 0 else identity
    if dtype.kind == "b":
        return _combined(reduction, identity, np.full_like(identity, factor > 0))
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    low, high = max(float(limits.min), -1e300) / 2, min(float(limits.max), 1e300) / 2
    with np.errstate(all="ignore"):
        size = factor * (largest_magnitude(contribution) or 1.0)
        values: Any = size * np.random.default_rng(0).uniform(2, 3, contribution.shape)
        values = np.clip(values, low / 2, high / 2) * (1 + 0.5j if dtype.kind == "c" else 1)
        start = _combined(reduction, identity, np.asarray(values).astype(dtype))
        if operator in (np.add, np.multiply):
            wide = np.result_type(dtype, np.float64)
            overflows = np.abs(operator(start.astype(wide), contribution.astype(wide))) > high
            np.copyto(start, identity, where=overflows)
    return start


class _Regrouping(Tolerance):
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
