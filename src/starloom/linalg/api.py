"""Checks and prepares the arguments, runs an algorithm, and waits for its result."""

import math
from contextlib import suppress
from numbers import Integral
from typing import Any, overload

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike, NDArray

from starloom._core import Future, arrays
from starloom.data import pool
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.linalg import untiled
from starloom.linalg.operands import (
    are_bare,
    factor_dtype,
    is_real,
    on_plain_arrays,
    product_dtypes,
)
from starloom.mpi.copying import simulating
from starloom.runtime.routine import Routine

Matrix = NDArray[Any]
Operand = ArrayLike | Future[Any] | Data

_BLAS_INT_MAX = 2**31 - 1


@overload
def cholesky(a: TiledArray, tile: None = None, overwrite: bool = False) -> TiledArray: ...
@overload
def cholesky(
    a: Operand, tile: int | None = None, overwrite: bool = False, *, upper: bool = False
) -> Matrix: ...
def cholesky(
    a: Operand | TiledArray,
    tile: int | None = None,
    overwrite: bool = False,
    *,
    upper: bool = False,
) -> Matrix | TiledArray:
    """The Cholesky factor of a positive definite matrix, or of each in a stack.

    Only the lower triangle of `a` is read, and the factor is lower; with `upper`, both are upper.
    With `overwrite`, the factor replaces `a`, which is returned. Raises `LinAlgError` if the matrix
    is not positive definite.
    """
    from starloom.linalg import distributed, kernels  # SciPy is slow to import

    if isinstance(a, TiledArray):
        if upper:
            raise ValueError("upper=True is not available for a TiledArray")
        return distributed.cholesky(a, tile, overwrite)
    if overwrite and not isinstance(a, np.ndarray | Future | Data | arrays.Array):
        raise TypeError(f"overwrite=True needs an array, not {type(a).__name__}")
    with on_plain_arrays(a, written=overwrite) as (call, (a,)):
        if overwrite and a.dtype.kind not in "fc":
            raise TypeError(f"overwrite=True needs a floating-point array, not {a.dtype}")
        if overwrite and not a.flags.writeable:
            raise ValueError("overwrite=True needs a writable array, and this one is read-only")
        if a.ndim <= 2 and is_real(a.dtype) and (overwrite or are_bare(a)):
            matrix = _square(np.asarray(a))
            factor = _tiled_cholesky(call, matrix.T if upper else matrix, tile, overwrite)
            return a if overwrite else factor.T if upper else factor
        factor = untiled.run(call, untiled.cholesky, [a], upper)
        if not overwrite:
            return factor
        kernels.copy(factor, a)
        call.finish(a)
        return a


def _tiled_cholesky(call: Routine, a: Matrix, tile: int | None, overwrite: bool) -> Matrix:
    from starloom.linalg import algorithms, kernels, tiling

    dtype = factor_dtype("cholesky", a)
    tiles = tiling.choose(call, tile, len(a), dtype.itemsize)
    if overwrite and _suits_blas(a, dtype):
        factor = a
        algorithms.clear_upper_tiles(a, tiles.size)
    else:
        factor = np.zeros(a.shape, dtype)
        algorithms.copy_rows(a, factor, tiles.size, lower_only=True)
    pivots = algorithms.factorise(factor, tiles)
    if overwrite and factor is not a:
        algorithms.copy_rows(factor, a, tiles.size)
    _finish(call, (a, factor) if overwrite else factor, factor, pivots)
    if not simulating():
        kernels.require_finite_pivots(factor)
    return factor


def solve(a: Operand, b: Operand, assume_a: str | None = None, tile: int | None = None) -> Matrix:
    """Solve `a @ x = b`, as `numpy.linalg.solve` does.

    `assume_a="pos"` says that `a` is one real, symmetric, positive definite matrix, and runs a
    tiled Cholesky factorisation. Only the lower triangle is then read, and `LinAlgError` is raised
    if it is not positive definite.
    """
    if isinstance(assume_a, Integral) and tile is None:  # as in matmul(a, b, tile)
        assume_a, tile = None, int(assume_a)
    if assume_a in ("pos", "positive definite"):
        return _solve_positive_definite(a, b, tile)
    if assume_a not in (None, "gen", "general"):
        raise ValueError(f'assume_a must be None, "gen" or "pos", not {assume_a!r}')
    with on_plain_arrays(a, b, needs_workers=False) as (call, (a, b)):
        return untiled.run(call, untiled.solve, [a, b])


