"""Chooses the tasks of a trace that has only host events, so that no time counts twice."""

import numpy as np

from starloom.trace.arrays import Flags, Ints, outermost

_FILLED = 0.9


def outermost_calls(start: Ints, end: Ints, operator: Flags | None) -> Ints:
    """Among one thread's spans, the outermost that do more than wrap others.

    In a trace with operators, whatever holds one is a wrapper. In others, it is a call such as
    `main`, which lasts for most of the thread's life and is filled by further calls.
    """
    if operator is not None:
        begins = np.sort(start[operator])
        rows = np.flatnonzero(operator | (begins.searchsorted(start) == begins.searchsorted(end)))
        return rows[outermost(start[rows], end[rows])]
    length = end - start
    long = length > (int(end.max()) - int(start.min())) // 2
    chain, rest = np.flatnonzero(long), np.flatnonzero(~long)
    chain = chain[np.argsort(-length[chain], kind="stable")]  # each lies inside the one before
    rest = rest[outermost(start[rest], end[rest])]
    before = np.r_[0, np.cumsum(length[rest])]
    first, last = (start[rest].searchsorted(times[chain]) for times in (start, end))
    inside = before[last] - before[first]
    filled = inside + np.r_[(length[chain] - inside)[1:], np.zeros(len(chain[:1]), np.int64)]
    rows = np.r_[chain[filled < _FILLED * length[chain]], rest]
    return np.asarray(rows[outermost(start[rows], end[rows])])
