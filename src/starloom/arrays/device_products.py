"""Offers a matrix product to the device, so that its operands can stay there."""

import math
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.api import default_run
from starloom.arrays.forms.basics import broadcast, copy_in_c_order, empty
from starloom.devices.kernels.products import blas_layout
from starloom.runtime.registry import active_run

# Guesses for BLAS on one core. The first is in operations times the bytes of an element.
_WORK_PER_S, _BYTES_PER_S = 3e11, 1e10
_MOST_WORK = 2**62


def product(a: Any, b: Any) -> Any:
    """As `a @ b`, or NotImplemented if the CPUs are to do it."""
    if not (native.is_private(a) and native.is_private(b) and a.size and b.size):
        return NotImplemented
    dtype, errors = np.result_type(a.dtype, b.dtype), np.geterr()
    if dtype.char not in "fd" or "raise" in errors.values():  # it reports no floating-point errors
        return NotImplemented
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    try:
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        return NotImplemented
    count = math.prod(stack)
    work = 2 * count * rows * columns * depth
    if depth != right.shape[-2] or work > _MOST_WORK:
        return NotImplemented

    may_copy = native.is_on_device(a) or native.is_on_device(b)
    left, right = (_as_stack(each, stack, dtype, may_copy) for each in (left, right))
    if left is None or right is None:
        return NotImplemented
    shape = (*stack, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    result = empty(shape, dtype)
    cores = max(run.cpus, 1) if (run := active_run()) else default_run.cpus()
    seconds = work * dtype.itemsize / _WORK_PER_S + (a.nbytes + b.nbytes) / _BYTES_PER_S
    out = result.reshape(count, rows, columns)
    is_done = native.multiply_on_device(left, right, out, seconds / cores)
    return result if is_done else NotImplemented


def _as_stack(array: Any, stack: tuple[int, ...], dtype: Any, may_copy: bool) -> Any:
    """With three axes, as BLAS takes them. None if that needs a copy which is not allowed."""
    size, matrix = dtype.itemsize, array.shape[-2:]
    whole = broadcast(array, (*stack, *matrix))
    *outer, down, along = whole.strides
    axes = [(length, step) for length, step in zip(stack, outer, strict=True) if length > 1]
    step, count = axes[-1][1] if axes else 0, 1
    is_even = step >= 0
    for length, own in reversed(axes):
        is_even &= own == count * step
        count *= length
    is_plain = array.dtype == dtype and array.flags.aligned
    if is_plain and is_even and blas_layout(matrix[0], matrix[1], down // size, along // size):
        return native.strided_view(whole, (count, *matrix), [step, down, along])
    if not may_copy:
        return None
    source = array if math.prod(array.shape[:-2]) == 1 else whole
    return _as_stack(copy_in_c_order(source).astype(dtype, copy=False), stack, dtype, False)
