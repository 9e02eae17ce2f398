"""The matrix updates on OpenCL. Arrays arrive C-contiguous."""

from functools import cache
from typing import Any

import numpy as np
import pyopencl

from starloom.devices.kernels.products import opencl_source

cl: Any = pyopencl

_BLOCK = 4  # each work item computes this many rows and columns
_GROUP = 8  # work items along each side of a group


def gemm(alpha: float, a: Any, transpose_a: bool, b: Any, transpose_b: bool, c: Any) -> None:
    _update(alpha, a, transpose_a, b, transpose_b, c, lower_only=False)


def syrk(alpha: float, a: Any, c: Any) -> None:
    _update(alpha, a, False, a, True, c, lower_only=True)


def _update(
    alpha: float, a: Any, transpose_a: bool, b: Any, transpose_b: bool, c: Any, lower_only: bool
) -> None:
    rows, columns = c.shape
    depth = a.shape[0 if transpose_a else 1]
    kernel = _kernel(c.queue, c.dtype, transpose_a, transpose_b, lower_only)
    items = [-(-size // (_BLOCK * _GROUP)) * _GROUP for size in (columns, rows)]
    kernel(c.queue, items, (_GROUP, _GROUP), rows, columns, depth, alpha, a.data, b.data, c.data)


@cache  # by queue, because a kernel object holds its arguments and so can't be shared by threads
def _kernel(
    queue: Any, dtype: np.dtype[Any], transpose_a: bool, transpose_b: bool, lower_only: bool
) -> Any:
    settings = {
        "REAL": "double" if dtype == np.float64 else "float",
        "TRANSPOSE_A": int(transpose_a),
        "TRANSPOSE_B": int(transpose_b),
        "LOWER_ONLY": int(lower_only),
        "BLOCK": _BLOCK,
        "GROUP": _GROUP,
    }
    program = cl.Program(queue.context, opencl_source(**settings)).build([], [queue.device])
    kernel = cl.Kernel(program, "update")
    kernel.set_scalar_arg_dtypes([np.int32] * 3 + [dtype] + [None] * 3)
    return kernel
