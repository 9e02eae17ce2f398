"""Joins, groups and sweeps over NumPy columns."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Reals: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
NOWHERE = -1


def find(keys: Array, wanted: Array) -> Array:
    """For each of `wanted`, the first position of it in `keys`, or NOWHERE."""
    if not len(keys):
        return np.full(len(wanted), NOWHERE)
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    found[keys[found] != wanted] = NOWHERE
    return found


def pick(values: Array, rows: Array, default: int = NOWHERE) -> Array:
    """`values[rows]`, with `default` where a row is NOWHERE."""
    return np.append(values, np.array(default, values.dtype))[rows]


def pick_or_null(values: Array, rows: Array) -> pa.Array:
    return pa.array(pick(values, rows, 0), mask=rows == NOWHERE)


def null_if_negative(values: Array) -> pa.Array:
    return pa.array(values, mask=values < 0)


def _starts_of_runs(sorted_keys: Sequence[Array]) -> Array:
    starts = np.zeros(len(sorted_keys[0]), bool)
    starts[:1] = True
    for key in sorted_keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def label(*keys: Array) -> Array:
    """One number for each distinct combination of `keys`, counting from 0 in sorted order."""
    order = np.lexsort(keys[::-1])
    labels = np.empty(len(order), np.int64)
    labels[order] = np.cumsum(_starts_of_runs([key[order] for key in keys])) - 1
    return labels


def _label_both(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    labels = label(*(np.concatenate(pair) for pair in zip(left, right, strict=True)))
    return np.split(labels, [len(left[0])])


def find_rows(keys: Sequence[Array], wanted: Sequence[Array]) -> Array:
    """`find` for keys of several columns."""
    return find(*_label_both(keys, wanted))


def pair_in_order(firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
    """Pairs first-in first-out. Each side is its key columns and then its time.

    Returns, for each first, the position of its second, or NOWHERE.
    """
    first_keys, second_keys = _label_both(firsts[:-1], seconds[:-1])
    first_order = np.lexsort((firsts[-1], first_keys))
    second_order = np.lexsort((seconds[-1], second_keys))
    first_keys, second_keys = first_keys[first_order], second_keys[second_order]
    at = np.arange(len(first_keys)) - np.searchsorted(first_keys, first_keys)
    at += np.searchsorted(second_keys, first_keys)
    at[at >= np.searchsorted(second_keys, first_keys, side="right")] = NOWHERE
    partner = np.empty(len(at), np.int64)
    partner[first_order] = pick(second_order, at)
    return partner


def groups(*keys: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each distinct combination of `keys` in sorted order, with its positions in their order."""
    order = np.lexsort(keys[::-1])
    starts = np.flatnonzero(_starts_of_runs([key[order] for key in keys]))
    for rows in np.split(order, starts)[1:]:
        yield tuple(int(key[rows[0]]) for key in keys), rows


def lanes(start: Array, end: Array) -> Array:
    """The lowest free lane for each interval, so that none overlap. Enclosing ones go first."""
    assigned = np.zeros(len(start), np.int64)
    order = np.lexsort((end, start))
    if (start[order][1:] >= end[order][:-1]).all():
        return assigned
    order = np.lexsort((-end, start))
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    chosen = []
    for begins, ends in zip(start[order].tolist(), end[order].tolist(), strict=True):
        while busy and busy[0][0] <= begins:
            heapq.heappush(free, heapq.heappop(busy)[1])
        chosen.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (ends, chosen[-1]))
    assigned[order] = chosen
    return assigned


def ranges(first: Array, last: Array) -> tuple[Ints, Ints]:
    """Every number from each `first` up to its `last`, after the position of its range."""
    counts = np.maximum(last - first, 0)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (first - np.cumsum(counts) + counts)[which]


def union(start: Array, end: Array) -> tuple[Ints, Ints]:
    """The same time, as intervals that are in order, apart and not empty."""
    real = end > start
    # A union does not depend on which end belongs to which start.
    start, end = np.sort(start[real], kind="stable"), np.sort(end[real], kind="stable")
    opens, closes = np.ones((2, len(start)), bool)
    opens[1:] = closes[:-1] = start[1:] > end[:-1]
    return start[opens], end[closes]


def outermost(start: Array, end: Array) -> Ints:
    """The positions of the intervals that lie in no other, in order. Of equal ones, the first."""
    order = np.lexsort((-end, start))
    reached = np.maximum.accumulate(end[order])
    return order[np.diff(reached, prepend=reached[:1] - 1) > 0]


def load_curve(start: Array, end: Array, weight: Array) -> tuple[Array, Array]:
    """The summed weight of the intervals that are open, at each time that it may change."""
    times, at = np.unique(np.concatenate([start, end]), return_inverse=True)
    steps = np.zeros(len(times), weight.dtype)
    np.add.at(steps, at, np.concatenate([weight, -weight]))
    return times, np.cumsum(steps)


def number_keys(*columns: Array) -> Ints:
    """Numbers the distinct rows from 0, in the order in which they first appear."""
    keys, bound = np.zeros(len(columns[0]), np.int64), 1
    if not len(keys):
        return keys
    for column in columns:
        values = column.astype(np.int64, copy=False)
        least = int(values.min())
        if bound * (int(values.max()) - least + 1) >= 2**62:
            keys, values, least = _dense(keys), _dense(values), 0
            bound = int(keys.max()) + 1
        width = int(values.max()) - least + 1
        keys, bound = keys * width + (values - least), bound * width
    return _dense(keys)


def _dense(values: Ints) -> Ints:
    return np.asarray(pa.array(values).dictionary_encode().indices).astype(np.int64)


def rows_by_group(groups: NDArray[Any], count: int) -> list[Ints]:
    """The rows of each group from 0 to `count - 1`, in order. Other rows are left out."""
    order = groups.argsort(kind="stable")
    bounds = groups[order].searchsorted(np.arange(count + 1))
    return [order[bounds[group] : bounds[group + 1]] for group in range(count)]


def quantiles(groups: Ints, values: NDArray[Any], count: int, *levels: float) -> list[Reals]:
    """For each level, the value at or just below it in every group. NaN for an empty group."""
    order = values.argsort()
    narrow = groups.astype(np.min_scalar_type(count))  # 16 bits sort in linear time
    ranked = np.r_[values[order[narrow[order].argsort(kind="stable")]], np.nan]
    sizes = np.bincount(groups, minlength=count)
    firsts = np.cumsum(sizes) - sizes
    return [
        ranked[np.where(sizes > 0, firsts + ((sizes - 1) * level).astype(np.int64), -1)]
        for level in levels
    ]
