"""The functions of `sl.linalg`. Each takes a `tile`, which also asks for the tiled algorithm."""

from functools import partial
from numbers import Integral
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from starloom._core import Future
from starloom.api.products import is_for_library
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.linalg import calls, like_numpy, like_scipy

Matrix = NDArray[Any]
Operand = ArrayLike | Future[Any] | Data
AnyOperand = Operand | TiledArray
Trans = Literal[0, 1, 2, "N", "T", "C"]


@overload
def matmul(a: TiledArray, b: TiledArray, tile: None = None) -> TiledArray: ...
@overload
def matmul(a: Operand, b: Operand, tile: int | None = None) -> Matrix: ...
def matmul(a: Any, b: Any, tile: int | None = None) -> Any:
    """The product `a @ b`, as `numpy.matmul` gives it."""
    is_plain = type(a) is type(b) is np.ndarray and tile is None
    if is_plain and is_for_library(a, b) and a.shape[-1] == len(b):
        return a @ b
    return calls.solve(like_numpy.matmul, np.matmul, (a, b), tile)


@overload
def cholesky(
    a: TiledArray, tile: None = None, overwrite: bool = False, *, upper: bool = False
) -> TiledArray: ...
@overload
def cholesky(
    a: Operand, tile: int | None = None, overwrite: bool = False, *, upper: bool = False
) -> Matrix: ...
def cholesky(
    a: Any, tile: int | None = None, overwrite: bool = False, *, upper: bool = False
) -> Any:
    """The Cholesky factor of a positive definite matrix, or of each in a stack.

    Only the lower triangle of `a` is read, and the factor is lower; with `upper`, both are upper.
    With `overwrite`, the factor replaces `a`, which is returned. Raises `LinAlgError` if the matrix
    is not positive definite.
    """
    describe = partial(like_scipy.cholesky, upper=upper, overwrite=overwrite)
    library = partial(like_scipy.finite_cholesky, upper=upper)
    return calls.solve(describe, library, [a], tile, overwrite)


def solve(
    a: AnyOperand, b: AnyOperand, assume_a: str | None = None, tile: int | None = None
) -> Any:
    """Solve `a @ x = b`, as `numpy.linalg.solve` does.

    `assume_a="pos"` says that `a` is Hermitian and positive definite, and halves the work. Only the
    lower triangle is then read, and `LinAlgError` is raised if it is not positive definite.
    """
    if isinstance(assume_a, Integral) and tile is None:  # as in matmul(a, b, tile)
        assume_a, tile = None, int(assume_a)
    if assume_a in ("pos", "positive definite"):
        return calls.solve(like_scipy.solve_positive_definite, None, (a, b), tile)
    if assume_a not in (None, "gen", "general"):
        raise ValueError(f'assume_a must be None, "gen" or "pos", not {assume_a!r}')
    return calls.solve(like_numpy.solve, np.linalg.solve, (a, b), tile)


def inv(a: AnyOperand, *, tile: int | None = None) -> Any:
    """The inverse, as `numpy.linalg.inv` gives it."""
    return calls.solve(like_numpy.inv, np.linalg.inv, [a], tile)


def det(a: AnyOperand, *, tile: int | None = None) -> Any:
    """The determinant, as `numpy.linalg.det` gives it."""
    return calls.solve(like_numpy.det, np.linalg.det, [a], tile)


def slogdet(a: AnyOperand, *, tile: int | None = None) -> Any:
    """The determinant's sign and logarithm, as `numpy.linalg.slogdet` gives them."""
    return calls.solve(like_numpy.slogdet, np.linalg.slogdet, [a], tile)


def qr(a: AnyOperand, mode: str = "reduced", *, tile: int | None = None) -> Any:
    """Q and R, as `numpy.linalg.qr` gives them, with the same signs."""
    library: Any = np.linalg.qr
    return calls.solve(partial(like_numpy.qr, mode=mode), partial(library, mode=mode), [a], tile)


def lstsq(
    a: AnyOperand, b: AnyOperand, rcond: float | None = None, *, tile: int | None = None
) -> Any:
    """The solution, residuals, rank and singular values, as `numpy.linalg.lstsq` gives them."""
    library = partial(np.linalg.lstsq, rcond=rcond)
    return calls.solve(partial(like_numpy.lstsq, rcond=rcond), library, (a, b), tile)


def solve_triangular(
    a: AnyOperand,
    b: AnyOperand,
    trans: Trans = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    tile: int | None = None,
) -> Any:
    """Solve with one triangle of `a`, as `scipy.linalg.solve_triangular` does."""
    describe = partial(
        like_scipy.solve_triangular,
        trans=trans,
        lower=bool(lower),
        unit=bool(unit_diagonal),
        check_finite=bool(check_finite),
    )
    return calls.solve(describe, None, (a, b), tile)


def cho_solve(
    c_and_lower: tuple[AnyOperand, bool],
    b: AnyOperand,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    tile: int | None = None,
) -> Any:
    """Solve with a Cholesky factor, as `scipy.linalg.cho_solve` does."""
    factor, lower = c_and_lower
    describe = partial(like_scipy.cho_solve, lower=bool(lower), check_finite=bool(check_finite))
    return calls.solve(describe, None, (factor, b), tile)


def lu_factor(
    a: AnyOperand, overwrite_a: bool = False, check_finite: bool = True, *, tile: int | None = None
) -> tuple[Any, Any]:
    """The factors and the pivots, as `scipy.linalg.lu_factor` gives them."""
    describe = partial(like_scipy.lu_factor, check_finite=bool(check_finite))
    factors, pivots = calls.solve(describe, None, [a], tile)
    return factors, pivots


def lu_solve(
    lu_and_piv: tuple[AnyOperand, Operand],
    b: AnyOperand,
    trans: Trans = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    tile: int | None = None,
) -> Any:
    """Solve with the result of `lu_factor`, as `scipy.linalg.lu_solve` does."""
    factors, pivots = lu_and_piv
    describe = partial(like_scipy.lu_solve, trans=trans, check_finite=bool(check_finite))
    return calls.solve(describe, None, (factors, b, pivots), tile)
