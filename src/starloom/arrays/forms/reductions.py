"""Reductions, as passes that each leave one partial result for each segment of the input."""

from functools import cache
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_axis, is_lazy

_REORDERABLE = {np.add, np.multiply, np.minimum, np.maximum, np.logical_and, np.logical_or}
_COUNT = np.int64(0)

_finish = native.make_function(
    lambda partial, ufunc: ufunc.reduce(partial, None, partial.dtype), "a reduction to one number", only_reads=1
)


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
    given = range(array.ndim) if axis is None else axis if type(axis) is tuple else (axis,)
    axes = {int(each) % array.ndim for each in given if is_axis(each, array.ndim)}
    if not axes or len(axes) < len(given) or type(keepdims) is not bool:
        return NotImplemented
    identity = _identity(ufunc, array.dtype, None if dtype is None else np.dtype(dtype))
    is_total = len(axes) == array.ndim
    if identity is None or not _is_worthwhile(array, ufunc, identity, is_total):
        return NotImplemented

    counts = ufunc is np.add and array.dtype == bool and identity.dtype == _COUNT.dtype
    mask = sum(1 << each for each in axes)
    result = native.reduce_segments(None if counts else ufunc, array, mask, identity)
    if result is not NotImplemented and is_total and not keepdims:
        return _finish(result, ufunc)
    while result is not NotImplemented and any(result.shape[each] > 1 for each in axes):
        result = native.reduce_segments(ufunc, result, mask, identity)
    if result is NotImplemented or keepdims:
        return result
    return native.as_owner(result.squeeze(tuple(axes)))


def _is_worthwhile(array: Any, ufunc: Any, identity: Any, is_total: bool) -> bool:
    tile = native.tile_size()
    is_large: bool = array.size >= (2 * tile if is_total else tile // 8)
    if ufunc is np.add and identity.dtype.kind in "fc":
        return is_large  # its bits must not depend on timing
    is_quick = is_total and identity.dtype == bool  # NumPy stops at the first that decides it
    return (is_large and not is_quick) or native.is_pending(array)


@cache
def _identity(ufunc: Any, given: np.dtype[Any], wanted: np.dtype[Any] | None) -> Any:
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
    return dtype.type(ufunc is np.minimum if dtype.kind == "b" else np.inf if ufunc is np.minimum else -np.inf)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not is_lazy(a) or (a.dtype == bool and axis is None and not native.is_pending(a)):
        return NotImplemented
    count = reduce(np.add, a.astype(bool, copy=False), axis, keepdims=keepdims)
    is_total = axis is None and not keepdims and count is not NotImplemented
    return type(np.count_nonzero(0))(count) if is_total else count
