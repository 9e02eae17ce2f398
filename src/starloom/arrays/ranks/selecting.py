"""Masks, points and searches on split arrays. Each rank does its own rows, and only counts go to all."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import empty, is_integer, is_lazy
from starloom.arrays.functions import wrap
from starloom.arrays.ranks.job import job
from starloom.arrays.ranks.parts import Rows, large_shape

# It gathers only the elements of a view, and exposes nothing.
_copy_of = wrap(np.array, only_reads=1, gives_plain=True)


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


def read(array: Any, key: Any) -> Any:
    """As `array[key]`."""
    return (
        _read_points(array, points) if (points := _points(array, key)) else _read_masked(array, key)
    )


def write(array: Any, key: Any, values: Any) -> Any:
    """As `array[key] = values`."""
    points = _points(array, key)
    return _write_points(array, points, values) if points else _write_masked(array, key, values)


def _points(array: Any, key: Any) -> tuple[Any, ...] | None:
    """For a few valid indices along each axis: plain arrays of one shape, with none negative."""
    parts = key if type(key) is tuple else (key,)
    if len(parts) != array.ndim or not all(map(_may_be_few_indices, parts)):
        return None
    try:
        indices = np.broadcast_arrays(*map(_copy_of, parts))
    except ValueError:
        return None
    first = indices[0]
    if not 0 < first.size <= native.tile_size() or first.ndim != 1:
        return None
    pairs = [*zip(indices, array.shape, strict=True)]
    if not all(each.dtype.kind == "i" and -n <= each.min() <= each.max() < n for each, n in pairs):
        return None
    return tuple(each.astype(np.intp) % n for each, n in pairs)


def _may_be_few_indices(part: Any) -> bool:
    if type(part) in (np.ndarray, native.Array):
        return bool(part.dtype.kind == "i" and part.size <= native.tile_size())
    return is_integer(part) or (type(part) is list and all(map(is_integer, part)))


def _own_points(array: Any, points: tuple[Any, ...], writes: bool) -> tuple[Any, Any] | None:
    """A plain view of the array, and which of the points are this rank's."""
    native.compare_later(np.array(points).tobytes())
    if not (part := native.own_part(array, writes)):
        return None
    plain, axis, begin, end = part
    return plain, (begin <= points[axis]) & (points[axis] < end)


def _read_points(array: Any, points: tuple[Any, ...]) -> Any:
    if not (own := _own_points(array, points, writes=False)):
        return NotImplemented
    plain, is_own = own
    values = np.zeros(len(is_own), array.dtype)
    values[is_own] = plain[tuple(each[is_own] for each in points)]
    table = Rows((job.size, values.nbytes), np.uint8)
    table.own(writes=True)[0] = values.view(np.uint8)
    return native.adopt(_copy_of(table.array.max(0)).view(array.dtype).copy())


def _write_points(array: Any, points: tuple[Any, ...], given: Any) -> Any:
    values = np.empty(len(points[0]), array.dtype)
    try:
        values[np.arange(len(values))] = _copy_of(given) if is_lazy(given) else given
    except (TypeError, ValueError):  # NumPy's own code raises it, in its own words
        return NotImplemented
    native.compare_later(values.tobytes())
    if not (own := _own_points(array, points, writes=True)):
        return NotImplemented
    plain, is_own = own
    plain[tuple(each[is_own] for each in points)] = values[is_own]
    return None


def _read_masked(array: Any, mask: Any) -> Any:
    # NumPy lays longer rows out as the array's are.
    if not _is_mask_of(array, mask) or (
        array.ndim > mask.ndim + 1 and not array.flags.c_contiguous
    ):
        return NotImplemented
    choice = _Choice(array, mask)
    source = choice.rows_of(array)
    choice.table.own(writes=True)[0, : choice.own_count] = source.own()[choice.mask.own()]
    result = empty((choice.total, *choice.row), array.dtype)
    for part, place in choice.pairs(result):
        part[...] = place
    return result


def _write_masked(array: Any, mask: Any, values: Any) -> Any:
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