def _solve_positive_definite(a: Operand, b: Operand, tile: int | None) -> Matrix:
    from starloom.linalg import algorithms, kernels, tiling

    with on_plain_arrays(a, b) as (call, (a, b)):
        a, b = np.asarray(a), np.asarray(b)
        if max(a.ndim, b.ndim) > 2:
            raise ValueError('assume_a="pos" takes no stacks of matrices; leave it out')
        a = _square(a)
        if b.ndim == 0 or len(b) != len(a):
            raise ValueError(f"b must be a vector or matrix with {len(a)} rows, not {b.shape}")
        dtype = factor_dtype('assume_a="pos"', a, b)
        tiles = tiling.choose(call, tile, len(a), dtype.itemsize)
        factor, x = pool.zeros(a.shape, dtype), np.empty(b.shape, dtype)
        algorithms.copy_rows(a, factor, tiles.size, lower_only=True)
        pivots = algorithms.factorise(factor, tiles)
        algorithms.copy_rows(_as_columns(b), _as_columns(x), tiles.size)
        for transposed in (False, True):
            algorithms.substitute(factor, _as_columns(x), transposed, tiles)
        _finish(call, x, factor, pivots)
        # A bad pivot spoils x, and otherwise the factor need not come back from a device.
        if not (simulating() or (x.size and np.isfinite(x).all())):
            call.finish(factor, pivots)
            kernels.require_finite_pivots(factor)
        return x


@overload
def matmul(a: TiledArray, b: TiledArray, tile: None = None) -> TiledArray: ...
@overload
def matmul(a: Operand, b: Operand, tile: int | None = None) -> Matrix: ...
def matmul(
    a: Operand | TiledArray, b: Operand | TiledArray, tile: int | None = None
) -> Matrix | TiledArray:
    """The product `a @ b`, as `numpy.matmul` gives it."""
    from starloom.linalg import distributed

    if isinstance(a, TiledArray) and isinstance(b, TiledArray):
        return distributed.matmul(a, b, tile)
    with on_plain_arrays(a, b) as (call, (a, b)):
        if are_bare(a, b) and all(x.ndim in (1, 2) and x.dtype.kind in "biufc" for x in (a, b)):
            product = _tiled_matmul(call, np.asarray(a), np.asarray(b), tile)
            if not _may_hide_an_error(product):
                return product
        return untiled.run(call, untiled.matmul, [a, b])


def _tiled_matmul(call: Routine, a: Matrix, b: Matrix, tile: int | None) -> Matrix:
    from starloom.linalg import algorithms, tiling

    if a.shape[-1] != len(b):
        raise ValueError(f"can't multiply shapes {a.shape} and {b.shape}")
    result_dtype, dtype = product_dtypes(a.dtype, b.dtype)
    left, right = a if a.ndim == 2 else a[None], _as_columns(b)
    product = np.zeros((len(left), right.shape[1]), dtype)
    tiles = tiling.choose(call, tile, math.sqrt(product.size), dtype.itemsize)
    operands = []
    for operand in (left, right):
        usable = operand
        if not _suits_blas(operand, dtype):
            usable = pool.reserve(operand.shape, dtype)
            algorithms.copy_rows(operand, usable, tiles.size)
        operands.append(usable)
    algorithms.multiply(operands[0], operands[1], product, tiles)
    call.finish(product)
    # The product of two vectors is a scalar.
    product = product.astype(result_dtype, copy=False).reshape(a.shape[:-1] + b.shape[1:])
    return product if product.ndim else product[()]


def _may_hide_an_error(product: Matrix) -> bool:
    """The kernels report no floating-point errors, which `numpy.errstate` may have asked for."""
    state = np.geterr()
    return "raise" in (state["over"], state["invalid"]) and not np.isfinite(product).all()


def _finish(call: Routine, written: object, factor: Matrix, pivots: list[Future[None]]) -> None:
    """A CPU raises for a bad pivot, but perhaps only because a GPU left an earlier one as NaN."""
    from starloom.linalg.kernels import require_finite_pivots

    try:
        call.finish(written, pivots)
    except LinAlgError as error:
        with suppress(LinAlgError):
            call.finish(factor, pivots)
        good = vars(error).get("_order", 1) - 1
        require_finite_pivots(factor[:good, :good])
        raise


def _square(a: Matrix) -> Matrix:
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise LinAlgError(f"expected a square matrix, not an array of shape {a.shape}")
    return a


def _as_columns(b: Matrix) -> Matrix:
    return b if b.ndim == 2 else b[:, None]


def _suits_blas(a: Matrix, dtype: np.dtype[Any]) -> bool:
    """Whether its tiles are matrices as BLAS knows them: unit stride one way, and a pitch."""
    if a.dtype != dtype or not a.flags.aligned:
        return False
    return any(
        a.strides[inner] == a.itemsize
        and (
            a.shape[1 - inner] == 1
            or a.shape[inner] <= a.strides[1 - inner] // a.itemsize <= _BLAS_INT_MAX
        )
        for inner in (0, 1)
    )
