"""Copies, conversions and fills, beyond the forms that native/python/arrays/shortcuts.cpp takes."""

from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import (
    NUMBERS,
    as_array,
    converted,
    copy_in_c_order,
    empty,
    fits,
    is_lazy,
    where,
)


def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", **options: Any
) -> Any:
    options.pop("subok", None)
    if options or order not in ("K", "C", None) or not any(copy is c for c in (True, None)):
        return NotImplemented
    if not is_lazy(object):
        return _from_parts(object, dtype)
    if order == "C" and not object.flags.c_contiguous:
        return as_array(copy_in_c_order(object), dtype)
    return (converted if copy else as_array)(object, dtype)


def asarray(a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    return array(a, dtype, order=order, **{"copy": None, **options})


def ascontiguousarray(a: Any, dtype: Any = None, **options: Any) -> Any:
    return asarray(a, dtype, "C", **options) if is_lazy(a) and a.ndim else NotImplemented


def _from_parts(rows: Any, dtype: Any) -> Any:
    """From a list of arrays of one shape, or from a list of such lists."""
    parts = [rows]
    counts: list[int] = []
    while len(counts) < 2 and all(type(part) in (list, tuple) and part for part in parts):
        if len({*map(len, parts)}) > 1:
            return NotImplemented
        counts.append(len(parts[0]))
        parts = [each for part in parts for each in part]
    if not all(is_lazy(part) and part.ndim and part.shape == parts[0].shape for part in parts):
        return NotImplemented
    dtypes = {part.dtype for part in parts}
    if dtype is None and len(dtypes) > 2:  # NumPy promotes in turn, and the order can matter
        return NotImplemented
    result = empty((*counts, *parts[0].shape), np.result_type(*dtypes) if dtype is None else dtype)
    if not is_lazy(result):
        return NotImplemented
    for index, part in zip(np.ndindex(*counts), parts, strict=True):
        result[index] = part
    return result


def astype(self: Any, dtype: Any, *others: Any, copy: Any = True, **options: Any) -> Any:
    if others or options or dtype is None or type(copy) is not bool:
        return NotImplemented
    return self if not copy and self.dtype is np.dtype(dtype) else converted(self, dtype)


def copy(self: Any, order: Any = "C") -> Any:
    if order not in ("C", "K"):
        return NotImplemented
    return (copy_in_c_order if order == "C" else converted)(self)


def fill(self: Any, value: Any) -> Any:
    if not isinstance(value, NUMBERS) or not self.flags.writeable:
        return NotImplemented
    self[...] = value
    return None


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    if not is_lazy(dst) or not dst.flags.writeable:
        return NotImplemented
    if isinstance(src, NUMBERS):
        np.copyto(value := np.empty((), dst.dtype), src, casting)
        src = value[()]
    elif not (is_lazy(src) and np.can_cast(src.dtype, dst.dtype, casting)):
        return NotImplemented
    if not fits(src.shape, dst.shape):
        return NotImplemented
    if where is True:
        dst[...] = src
        return None
    # NumPy copies vectors element by element, even where their strides make it read what it wrote.
    may_cross = dst.ndim == src.ndim == 1 and dst.strides != src.strides
    if may_cross and native.is_shared(dst) and native.is_shared(src):
        return NotImplemented
    return assign_where(dst, src, where)


def assign_where(target: Any, value: Any, mask: Any) -> Any:
    is_mask = is_lazy(mask) and mask.dtype == bool and fits(mask.shape, target.shape)
    if not is_mask or value.dtype != target.dtype:
        return NotImplemented
    target[...] = where(mask, value, target)
    return None


def rounded(self: Any, decimals: Any = 0, out: Any = None) -> Any:
    is_simple = type(decimals) is int and not decimals and out is None
    return np.rint(self) if is_simple and self.dtype.kind == "f" and self.ndim else NotImplemented


def conjugate(self: Any, *out: Any) -> Any:
    return np.conjugate(self, *out) if self.dtype.kind == "c" else NotImplemented


def result_type(*given: Any) -> Any:
    return np.result_type(*(each.dtype if type(each) is native.Array else each for each in given))
