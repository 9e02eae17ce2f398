"""The problems of the functions that compute in their operands' precision, as SciPy's do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from starloom.data.tiled import TiledArray
from starloom.linalg import algorithms
from starloom.linalg.like_numpy import order, right_hand_sides
from starloom.linalg.problem import Output, Problem
from starloom.linalg.windows import Matrix, Window
from starloom.linalg.workspace import Workspace

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


def cholesky(a: Any, upper: bool, overwrite: bool) -> Problem | None:
    if a.dtype.kind not in "biufc" and not overwrite:
        return None
    n, dtype = order(a), _dtype("cholesky", a)
    if overwrite and a.dtype.kind not in "fc":
        raise TypeError(f"overwrite=True needs a floating-point array, not {a.dtype}")
    algorithm = partial(algorithms.cholesky, dtype=dtype, upper=upper, in_place=overwrite)
    is_stack = a.ndim > 2 and not overwrite and a.dtype.char != "e"
    library = partial(finite_cholesky, upper=upper) if is_stack else None
    outputs = [Output((n, n), dtype)]
    return Problem("cholesky", [a], outputs, n**3 / 3, algorithm, library, overwrites=overwrite)


def finite_cholesky(a: Any, upper: bool) -> Any:
    factor = np.linalg.cholesky(a, upper=upper)
    if not np.isfinite(factor).all():  # as on tiles; what NumPy does depends on its LAPACK
        raise LinAlgError("Matrix is not positive definite: it holds NaN or infinity")
    return factor


def solve_positive_definite(a: Any, b: Any) -> Problem:
    n = order(a)
    columns, x = right_hand_sides(b, n, _dtype('assume_a="pos"', a, b))
    flops = n * n * (n / 3 + 2 * x.matrix[1])
    return Problem("solve, pos", (a, columns), [x], flops, algorithms.solve_positive_definite)


def cho_solve(c: Any, b: Any, lower: bool, check_finite: bool) -> Problem:
    n = order(c)
    columns, x = right_hand_sides(b, n, _dtype("cho_solve", c, b))
    algorithm = _checking(partial(algorithms.cho_solve, lower=lower), 2 * check_finite)
    return Problem("cho_solve", (c, columns), [x], 2 * n * n * x.matrix[1], algorithm)


def solve_triangular(
    a: Any, b: Any, trans: int | str, lower: bool, unit: bool, check_finite: bool
) -> Problem:
    n = order(a)
    columns, x = right_hand_sides(b, n, _dtype("solve_triangular", a, b))
    solve = partial(algorithms.solve_triangular, trans=_trans(trans), lower=lower, unit=unit)
    algorithm = _checking(solve, 2 * check_finite)
    return Problem("solve_triangular", (a, columns), [x], n * n * x.matrix[1], algorithm)


def lu_factor(a: Any, check_finite: bool) -> Problem:
    if a.ndim < 2:
        raise ValueError(f"expected a matrix, not an array of shape {a.shape}")
    shape, steps = a.shape[-2:], min(a.shape[-2:])
    outputs = Output(shape, _dtype("lu_factor", a)), Output((1, steps), algorithms.PIVOT, (steps,))
    flops, algorithm = (
        steps**2 * (max(shape) - steps / 3),
        _checking(algorithms.lu_factor, check_finite),
    )
    return Problem("lu_factor", [a], outputs, flops, algorithm, pack=lambda *both: both)


def lu_solve(lu: Any, b: Any, pivots: Any, trans: int | str, check_finite: bool) -> Problem:
    n = order(lu)
    columns, x = right_hand_sides(b, n, _dtype("lu_solve", lu, b))
    if pivots.shape[-1:] != (n,) or pivots.dtype.kind not in "iu":
        raise ValueError(f"piv must hold {n} integers, not {pivots.dtype} of shape {pivots.shape}")
    row = Window.on(pivots).T if isinstance(pivots, TiledArray) else pivots[..., None, :]
    solve = partial(algorithms.lu_solve, trans=_trans(trans))
    algorithm = _checking(solve, check_finite, first=1)  # as in SciPy, b alone
    return Problem("lu_solve", (lu, columns, row), [x], 2 * n * n * x.matrix[1], algorithm)


def _dtype(function: str, *arrays: Any) -> np.dtype[Any]:
    for array in arrays:
        if array.dtype.char not in "efdFD" and array.dtype.kind not in "biu":
            raise TypeError(f"{function} works in single and double precision, not {array.dtype}")
    return np.result_type(np.float32, *(a.dtype if a.dtype.kind in "fc" else float for a in arrays))


def _trans(trans: int | str) -> int:
    if trans not in _TRANSPOSITIONS:
        raise ValueError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    return _TRANSPOSITIONS[trans]


def _checking(algorithm: Callable[..., None], count: int, first: int = 0) -> Callable[..., None]:
    """Requires that so many of the inputs are finite."""

    def checked(work: Workspace, *matrices: Matrix) -> None:
        for matrix in matrices[first : first + count]:
            work.require(_require_finite, matrix)
        algorithm(work, *matrices)

    return checked


def _require_finite(piece: Any, passed: Any) -> None:
    if not np.isfinite(piece).all():
        raise ValueError("array must not contain infs or NaNs")
    passed[...] = True
