"""The QR factorisation by Householder's reflections, and least squares.

A tall matrix is reduced by a tree: each band of rows becomes a triangle, and the stacked triangles
are a less tall matrix. The first n rows join the stack as they are. Householder's choice of signs
depends on the other rows only through their inner products, so Q and R get LAPACK's signs.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.linalg import tiling
from starloom.linalg.tiling import Tiling
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import DType, Workspace

Array = NDArray[Any]

_SAFE_SIZES = 1e-280, 1e280  # LAPACK's least squares scale a matrix that is beyond these


class OutOfRangeError(np.linalg.LinAlgError):
    """A least-squares problem holds values that the factorisation can't take unscaled."""


class _Reflections(NamedTuple):
    v: Matrix
    t: Matrix  # a triangle for each panel, side by side
    tiling: Tiling

    def apply(
        self, work: Workspace, c: Matrix, transposed: bool, from_identity: bool = False
    ) -> None:
        t, (m, columns) = self.tiling, c.shape
        reflect = work.kernels(c.dtype, t.kinds).reflect
        for k in blocks(0, min(self.v.shape), t.size)[:: 1 if transposed else -1]:
            below = slice(k.start, m)
            for j in blocks(k.start if from_identity else 0, columns, t.width):
                reflect(self.v[below, k], self.t[: k.stop - k.start, k], transposed, c[below, j])


class _Level(NamedTuple):
    """Of the tree. Each leaf has its rows here, and the rows of its triangle in the stack."""

    height: int  # of a band
    leaves: list[tuple[slice, slice, _Reflections]]


def qr(work: Workspace, a: Matrix, *targets: Matrix, dtype: DType) -> None:
    """The targets are Q and R, or R alone. Q may have more columns than `a`."""
    n, wanted = a.shape[1], targets[0].shape[1]
    with work.working_on(targets[-1], dtype) as r:
        levels, root = _reduce(work, a, r, dtype, by_tree=wanted <= n)
    if len(targets) == 1:
        return
    if not levels:
        with work.working_on(targets[0], dtype, in_columns=True) as q:
            work.set_identity(q)
            root.apply(work, q, False, from_identity=True)
        return
    work.set_identity(stack := work.empty(root.v.shape[0], n, dtype))
    root.apply(work, stack, False, from_identity=True)
    for level in reversed(levels):
        is_in_place = (
            level is levels[0] and type(targets[0]) is np.ndarray and targets[0].dtype == dtype
        )
        rows = level.leaves[-1][0].stop
        q = targets[0] if is_in_place else work.empty(rows, n, dtype, level.height)
        work.copy(stack[:n, :], q[:n, :])
        for own, stacked, reflections in level.leaves:
            part, kept = q[own, :], stacked.stop - stacked.start
            work.copy(stack[stacked, :], part[:kept, :])
            work.clear(part[kept:, :])
            reflections.apply(work, part, False)
        stack = q
    if stack is not targets[0]:
        work.copy(stack, targets[0])


def lstsq(
    work: Workspace, a: Matrix, b: Matrix, *targets: Matrix, dtype: DType, rcond: float
) -> None:
    """The targets are NumPy's four results. `a` must be tall."""
    n, columns = a.shape[1], b.shape[1]
    levels, root = _reduce(work, a, r := work.whole(n, n, dtype), dtype, by_tree=True)
    # A row for each level, with the squares of what no solution can match.
    squares = work.whole(len(levels) + 1, columns, np.finfo(dtype).dtype)
    for step, level in enumerate([*levels, None]):
        c = work.empty(b.shape[0], columns, dtype, level.height if level else None)
        work.copy(b, c)
        if level is None:
            root.apply(work, c, True)
            work.copy(c[:n, :], b := work.whole(n, columns, dtype))
        else:
            b = work.empty(level.leaves[-1][1].stop, columns, dtype)
            work.copy(c[:n, :], b[:n, :])
            for own, stacked, reflections in level.leaves:
                reflections.apply(work, part := c[own, :], True)
                work.copy(kept := part[: stacked.stop - stacked.start, :], b[stacked, :])
                work.clear(kept)
        _add_up_squares(work, c[n:, :], squares[step : step + 1, :])
    solved = [work.whole(target.shape[0], target.shape[1], target.dtype) for target in targets]
    finish = partial(_solve_triangle, rcond=rcond)
    work.apply("lstsq of a triangle", finish, (r, b, squares), solved, threads=None)
    for source, target in zip(solved, targets, strict=True):
        work.copy(source, target)


