"""What the forms are built from. None of these leads back to a form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.functions import wrap

NUMBERS = (int, float, complex, np.number, np.bool_)

empty = wrap(np.empty, shortcut="empty")
where = wrap(np.where, shortcut="where", only_reads=0b111)
as_array = wrap(np.asarray, shortcut="asarray", only_reads=1, adopts=True)
converted = wrap(np.array, shortcut="array", only_reads=1)
copy_in_c_order = wrap(np.ndarray.copy, shortcut="copy_in_c_order", only_reads=1)


def is_lazy(value: object) -> bool:
    return type(value) is native.Array


def is_integer(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def is_axis(value: Any, ndim: int) -> bool:
    return is_integer(value) and -ndim <= value < ndim


def has_c_order(array: Any) -> bool:
    """It may have gaps."""
    strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
    return strides == sorted(strides, reverse=True)


def axis_to_share(shape: Sequence[int], axis: int) -> int:
    """For work along `axis`: the outermost other one that is long enough, or else the longest."""
    return max((d for d in range(len(shape)) if d != axis), key=lambda d: min(shape[d], 64))


def fits(shape: tuple[int, ...], into: tuple[int, ...]) -> bool:
    """Whether it can be broadcast to that."""
    pairs = zip(shape[::-1], into[::-1], strict=False)
    return len(shape) <= len(into) and all(n in (1, wanted) for n, wanted in pairs)


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    own = [step * (n > 1) for step, n in zip(array.strides, array.shape, strict=True)]
    return native.strided_view(array, shape, [0] * (len(shape) - array.ndim) + own)
