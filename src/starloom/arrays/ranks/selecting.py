"""Masks and searches on split arrays. Each rank does its own rows, and only counts go to all."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import empty, is_lazy
from starloom.arrays.ranks.job import job
from starloom.arrays.ranks.parts import Rows, large_shape


def _from_each(values: list[Any], dtype: object) -> list[list[Any]]:
    table = Rows((job.size, len(values)), dtype)
    table.own(writes=True)[0] = values
    listed: list[list[Any]] = table.array.tolist()
    return listed


class _Choice:
    """A mask over an array's leading axes, and a table with a row for what each rank chooses."""

    def __init__(self, array: Any, mask: Any) -> None:
        self.row = array.shape[mask.ndim :]
        self.mask = Rows([mask.size], bool, mask.ravel())
        counts = [count for (count,) in _from_each([np.count_nonzero(self.mask.own())], np.int64)]
        self.own_count, self.total = counts[job.rank], sum(counts)
        self._ranges = [*itertools.pairwise(itertools.accumulate(counts, initial=0))]
        self.table = Rows((job.size, max(*counts, 1), *self.row), array.dtype)

    def pairs(self, chosen: Any) -> list[tuple[Any, Any]]:
        """Each rank's part of all that is chosen, with its place in the table."""
        return [
            (chosen[begin:end], self.table.array[rank, : end - begin])
            for rank, (begin, end) in enumerate(self._ranges)
            if begin < end
        ]

    def rows_of(self, array: Any) -> Rows:
        shape = (math.prod(array.shape) // math.prod(self.row), *self.row)
        return Rows(shape, array.dtype, array.reshape(shape))


def _is_mask_of(array: Any, mask: Any) -> bool:
    if not (is_lazy(mask) and mask.dtype == bool and 0 < mask.ndim <= array.ndim < mask.ndim + 4):
        return False
    is_split = native.is_split(array) and array.dtype.char not in "gG" and large_shape(array.shape)
    return bool(is_split) and mask.shape == array.shape[: mask.ndim] and mask.size >= job.size


def read(array: Any, mask: Any) -> Any:
    """As `array[mask]`."""
    # NumPy lays longer rows out as the array's are.
    if not _is_mask_of(array, mask) or (array.ndim > mask.ndim + 1 and not array.flags.c_contiguous):
        return NotImplemented
    choice = _Choice(array, mask)
    source = choice.rows_of(array)
    choice.table.own(writes=True)[0, : choice.own_count] = source.own()[choice.mask.own()]
    result = empty((choice.total, *choice.row), array.dtype)
    for part, place in choice.pairs(result):
        part[...] = place
    return result


def write(array: Any, mask: Any, values: Any) -> Any:
    """As `array[mask] = values`, with one value for each element."""
    if not (_is_mask_of(array, mask) and is_lazy(values) and values.dtype == array.dtype):
        return NotImplemented
    choice = _Choice(array, mask)
    if values.shape != (choice.total, *choice.row):
        return NotImplemented
    for part, place in choice.pairs(values):
        place[...] = part
    target = choice.rows_of(array)
    target.own(writes=True)[choice.mask.own()] = choice.table.own()[0, : choice.own_count]
    array[...] = target.array.reshape(array.shape)
    return None


def search(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `argmin` or `argmax` over all elements."""

    def form(a: Any = None, axis: Any = None, *others: Any, **options: Any) -> Any:
        if others or options or axis is not None or not native.is_split(a):
            return NotImplemented
        if a.size < max(native.smallest_split(), job.size) or a.dtype.char in "gG":
            return NotImplemented
        rows = Rows([a.size], a.dtype, a.ravel())
        own = rows.own()
        at = function(own)
        best = np.array(_from_each([own[at]], a.dtype), a.dtype)
        places = _from_each([a.size * job.rank // job.size + at], np.intp)
        return np.intp(places[function(best)][0])

    return form
