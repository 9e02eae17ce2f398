"""Reductions beyond the forms that native/python/arrays/shortcuts.cpp takes, and accumulations."""

import math
from functools import cache
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import empty, has_c_order, is_axis, is_lazy

_REORDERABLE = {np.add, np.multiply, np.minimum, np.maximum, np.logical_and, np.logical_or}
_SHORT_ROW = 8


def reduce(
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: Any = False,
    where: Any = True,
    **options: Any,
) -> Any:
    if options or where is not True or not is_lazy(array) or ufunc not in _REORDERABLE:
        return NotImplemented
    identity = identity_of(ufunc, array.dtype, None if dtype is None else np.dtype(dtype))
    if identity is None or type(keepdims) is not bool:
        return NotImplemented
    return native.reduce(ufunc, array, axis, keepdims, identity)


def direct(ufunc: Any) -> Any:
    """The form of `sum`, `min` or `max`. The third argument is the dtype for the first alone."""

    def form(a: Any, axis: Any = None, *others: Any, out: Any = None, **options: Any) -> Any:
        if others or out is not None or ("dtype" in options and ufunc is not np.add):
            return NotImplemented
        return reduce(ufunc, a, axis, **options)

    return form


@cache
def identity_of(ufunc: Any, given: np.dtype[Any], wanted: np.dtype[Any] | None = None) -> Any:
    """In the type of the result. None if the order of the steps must be NumPy's."""
    if wanted is not None and not np.can_cast(given, wanted, "same_kind") and wanted.kind != "b":
        return None
    dtype = ufunc.reduce(np.zeros((1, 1), given), dtype=wanted).dtype
    if dtype.kind not in "biufc" or dtype == np.float16:
        return None
    if ufunc is np.add:
        return np.add.reduce(np.full(2, -0.0).astype(dtype), dtype=dtype)  # with NumPy's sign
    if dtype.kind == "c" or (dtype.kind == "f" and ufunc is np.multiply):
        return None
    if ufunc.identity is not None:
        return dtype.type(ufunc.identity)
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if ufunc is np.minimum else np.iinfo(dtype).min)
    return dtype.type(
        ufunc is np.minimum if dtype.kind == "b" else np.inf if ufunc is np.minimum else -np.inf
    )


def accumulate(ufunc: Any, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    """As one operation for each position along the axis, so the order and the bits are NumPy's."""
    if not (is_lazy(a) and is_axis(axis, a.ndim) and dtype is None and a.dtype.char in "?ilfd"):
        return NotImplemented
    length = a.shape[axis := int(axis) % a.ndim]
    is_short = length <= _SHORT_ROW or math.prod(a.shape[axis + 1 :]) >= _SHORT_ROW
    if not (a.ndim > 1 and is_short and a.size > length * (native.tile_size() // 16)):
        return NotImplemented
    dtype = ufunc.accumulate(np.zeros(1, a.dtype)).dtype
    if out is None:
        is_usable = has_c_order(a) and all(a.strides)
    else:
        is_usable = is_lazy(out) and (out.shape, out.dtype) == (a.shape, dtype)
    if not is_usable:
        return NotImplemented
    result, before = empty(a.shape, dtype), (slice(None),) * axis
    result[(*before, 0)] = a[(*before, 0)]
    for at in range(1, length):
        ufunc(result[(*before, at - 1)], a[(*before, at)], result[(*before, at)])
    if out is None:
        return result
    out[...] = result
    return out


def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not is_lazy(a) or (a.dtype == bool and axis is None and not native.is_pending(a)):
        return NotImplemented
    count = reduce(np.add, a.astype(bool, copy=False), axis, keepdims=keepdims)
    is_total = axis is None and not keepdims and count is not NotImplemented
    return type(np.count_nonzero(0))(count) if is_total else count
