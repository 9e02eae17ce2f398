"""Views, and functions that rearrange elements."""

from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import (
    as_array,
    broadcast,
    copy_in_c_order,
    empty,
    fits,
    has_c_order,
    is_axis,
    is_integer,
    is_lazy,
)
from starloom.arrays.functions import wrap

_MOST_PARTS = 256  # many parts are short ones

_view_as = wrap(np.ndarray.view, shortcut="only_views", only_reads=1)


def view(self: Any, dtype: Any = ..., *others: Any, **options: Any) -> Any:
    is_class = isinstance(dtype, type) and issubclass(dtype, np.ndarray)
    if others or options or (is_class and dtype != np.ndarray):
        return NotImplemented
    return _view_as(self, self.dtype if is_class or dtype is ... else np.dtype(dtype))


def ravel(self: Any, order: Any = "C") -> Any:
    is_c = order == "C" or (order == "K" and has_c_order(self) and all(self.strides))
    return self.ravel() if is_c and self.size and order != "C" else NotImplemented


def broadcast_to(array: Any, shape: Any, subok: Any = False) -> Any:
    is_shape = type(shape) is tuple and all(is_integer(n) and n > 0 for n in shape)
    if not (is_lazy(array) and is_shape and fits(array.shape, shape)):
        return NotImplemented
    if (result := broadcast(array, shape)) is not NotImplemented:
        native.set_writeable(result, False)
    return result


def broadcast_arrays(*args: Any, subok: Any = False) -> Any:
    if not all(is_lazy(each) and each.size for each in args):
        return NotImplemented
    shape = np.broadcast_shapes(*(each.shape for each in args))
    return tuple(
        each if each.shape == shape else native.warning_of_writes(broadcast(each, shape))
        for each in args
    )


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if not is_lazy(a) or not a.size:
        return NotImplemented
    if axis is None:
        rolled = roll(a.ravel(), shift, 0)
        return rolled if rolled is NotImplemented else rolled.reshape(a.shape)
    steps, axes = (each if type(each) in (tuple, list) else [each] for each in (shift, axis))
    if len(steps) == 1:
        steps = [*steps] * len(axes)
    if len(steps) != len(axes):
        return NotImplemented
    shifts = [0] * a.ndim
    for step, each in zip(steps, axes, strict=True):
        if not (is_integer(step) and is_axis(each, a.ndim)):
            return NotImplemented
        shifts[each] += int(step) % a.shape[each]
    return native.roll(a, shifts)


def repeat(self: Any, repeats: Any, axis: Any = None) -> Any:
    source, axis = (self.ravel(), 0) if axis is None else (self, axis)
    if not (is_integer(repeats) and repeats > 0 and is_axis(axis, source.ndim) and self.size):
        return NotImplemented
    cut = int(axis) % source.ndim + 1
    before, after = source.shape[:cut], source.shape[cut:]
    spread = broadcast(source[(slice(None),) * cut + (None,)], (*before, int(repeats), *after))
    if spread is NotImplemented:
        return NotImplemented
    shape = (*before[:-1], before[-1] * int(repeats), *after)
    return native.as_owner(copy_in_c_order(spread).reshape(shape))


def concatenate(
    arrays: Any,
    /,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    is_plain_call = out is None and dtype is None and casting == "same_kind"
    if not (is_plain_call and type(arrays) in (list, tuple) and len(arrays) <= _MOST_PARTS):
        return NotImplemented
    parts = [as_array(each) for each in arrays]
    if not all(is_lazy(part) and part.ndim for part in parts):
        return NotImplemented
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    ndim = parts[0].ndim
    if not is_axis(axis, ndim) or any(part.ndim != ndim for part in parts):
        return NotImplemented
    axis = int(axis) % ndim
    others = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if len(others) > 1 or not all(part.size and has_c_order(part) for part in parts):
        return NotImplemented
    before, after = others.pop()
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    result, end = empty(shape, np.result_type(*(part.dtype for part in parts))), 0
    for part in parts:
        start, end = end, end + part.shape[axis]
        result[(slice(None),) * axis + (slice(start, end),)] = part
    return result
