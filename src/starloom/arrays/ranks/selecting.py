"""Masks, points and searches on split arrays. Each rank chooses among its own rows."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom._core import arrays as native
from starloom.arrays.forms.basics import empty, is_integer, is_lazy
from starloom.arrays.functions import wrap
from starloom.arrays.ranks.job import job
from starloom.arrays.ranks.parts import Rows, as_bytes
from starloom.data import pool

# It gathers only the elements of a view, and exposes nothing.
_copy_of = wrap(np.array, only_reads=1, gives_plain=True)


def read(array: Any, key: Any) -> Any:
    """As `array[key]`."""
    if _is_mask_of(array, key):
        return _read_masked(array, key)
    points = _points(array, key)
    return _read_points(array, points) if points else NotImplemented


def write(array: Any, key: Any, values: Any) -> Any:
    """As `array[key] = values`."""
    if _is_mask_of(array, key):
        return _write_masked(array, key, values)
    points = _points(array, key)
    return _write_points(array, points, values) if points else NotImplemented


def search(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `argmin` or `argmax` over all elements."""

    def form(a: Any = None, axis: Any = None, *others: Any, **options: Any) -> Any:
        if others or options or axis is not None or not native.is_split(a):
            return NotImplemented
        if a.size < max(native.smallest_split(), job.size) or a.dtype.char in "gG":
            return NotImplemented
        rows = Rows([a.size], a.dtype, a.ravel())
        at = function(own := rows.own())
        places = _from_each(np.intp(a.size * job.rank // job.size + at))
        return places[function(_from_each(own[at]))]

    return form


def _combined(shape: tuple[int, ...], own: Any, values: NDArray[Any]) -> NDArray[Any]:
    """An array of which each rank has some elements. `own` is an index."""
    result = np.zeros(shape, values.dtype)
    result[own] = values
    native.combine(as_bytes(result.ravel()))
    return result


def _from_each(value: Any) -> NDArray[Any]:
    return _combined((job.size,), job.rank, value)


def _points(array: Any, key: Any) -> tuple[Any, ...] | None:
    """For a few valid indices along each axis: plain vectors, with none negative."""
    parts = key if type(key) is tuple else (key,)
    if len(parts) != array.ndim or not all(map(_may_be_few_indices, parts)):
        return None
    try:
        indices = np.broadcast_arrays(*map(_copy_of, parts))
    except ValueError:
        return None
    if not 0 < indices[0].size <= native.tile_size() or indices[0].ndim != 1:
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
    plain, axis, begin, end, _ = part
    return plain, (begin <= points[axis]) & (points[axis] < end)


def _read_points(array: Any, points: tuple[Any, ...]) -> Any:
    if not (own := _own_points(array, points, writes=False)):
        return NotImplemented
    plain, is_own = own
    values = plain[tuple(each[is_own] for each in points)]
    return native.adopt(_combined(is_own.shape, is_own, values))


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


def _is_mask_of(array: Any, mask: Any) -> bool:
    """Over its leading axes. NumPy would lay longer rows out as the array's are."""
    if not (is_lazy(mask) and mask.dtype == bool and mask.shape == array.shape[: mask.ndim]):
        return False
    row = array.ndim - mask.ndim
    is_usual = (row < 2 or array.flags.c_contiguous) and row < 4 and array.dtype.char not in "gG"
    return bool(is_usual and mask.size >= job.size and array.size >= native.tile_size())


class _Choice:
    """What a mask chooses on each rank. Unless it is cut as the array is, both are copied."""

    def __init__(self, array: Any, mask: Any) -> None:
        self.row = array.shape[mask.ndim :]
        ours, theirs = native.own_part(array, False), native.own_part(mask, False)
        self.copy: Rows | None = None
        if ours and theirs and ours[1] == theirs[1] == 0 and ours[4] == theirs[4]:
            self.mask = pool.call(theirs[0][theirs[2] : theirs[3]].copy)
        else:
            rows = Rows([mask.size], bool, mask.ravel())
            self.mask = pool.call(rows.own().copy)
            shape = (mask.size, *self.row)
            self.copy = Rows(shape, array.dtype, array.reshape(shape))
        self._array = array
        self._counts = _from_each(np.int64(np.count_nonzero(self.mask))).tolist()
        self._ends = [*itertools.accumulate(self._counts, initial=0)]
        self.shape = (self._ends[-1], *self.row)
        self.own_range = slice(*self._ends[job.rank : job.rank + 2])
        self.is_large = math.prod(self.shape) >= native.smallest_split()

    def own_rows(self, writes: bool) -> NDArray[Any]:
        if self.copy:
            return self.copy.own(writes)
        part = native.own_part(self._array, writes)
        assert part
        rows: NDArray[Any] = part[0][part[2] : part[3]]
        return rows

    def table(self) -> Rows:
        """It has a row for what each rank chooses."""
        return Rows((job.size, max(self._counts), *self.row), self._array.dtype)

    def pairs(self, chosen: Any, table: Rows) -> list[tuple[Any, Any]]:
        """Each rank's part of all that is chosen, with its place in the table."""
        return [
            (chosen[begin:end], table.array[rank, : end - begin])
            for rank, (begin, end) in enumerate(itertools.pairwise(self._ends))
            if begin < end
        ]


def _read_masked(array: Any, mask: Any) -> Any:
    choice = _Choice(array, mask)
    values = pool.call(choice.own_rows(writes=False).__getitem__, choice.mask)
    if not choice.is_large:
        return native.adopt(_combined(choice.shape, choice.own_range, values))
    table, result = choice.table(), empty(choice.shape, array.dtype)
    table.own(writes=True)[0, : len(values)] = values
    for part, place in choice.pairs(result, table):
        part[...] = place
    return result


def _write_masked(array: Any, mask: Any, given: Any) -> Any:
    if not (is_lazy(given) and given.dtype == array.dtype and given.ndim):
        return NotImplemented
    given = given.copy() if native.is_split(given) else given  # it may be part of the array
    choice = _Choice(array, mask)
    if given.shape != choice.shape:
        return NotImplemented
    if choice.is_large:
        table = choice.table()
        for part, place in choice.pairs(given, table):
            place[...] = part
        values = table.own()[0, : np.count_nonzero(choice.mask)]
    else:
        native.compare_later((whole := _copy_of(given)).tobytes())
        values = whole[choice.own_range]
    choice.own_rows(writes=True)[choice.mask] = values
    if choice.copy:
        array[...] = choice.copy.array.reshape(array.shape)
    return None