def _reduce(
    work: Workspace, a: Matrix, r: Matrix, dtype: DType, by_tree: bool
) -> tuple[list[_Level], _Reflections]:
    n, levels = a.shape[1], []
    while by_tree and (height := tiling.band(work.tiling(n, dtype), *a.shape)):
        m = a.shape[0]
        bands = blocks(n, m, height)
        v = work.empty(m, n, dtype, height)
        # Each leaf's triangles, and its R, are on the rank that has its rows.
        t = tiling.for_leaf(work.tiling(n, dtype), n)
        spare = 2 * t.size + n
        extras = work.empty(spare * len(bands), n, dtype, spare)
        stack = work.empty(n + sum(min(i.stop - i.start, n) for i in bands), n, dtype)
        work.copy(a[:n, :], stack[:n, :])
        levels.append(_Level(height, []))
        for index, own in enumerate(bands):
            top, kept = (index + 1) * n, min(own.stop - own.start, n)
            extra = extras[index * spare : (index + 1) * spare, :]
            triangle = extra[spare - n : spare - n + kept, :]
            work.copy(a[own, :], v[own, :])
            reflections = _factorise(work, v[own, :], triangle, extra, t)
            work.copy(triangle, stack[top : top + kept, :])
            levels[-1].leaves.append((own, slice(top, top + kept), reflections))
        a = stack
    m = a.shape[0]
    t = tiling.for_panels(work.call, work.tiling(min(m, n), dtype), m, n, min(m, n))
    v = a if levels else work.copied(a, dtype)
    return levels, _factorise(work, v, r, work.empty(2 * t.size, n, dtype), t)


def _factorise(work: Workspace, a: Matrix, r: Matrix, extra: Matrix, t: Tiling) -> _Reflections:
    """`extra` has two tiles for each column of tiles of `a`."""
    m, n = a.shape
    for k in blocks(0, min(m, n), t.size):
        below, size = slice(k.start, m), k.stop - k.start
        triangle, corner = extra[:size, k], extra[t.size : t.size + size, k]
        work.kernels(a.dtype, urgency=n - k.start).geqrt(a[below, k], corner, triangle)
        for j in t.columns_after(k, n):
            reflect = work.kernels(a.dtype, t.kinds, urgency=n - j.start).reflect
            reflect(a[below, k], triangle, True, a[below, j])
        work.copy(corner, r[k, k])
        work.copy(a[k, k.stop :], r[k, k.stop :])
        work.clear(r[k, : k.start])
    work.clear(r[min(m, n) :, :])
    return _Reflections(a, extra, t)


def _add_up_squares(work: Workspace, c: Matrix, total: Matrix) -> None:
    """Of each column."""
    pieces = list(work.pieces(c))
    rows = {i.start: None for i, _ in pieces}
    index = {start: at for at, start in enumerate(rows)}
    sums = work.whole(len(index), c.shape[1], total.dtype)
    for i, j in pieces:
        at = index[i.start]
        work.apply("squares", _squares, [c[i, j]], [sums[at : at + 1, j]])
    if pieces:
        work.apply("sum", _column_sums, [sums], [total])
    else:
        work.clear(total)


def _squares(c: Array, sums: Array) -> None:
    with np.errstate(all="ignore"):
        _column_sums((c * c.conj()).real, sums)


def _column_sums(values: Array, sums: Array) -> None:
    with np.errstate(all="ignore"):
        sums[...] = values.sum(axis=0)


def _solve_triangle(r: Array, c: Array, squares: Array, *targets: Array, rcond: float) -> None:
    least, most = _SAFE_SIZES
    if not all(size == 0 or least < size < most for size in (abs(r).max(), abs(c).max())):
        raise OutOfRangeError("the problem holds NaN, infinity, or values beyond 1e±280")
    x, _, rank, singular_values = np.linalg.lstsq(r, c, rcond)
    values = x, squares.sum(axis=0), rank, singular_values
    for target, value in zip(targets, values, strict=True):
        target[...] = value
