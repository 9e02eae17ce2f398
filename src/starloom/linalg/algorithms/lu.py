"""The LU factorisation with partial pivoting, and what is computed from it."""

import warnings
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from starloom.linalg import tiling
from starloom.linalg.algorithms.triangles import for_right_hand_sides, substitute
from starloom.linalg.callers import depth_of_caller
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import DType, Workspace

Array = NDArray[Any]
PIVOT = np.dtype(np.int32)


def factorise(work: Workspace, a: Matrix, wants_lower: bool = True) -> tuple[Matrix, Matrix]:
    """Replace `a` by its factors. Returns the pivots and the diagonal, each as a row."""
    m, n = a.shape
    t = tiling.for_panels(work.call, work.tiling(max(m, n), a.dtype), m, n, min(m, n))
    panels = blocks(0, min(m, n), t.size)
    pivots = work.empty(1, min(m, n), PIVOT)
    for k in panels:
        below = slice(k.start, m)
        work.kernels(a.dtype, urgency=n - k.start).getrf(a[below, k], pivots[:, k], k.start)
        for j in t.columns_after(k, n):
            kernels = work.kernels(a.dtype, t.kinds, urgency=n - j.start)
            kernels.swap_rows(a[below, j], pivots[:, k], k.start, False)
            kernels.trsm(a[k, k], False, upper := a[k, j], True, True, True)
            for i in blocks(k.stop, m, t.height):
                kernels.gemm(-1.0, a[i, k], False, upper, False, a[i, j])
    for k in panels if wants_lower else ():
        for j in blocks(0, k.start, t.width):
            work.kernels(a.dtype).swap_rows(a[k.start :, j], pivots[:, k], k.start, False)
    return pivots, work.diagonal(a, t.size)


def lu_factor(work: Workspace, a: Matrix, factors: Matrix, pivots: Matrix) -> None:
    with work.working_on(factors, factors.dtype, in_columns=True) as lu:
        work.copy(a, lu)
        found, diagonal = factorise(work, lu)
    work.copy(found, pivots)
    work.check(_warn_if_singular, diagonal)


def lu_solve(
    work: Workspace, lu: Matrix, b: Matrix, pivots: Matrix, target: Matrix, *, trans: int
) -> None:
    work.copy(pivots, joined := work.whole(1, pivots.shape[1], PIVOT))
    work.check(_require_pivots, joined)
    lu, pivots = work.usable(lu, target.dtype), joined
    with work.working_on(target, target.dtype, in_columns=True) as x:
        work.copy(b, x)
        _solve_with_factors(work, lu, pivots, x, trans)


def solve(work: Workspace, a: Matrix, b: Matrix | None, target: Matrix, *, dtype: DType) -> None:
    """Without b, this gives the inverse."""
    pivots, diagonal = factorise(work, lu := work.copied(a, dtype))
    work.check(_require_regular, diagonal)
    with work.working_on(target, dtype, in_columns=True) as x:
        if b is None:
            work.set_identity(x)
        else:
            work.copy(b, x)
        _solve_with_factors(work, lu, pivots, x)


def inv(work: Workspace, a: Matrix, target: Matrix, *, dtype: DType) -> None:
    solve(work, a, None, target, dtype=dtype)


def solve_small_stack(work: Workspace, a: Array, *rest: Array) -> None:
    """The rest are the right-hand sides, unless it inverts, and the target."""
    are_regular = work.whole(1, 1, np.dtype(bool))
    work.kernels(a.dtype).gesv(a, rest[0] if len(rest) > 1 else None, rest[-1], are_regular)
    work.check(_require_regular, are_regular)


def determinant(work: Workspace, a: Matrix, *targets: Matrix, dtype: DType) -> None:
    """One target gets the determinant, and two get its sign and its logarithm."""
    pivots, diagonal = factorise(work, work.copied(a, dtype), wants_lower=False)
    work.copy(pivots, joined := work.whole(1, a.shape[0], PIVOT))
    work.apply("determinant", _determinant, (joined, diagonal), targets)


def _solve_with_factors(
    work: Workspace, lu: Matrix, pivots: Matrix, x: Matrix, trans: int = 0
) -> None:
    t, swap_rows = for_right_hand_sides(work, x), work.kernels(x.dtype).swap_rows

    def swap(backwards: bool) -> None:
        for k in blocks(0, x.shape[0], t.size)[:: -1 if backwards else 1]:
            for j in blocks(0, x.shape[1], t.width):
                swap_rows(x[k.start :, j], pivots[:, k], k.start, backwards)

    if not trans:
        swap(backwards=False)
        substitute(work, lu, x, lower=True, unit=True)
        substitute(work, lu, x, lower=False)
    else:
        conjugates = trans == 2
        lu = lu if conjugates else lu.T
        substitute(work, lu, x, lower=not conjugates, transposed=conjugates)
        substitute(work, lu, x, lower=conjugates, transposed=conjugates, unit=True)
        swap(backwards=True)


def _require_pivots(pivots: Array) -> None:
    if ((pivots < np.arange(pivots.size)) | (pivots >= pivots.size)).any():
        raise ValueError("piv is not from lu_factor: each piv[i] must be at least i, and a row")


def _require_regular(diagonal: Array) -> None:
    if not diagonal.all():
        raise LinAlgError("Singular matrix")


def _warn_if_singular(diagonal: Array) -> None:
    if (zeros := np.flatnonzero(diagonal == 0)).size:
        from scipy.linalg import LinAlgWarning

        message = f"Diagonal number {zeros[0] + 1} is exactly zero. Singular matrix."
        warnings.warn(message, LinAlgWarning, stacklevel=depth_of_caller())


def _determinant(pivots: Array, diagonal: Array, *targets: Array) -> None:
    sign: Any = 0
    logarithm = -np.inf
    if diagonal.all():
        swaps, sizes = np.count_nonzero(pivots != np.arange(pivots.size)), np.abs(diagonal)
        signs = diagonal / sizes if diagonal.dtype.kind == "c" else np.where(diagonal < 0, -1, 1)
        sign, logarithm = (-1) ** swaps * np.prod(signs), np.log(sizes).sum()
    values = [sign * np.exp(logarithm)] if len(targets) == 1 else [sign, logarithm]
    for target, value in zip(targets, values, strict=True):
        target[...] = value
