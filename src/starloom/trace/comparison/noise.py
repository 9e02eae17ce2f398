"""How large a difference has to be before it counts as a change."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from starloom.trace.arrays import Reals

# Clocks, caches and neighbours move a whole run together, which that run can't show.
DRIFT = 0.05
DRIFT_OF_REPEATS = 0.01
STALL_S = 0.01  # what the operating system may take from a run at one stroke
MOST = 0.3  # however much a run scatters, a difference of this share is a change
_QUARTILE_OF_STEPS = 1.63  # three quarters of the differences of two unit normal values are less
_STOLEN_ERROR = 0.3
_ROUGHNESS = 1.5  # of that estimate, from so few blocks


def drift(stolen_a: float, stolen_b: float) -> float:
    """Other processes took these shares of two runs' cores, which is known only roughly."""
    slowdown = max(1 - stolen_a, 0.1) / max(1 - stolen_b, 0.1)
    return max(DRIFT, abs(slowdown - 1) + _STOLEN_ERROR * max(stolen_a, stolen_b))


def within_a_pair(differences: Reals, tasks: int, size_s: float, share: float) -> float:
    """For the sum of these differences, which come from like blocks of two real runs.

    A change in one block, or from one block on, makes them scatter as noise does. So the scatter
    counts only as far as most blocks share it, or a stall explains it. `share` is the drift.
    """
    count, least = len(differences), share * size_s
    while count > max(tasks, 1):  # a few tasks are no more evidence for being cut into many blocks
        count //= 2
    if count < 3:
        return least + STALL_S
    differences = differences.reshape(count, -1).sum(1)
    # Blocks that share a task differ less than their tasks do.
    factor = float(stdtrit(count - 1, 0.995)) * math.sqrt(count * (1 + count / tasks))
    scatter = factor * float(differences.std(ddof=1))
    step = float(np.quantile(np.abs(np.diff(differences)), 0.75))
    shared = min(factor * _ROUGHNESS * step / _QUARTILE_OF_STEPS, MOST * size_s)
    return max(least, min(scatter, max(shared, least + STALL_S)))


def between_repeats(differences: Sequence[float], size_s: float) -> float:
    """For the mean of these differences, one from each pair of runs."""
    count = len(differences)
    scatter = float(stdtrit(count - 1, 0.975) * np.std(differences, ddof=1)) / math.sqrt(count)
    return max(DRIFT_OF_REPEATS * size_s, scatter)
