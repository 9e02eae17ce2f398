"""Products that are quicker as fused sums, or in another shape, than as NumPy would call BLAS."""

from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_lazy
from starloom.arrays.forms.reductions import reduce
from starloom.runtime.registry import active_run

_LARGE_PRODUCT = 700**3  # multiplications


def tiled_product(a: Any, b: Any) -> Any:
    """As `a @ b`."""
    if not (is_lazy(a) and is_lazy(b) and a.ndim and 0 < b.ndim < 3 and a.shape[-1] == len(b)):
        return NotImplemented
    if a.dtype != b.dtype or a.dtype.char not in "fdFD":
        return NotImplemented
    if a.ndim > 2:  # NumPy would make one small product for each matrix of the stack
        if not a.flags.c_contiguous or not a.size:
            return NotImplemented
        return native.as_owner((a.reshape(-1, len(b)) @ b).reshape(*a.shape[:-1], *b.shape[1:]))
    if a.ndim == b.ndim == 1:
        return reduce(np.add, a * b) if a.size >= 2 * native.tile_size() else NotImplemented
    if a.ndim == b.ndim == 2:
        return _in_open_runtime(a, b)
    matrix, vector = (a, b) if a.ndim == 2 else (b.T, a)
    tile = native.tile_size()
    is_large = matrix.size >= 2 * tile and min(matrix.shape) >= tile // 1024
    # A matrix that has not been computed need never be stored.
    return (
        reduce(np.add, matrix * vector, 1)
        if is_large and not native.is_stored(matrix)
        else NotImplemented
    )


def _in_open_runtime(a: Any, b: Any) -> Any:
    """There BLAS has one thread. Otherwise NumPy's call, with all threads, is the quicker."""
    run = active_run()
    if not run or run.is_distributed or not run.runs_bodies or a.size * b.shape[1] < _LARGE_PRODUCT:
        return NotImplemented
    from starloom import linalg

    return native.adopt(linalg.matmul(a, b))


def dot(a: Any, b: Any, out: Any = None) -> Any:
    return tiled_product(a, b) if out is None else NotImplemented


def vdot(a: Any, b: Any, /) -> Any:
    if not (is_lazy(a) and is_lazy(b) and a.shape == b.shape and a.size >= 2 * native.tile_size()):
        return NotImplemented
    return tiled_product((a.conj() if a.dtype.kind == "c" else a).ravel(), b.ravel())
