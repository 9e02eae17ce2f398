"""The time that counts in a trace whose recording was paused."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from starloom.trace.arrays import Array, Ints, union
from starloom.trace.model import Trace, known, numbers

STOP, START = "stop_profiling", "start_profiling"  # StarPU's events


def between_pauses(events: Iterable[tuple[int, str]], first: int, last: int) -> dict[str, Any]:
    """The `windows` of one rank of StarPU, from the times and names of its events."""
    switches = sorted((time, name) for time, name in events if name in (STOP, START))
    pauses = [(a[0], b[0]) for a, b in pairwise(switches) if (a[1], b[1]) == (STOP, START)]
    if not pauses:
        return {"start": [], "end": []}
    stops, resumes = zip(*pauses, strict=True)
    return {"start": [first, *resumes], "end": [*stops, max(last, resumes[-1])]}


def active_stretches(trace: Trace, start: Array, end: Array) -> tuple[Ints, Ints]:
    """For each window, from the first of these intervals in it to the last."""
    windows = known(trace.windows, "start", "end")
    if not len(windows):
        return np.array([start.min()]), np.array([end.max()])
    opens, _ = union(numbers(windows["start"]), numbers(windows["end"]))
    window = opens[1:].searchsorted(start, "right")
    first, last = np.full(len(opens) + 1, end.max()), np.full(len(opens) + 1, start.min())
    np.minimum.at(first, window, start)
    np.maximum.at(last, window, end)
    starts, ends = union(first, last)
    return (starts, ends) if len(starts) else (start[:1], start[:1])


def elapsed(starts: Ints, ends: Ints, times: Array) -> Ints:
    """Times from the first start, on a clock that stands still between the stretches."""
    if len(starts) == 1:
        return np.asarray(times - starts[0])
    at = starts[1:].searchsorted(times, "right")
    lengths = ends - starts
    inside = np.minimum(times - starts[at], np.r_[lengths[:-1], 2**63 - 1][at])
    return np.asarray((np.cumsum(lengths) - lengths)[at] + inside)
