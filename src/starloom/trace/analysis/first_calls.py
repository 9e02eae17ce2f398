"""Time that a body's first call on each worker spent on imports, compiling and the like."""

import numpy as np

from starloom.trace.analysis.run import Run
from starloom.trace.arrays import Reals, quantiles
from starloom.trace.model import numbers

_LEAST_NS = 5e6
_LEAST_FACTOR = 10
_LEAST_LATER_CALLS = 3  # for each first one


def first_call_excess(run: Run) -> Reals:
    """For each task, how much longer it took for being such a call."""
    order = run.start.argsort(kind="stable")
    _, at = np.unique((run.variant * len(run.workers) + run.worker)[order], return_index=True)
    first, calls = order[at], np.bincount(run.variant)
    (median,) = quantiles(run.variant, run.duration, len(calls), 0.5)
    variant, usual = run.variant[first], median[run.variant[first]]
    is_slow = run.duration[first] > np.maximum(_LEAST_FACTOR * usual, _LEAST_NS)
    is_slow &= calls[variant] > _LEAST_LATER_CALLS * np.bincount(variant)[variant]
    is_slow &= numbers(run.tasks["interpreted"], False)[first]
    excess = np.zeros(len(run))
    excess[first] = (run.duration[first] - usual) * is_slow
    return excess
