"""Indexing with one array or list among the indices, or with an array for each axis."""

import math
from typing import Any, NamedTuple

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import (
    NUMBERS,
    as_array,
    broadcast,
    converted,
    empty,
    fits,
    has_c_order,
    is_axis,
    is_integer,
    is_lazy,
)
from starloom.arrays.forms.copies import assign_where

_MOST_SLICES = 64  # a shorter list of indices becomes one operation for each
_LONGEST_ROW = 16  # NumPy copies longer ones whole, which is quicker
_INTP = np.dtype(np.int64)


class _Selection(NamedTuple):
    """`view[:, ..., :, index]`, with `axis` colons."""

    view: Any
    axis: int
    indices: Any

    def slices(self) -> list[Any] | None:
        indices, view = self.indices, self.view
        if indices.ndim != 1 or indices.dtype.kind != "i" or not 0 < len(indices) <= _MOST_SLICES:
            return None
        length, places = view.shape[self.axis], indices.tolist()
        is_elsewhere = native.is_split(view) or native.is_on_device(view)
        is_long = view.size > length * (native.tile_size() // 16) or is_elsewhere
        if view.ndim < 2 or not is_long or not all(is_axis(at, length) for at in places):
            return None
        return [view[(slice(None),) * self.axis + (at,)] for at in places]


def _select(array: Any, key: Any) -> _Selection | None:
    parts = key if type(key) is tuple else (key,)
    fancy = [
        at
        for at, part in enumerate(parts)
        if not (type(part) is slice or is_integer(part) or part is ...)
    ]
    if len(fancy) != 1 or type(parts[fancy[0]]) not in (list, np.ndarray, native.Array):
        return None
    at = fancy[0]
    before, indices, after = parts[:at], as_array(parts[at]), parts[at + 1 :]
    # An integer that a slice parts from the array would move the array's axes to the front.
    moving = [i for i, part in enumerate(parts) if i == at or is_integer(part)]
    if not is_lazy(indices) or not indices.ndim or moving[-1] - moving[0] >= len(moving):
        return None
    taken = indices.ndim if indices.dtype == bool else 1
    view = array[(*before, *[slice(None)] * taken, *after)]
    if any(part is ... for part in before):
        axis = view.ndim - taken - sum(type(part) is slice for part in after)
    else:
        axis = sum(type(part) is slice for part in before)
    return _Selection(view, axis, indices)


def get_tiled(array: Any, key: Any) -> Any:
    if native.is_split(array):
        from starloom.arrays.ranks import selecting

        if (chosen := selecting.read(array, key)) is not NotImplemented:
            return chosen
    if type(key) is tuple and len(key) == array.ndim > 1 and all(map(is_lazy, key)):
        return _gather_points(array, key)
    if (selection := _select(array, key)) is None:
        return NotImplemented
    view, axis, indices = selection
    if indices.dtype == bool:
        is_whole = type(key) is tuple and indices.shape == view.shape
        return view[indices] if is_whole else NotImplemented
    if view.ndim == 1 or (axis == 0 and indices.size > _MOST_SLICES):
        return _gather_points(view, (indices,))
    if indices.ndim == 1 and indices.size > _MOST_SLICES and axis == view.ndim - 1:
        return _gather_columns(view, indices)
    if not has_c_order(view) or (slices := selection.slices()) is None:
        return NotImplemented
    result = empty((len(slices), *slices[0].shape), view.dtype)
    for at, each in enumerate(slices):
        result[at] = each
    return np.moveaxis(result, 0, axis) if axis else result


def _gather_points(array: Any, indices: tuple[Any, ...]) -> Any:
    first = indices[0]
    is_alike = all(
        each.shape == first.shape and each.dtype.kind == "i" and has_c_order(each)
        for each in indices
    )
    row = array.shape[len(indices) :]
    row_size = math.prod(row)
    is_large = first.size * row_size >= 2 * native.tile_size() or native.is_on_device(array)
    if not (is_alike and is_large and first.size and array.size):
        return NotImplemented
    if array.ndim > 1 and not array.flags.c_contiguous:
        return NotImplemented
    flat: Any = None
    for each, length in zip(indices, array.shape, strict=False):
        if (each := _within(each, length)) is None:
            return NotImplemented
        flat = each if flat is None else flat * length + each
    if row:
        if row_size > _LONGEST_ROW:
            return NotImplemented
        flat = flat[(..., *[None] * len(row))] * row_size + np.arange(row_size).reshape(row)
    return native.take(array.ravel() if array.ndim > 1 else array, flat)


def _gather_columns(array: Any, indices: Any) -> Any:
    """As in NumPy, the axis of the indices is outermost in memory. So they pick rows of a copy."""
    length = array.shape[-1]
    is_worthwhile = array.size >= 2 * native.tile_size() and 4 * indices.size >= length
    if not (is_worthwhile and has_c_order(array) and indices.dtype.kind == "i"):
        return NotImplemented
    if (indices := _within(indices, length)) is None:
        return NotImplemented
    return np.moveaxis(np.moveaxis(array, -1, 0).copy()[indices], 0, -1)


def _within(indices: Any, length: int) -> Any:
    """With none negative. None if one is out of bounds, since that error belongs to its line."""
    indices = as_array(indices, _INTP)
    if indices.view(np.uint64).max() < length:  # one pass settles the usual case
        return indices
    is_valid = -length <= indices.min() <= indices.max() < length
    return indices + (indices < 0) * length if is_valid else None


def take(self: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    is_flat = axis is None or (self.ndim == 1 and is_axis(axis, 1))
    if not (is_flat and is_lazy(indices) and out is None and mode == "raise"):
        return NotImplemented
    return _gather_points(self.ravel(), (indices,))


def set_tiled(array: Any, key: Any, value: Any) -> Any:
    if native.is_split(array) and array.flags.writeable:
        from starloom.arrays.ranks import selecting

        if selecting.write(array, key, value) is None:
            return None
    if not array.flags.writeable or (selection := _select(array, key)) is None:
        return NotImplemented
    view, axis, indices = selection
    is_number = isinstance(value, NUMBERS)
    if is_number:
        (one := np.empty(1, view.dtype))[[0]] = value
        value = one[0]
    if indices.dtype == bool:
        if indices.shape == view.shape and type(key) is tuple:
            view[indices] = value
            return None
        if not is_number or indices.shape != view.shape[axis : axis + indices.ndim]:
            return NotImplemented
        return assign_where(
            view, value, indices[(..., *[None] * (view.ndim - axis - indices.ndim))]
        )
    shape = (*view.shape[:axis], indices.size, *view.shape[axis + 1 :])
    is_usable = is_number or (
        is_lazy(value) and value.dtype == view.dtype and fits(value.shape, shape)
    )
    if not is_usable or (slices := selection.slices()) is None:
        return NotImplemented
    if not is_number:
        value = broadcast(converted(value) if native.is_shared(value) else value, shape)
    for at, each in enumerate(slices):
        each[...] = value if is_number else value[(slice(None),) * axis + (at,)]
    return None
