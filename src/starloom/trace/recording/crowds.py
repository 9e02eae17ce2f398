"""Derives the edges of a graph in linear time, also where a region overlaps very many others.

Ordering an access against each overlapping region would be quadratic for a loop that writes a row
and then reads the whole array. Such overlaps are replaced by two made-up regions. On the first,
writes to the rows commute and every access to the array reads. On the second, reads of the rows
commute and writes to the array read. That orders the same tasks, one group after another.
"""

import numpy as np

from starloom.trace.arrays import Array, Ints, number_keys, ranges
from starloom.trace.recording import _native, layout

CROWD = 16  # overlaps of one region


def derive_edges(
    task: Ints, region: Array, mode: Array, first: Array, second: Array, free_id: int
) -> tuple[Ints, Ints]:
    """The accesses are in order of task. `first` and `second` are regions that overlap."""
    if len(first) and np.unique(np.r_[first, second], return_counts=True)[1].max() > CROWD:
        task, region, mode, first, second = _without_crowds(task, region, mode, first, second)
    region, first, second = (np.ascontiguousarray(a, np.uint32) for a in (region, first, second))
    return _native.derive(task, region, mode, first, second, free_id)


def _without_crowds(
    task: Ints, region: Array, mode: Array, first: Array, second: Array
) -> tuple[Array, ...]:
    keys = number_keys(np.r_[first, second, region])
    count = int(keys.max()) + 1
    first, second, region = np.split(keys, [len(first), 2 * len(first)])
    first, second = _distinct(np.minimum(first, second), np.maximum(first, second), count)
    degree = np.bincount(np.r_[first, second], minlength=count)
    crowded = np.maximum(degree[first], degree[second]) > CROWD
    family = _families(first[crowded], second[crowded], count)
    # The family with more accesses gets the made-up regions, since the other's are repeated.
    one, other = family[first[crowded]], family[second[crowded]]
    one, other = _distinct(np.minimum(one, other), np.maximum(one, other), count)
    family = family[region]
    uses = np.bincount(family, minlength=count)
    part, whole = np.where(uses[one] <= uses[other], (one, other), (other, one))
    order = part.argsort(kind="stable")
    part, whole = part[order], whole[order]

    writes = mode != layout.IN
    of_parts, pair = ranges(part.searchsorted(family), part.searchsorted(family, "right"))
    of_wholes = np.flatnonzero(np.isin(family, whole))
    written = of_wholes[writes[of_wholes]]
    added = (
        (np.arange(len(task)), region, mode),
        (of_parts, count + 2 * whole[pair] + ~writes[of_parts], layout.COMMUTE),
        (of_wholes, count + 2 * family[of_wholes], layout.IN),
        (written, count + 2 * family[written] + 1, layout.IN),
    )
    rows, region, mode = map(
        np.concatenate, zip(*(np.broadcast_arrays(*each) for each in added), strict=True)
    )
    order = rows.argsort(kind="stable")
    mode = mode[order].astype(np.uint8)
    return task[rows[order]], region[order], mode, first[~crowded], second[~crowded]


def _distinct(first: Ints, second: Ints, count: int) -> tuple[Ints, Ints]:
    return np.divmod(np.unique((first * count + second)[first != second]), count)


def _families(first: Ints, second: Ints, count: int) -> Ints:
    """Equal for regions that overlap the same others, as all rows do all columns."""
    tokens = np.random.default_rng(0).integers(0, 2**63, (2, count))
    sums = np.zeros_like(tokens)  # two sets agree in 126 random bits only if they are the same
    for total, token in zip(sums, tokens, strict=True):
        np.add.at(total, np.r_[first, second], token[np.r_[second, first]])
    return number_keys(*sums)
