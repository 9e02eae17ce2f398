"""Finds spans whose times can't be right. A single one would decide the makespan.

Profilers do write them: a kernel whose start was never filled in, or a duration that wrapped round.
"""

import numpy as np

from starloom.trace.arrays import Array, Flags, Ints, union

_SECOND, _MINUTE, _HOUR = 10**9, 60 * 10**9, 3600 * 10**9
_YEAR = 365 * 24 * _HOUR
_FAR = 1000  # times the length of the rest of the trace


def strays(start: Ints, end: Ints, stream: Array, profile: tuple[int, int] | None) -> Flags:
    """`stream` is -1 on the host. `profile` is when the profiler says that it ran."""
    if not len(start):
        return np.zeros(0, bool)
    middle = int(np.partition(start, len(start) // 2)[len(start) // 2])
    found = (start < middle - _YEAR) | (end > middle + _YEAR)
    found |= (start == 0) & (middle > _HOUR)
    if not found.any():
        return _outliers(start, end, stream, profile)
    found[~found] = _outliers(start[~found], end[~found], stream[~found], profile)
    return np.asarray(found)


def _outliers(start: Ints, end: Ints, stream: Array, profile: tuple[int, int] | None) -> Flags:
    count = len(start)
    if count < 3:
        return np.zeros(count, bool)
    few = max(count // 20, 1)
    first, last = int(np.partition(start, few)[few]), int(np.partition(end, -few - 1)[-few - 1])
    length = max(last - first, 0)

    def beyond(least: int, slack: int) -> Flags:
        slack = min(max(least, slack), 2**62)
        return np.asarray((start < first - slack) | (end > last + slack))

    if not beyond(0, 2 * length).any():
        return np.zeros(count, bool)
    # A stream runs one kernel at a time, so one can't last far beyond those that follow it.
    latest = np.full(int(stream.max()) + 2, first)
    np.maximum.at(latest, stream, start)
    found = (stream >= 0) & (start < latest[stream]) & (end - 2 * length > max(last, latest.max()))
    if profile and profile[0] <= last and first <= profile[1]:
        slack = min(2 * (profile[1] - profile[0]) + _SECOND, 2**62)
        return np.asarray(found | (start < profile[0] - slack) | (end > profile[1] + slack))
    # One call on the host may well take minutes, and then it vouches for what lies beyond it.
    found |= end - start > np.maximum(
        np.where(stream >= 0, _MINUTE, _HOUR), min(_FAR * length, 2**62)
    )
    begins, ends = union(start[~found], end[~found] + _MINUTE)
    if (bulk := (begins <= last) & (ends >= first)).any():
        first, last = int(begins[bulk][0]), int(ends[bulk][-1]) - _MINUTE
    return np.asarray(found | beyond(_MINUTE, _FAR * (last - first)))
