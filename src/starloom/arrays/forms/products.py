"""Products: as fused sums where that is quicker, and otherwise by `sl.linalg`."""

from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.api.products import is_for_library
from starloom.arrays.forms.basics import is_lazy
from starloom.arrays.forms.linalg import by_tiles
from starloom.arrays.forms.reductions import reduce

_KINDS = (native.Array, np.ndarray)


def tiled_product(a: Any, b: Any) -> Any:
    """As `a @ b`."""
    if not (type(a) in _KINDS and type(b) in _KINDS and a.ndim and b.ndim):
        return NotImplemented
    if native.splits_here():
        from starloom.arrays.ranks.algebra import product

        if (result := product(a, b)) is not NotImplemented:
            return result
    if a.ndim == b.ndim == 2 and b.shape[1] == 1 and is_lazy(a) and not native.is_stored(a):
        column = tiled_product(a, b[:, 0])
        return column if column is NotImplemented else native.as_owner(column[:, None])
    if native.has_device() and (result := _on_device(a, b)) is not NotImplemented:
        return result
    if a.ndim == b.ndim == 2 and is_for_library(a, b):
        return _leave_to_library()
    is_usual = is_lazy(a) and is_lazy(b) and a.dtype == b.dtype and a.dtype.char in "fdFD"
    if is_usual and b.ndim < 3 and a.shape[-1] == len(b):
        if a.ndim > 2 and a.flags.c_contiguous and a.size:  # one product, and not one for each
            return native.as_owner((a.reshape(-1, len(b)) @ b).reshape(*a.shape[:-1], *b.shape[1:]))
        if a.ndim == b.ndim == 1:
            return reduce(np.add, a * b) if a.size >= 2 * native.tile_size() else NotImplemented
        matrix, vector = (a, b) if a.ndim == 2 else (b.T, a)
        tile = native.tile_size()
        is_large = matrix.size >= 2 * tile and min(matrix.shape) >= tile // 1024
        # A matrix that has not been computed need never be stored.
        if vector.ndim == 1 and is_large and not native.is_stored(matrix):
            return reduce(np.add, matrix * vector, 1)
    return _leave_to_library() if is_for_library(a, b) else by_tiles("matmul", a, b)


def _on_device(a: Any, b: Any) -> Any:
    from starloom.arrays import device_products

    if a.ndim == b.ndim == 1:
        return NotImplemented
    if a.ndim + b.ndim == 3 and a.shape[-1] == len(b) and a.dtype == b.dtype:
        matrix, vector = (a, b) if a.ndim == 2 else (b.T, a)
        # It is bound by memory, and so is best fused with its neighbours.
        if a.dtype.char in "fdFD" and native.is_on_device(matrix):
            return reduce(np.add, matrix * vector, 1)
        if is_lazy(matrix) and not native.is_stored(matrix):
            return NotImplemented
    return device_products.product(a, b)


def _leave_to_library() -> Any:
    native.wait_for_groups()  # BLAS has one thread while those run
    return NotImplemented


def dot(a: Any, b: Any, out: Any = None) -> Any:
    is_matmul = out is None and getattr(b, "ndim", 0) in (1, 2)
    return tiled_product(a, b) if is_matmul else NotImplemented


def inner(a: Any, b: Any, /) -> Any:
    return dot(a, b.T) if is_lazy(b) else NotImplemented


def vdot(a: Any, b: Any, /) -> Any:
    if not (is_lazy(a) and is_lazy(b) and a.shape == b.shape and a.size >= 2 * native.tile_size()):
        return NotImplemented
    return tiled_product((a.conj() if a.dtype.kind == "c" else a).ravel(), b.ravel())
