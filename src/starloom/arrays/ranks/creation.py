"""Makes large arrays with no rank holding the whole. Their bits are NumPy's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.borrowing import borrowed
from starloom.arrays.forms.basics import is_integer
from starloom.arrays.functions import function_for
from starloom.arrays.ranks.parts import Runs, large_shape

_AT_ONCE = 1 << 16  # elements
_SAMPLE = 256
_REALS = (int, float, np.int64, np.float64)


def arange(*bounds: Any, dtype: Any = None, **others: Any) -> Any:
    if others or not 0 < len(bounds) < 4 or not all(type(each) in _REALS for each in bounds):
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not step or not all(abs(each) < 2**52 for each in bounds):
        return NotImplemented
    length = (stop - start) / step
    dtype = np.result_type(np.intp, *bounds) if dtype is None else np.dtype(dtype)
    if not native.smallest_split() <= length < 2**52 or dtype.char not in "ilqfd":
        return NotImplemented
    sample = np.arange(start, start + (_SAMPLE + 0.5) * step, step, dtype=dtype)[:_SAMPLE]

    def elements(first: int, count: int) -> Any:
        values = np.arange(first, first + count).astype(dtype) * (sample[1] - sample[0]) + sample[0]
        values[: max(2 - first, 0)] = sample[first:2][:count]
        return values

    # Some compilers give NumPy's loop a fused multiply-add.
    if len(sample) < _SAMPLE or elements(0, _SAMPLE).tobytes() != sample.tobytes():
        return NotImplemented
    if (result := native.split_empty([math.ceil(length)], dtype, False)) is None:
        return NotImplemented
    native.compare_later(sample.tobytes())
    for first, run in Runs(result, writes=True).in_pieces(_AT_ONCE):
        run[:] = elements(first, len(run))
    return result


def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, **others: Any
) -> Any:
    dtype = np.dtype(others.pop("dtype", None))
    is_usual = type(start) in _REALS and type(stop) in _REALS and dtype.kind == "f" and not others
    if not (is_usual and is_integer(num) and large_shape(num)):
        return NotImplemented
    step = np.subtract(stop, start, dtype=float) / (num - bool(endpoint))
    if not step or (values := arange(num, dtype=float)) is NotImplemented:
        return NotImplemented
    values *= step
    values += start
    if endpoint:
        values[-1] = stop
    values = values.astype(dtype, copy=False)
    return (values, step) if retstep else values


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, **others: Any) -> Any:
    shape = large_shape((N, N if M is None else M))
    if others or not shape or not is_integer(k) or np.dtype(dtype).kind not in "biufc":
        return NotImplemented
    result = function_for(np.zeros)(shape, dtype)
    corner = result[max(-k, 0) :, max(k, 0) :]
    if corner.size:
        native.strided_view(corner, [min(corner.shape)], [sum(result.strides)])[...] = 1
    return result


def identity(n: Any, dtype: Any = None, **others: Any) -> Any:
    return eye(n, dtype=dtype, **others)


def in_fortran_order(original: Any) -> Callable[..., Any]:
    def form(*args: Any, order: Any = "C", **options: Any) -> Any:
        if order != "F" or not args or any(map(np.ndim, args[1:2] * (original is np.full))):
            return NotImplemented
        if not (shape := large_shape(args[0])):
            return (
                function_for(np.zeros)(*args, order="F", **options) if is_empty else NotImplemented
            )
        return native.as_owner(function_for(original)(shape[::-1], *args[1:], **options).T)

    is_empty = original is np.empty  # ranks compare what they all hold, so it can't be arbitrary
    return form


def by_numpys_code(original: Any, shape_of: Callable[..., object]) -> Callable[..., Any]:
    """For a function that NumPy builds from others. `shape_of` gets its arguments."""
    code = borrowed(original)

    def form(*args: Any, **options: Any) -> Any:
        try:
            is_large = code and large_shape(shape_of(*args, **options))
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            return NotImplemented
        return code(*args, **options) if code and is_large else NotImplemented

    return form


def shape_of_grid(_: object, key: Any) -> list[int]:
    """Roughly, for `mgrid`."""
    return [
        int(
            abs(s.step)
            if isinstance(s.step, complex)
            else (s.stop - (s.start or 0)) / (s.step or 1)
        )
        for s in key
    ]
