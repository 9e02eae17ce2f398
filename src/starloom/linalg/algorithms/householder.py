"""The QR factorisation by Householder's reflections, and least squares.

A tall matrix is reduced by a tree: each band of rows becomes a triangle, and the stacked triangles
are a less tall matrix. The first n rows join the stack as they are. Householder's choice of signs
depends on the other rows only through their inner products, so Q and R get LAPACK's signs.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.linalg import tiling
from starloom.linalg.tiling import Tiling
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import DType, Workspace

Array = NDArray[Any]

_BANDS_PER_WORKER = 3  # in memory at once, if their reflections are not kept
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


# Of the tree: its rows, the rows of its triangle in the stack, and what made that.
_Leaf = tuple[slice, slice, _Reflections]


class _Level(NamedTuple):
    height: int  # of a band
    leaves: list[_Leaf]


def qr(work: Workspace, a: Matrix, *targets: Matrix, dtype: DType) -> None:
    """The targets are Q and R, or R alone. Q may have more columns than `a`."""
    n, wanted, levels = a.shape[1], targets[0].shape[1], []
    while wanted <= n and (height := tiling.band(work.tiling(n, dtype), *a.shape)):
        a, leaves = _reduce_bands(work, a, height, dtype, keeps=len(targets) > 1)
        levels.append(_Level(height, list(leaves)))
    with work.working_on(targets[-1], dtype) as r:
        root = _reduce_whole(work, a if levels else work.copied(a, dtype), r)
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
    unmatched = []  # for each level, the part of `b` that no solution can match
    while height := tiling.band(work.tiling(n, dtype), *a.shape):
        a, leaves = _reduce_bands(work, a, height, dtype, keeps=False)
        work.copy(b, c := work.empty(b.shape[0], columns, dtype, height))
        b = work.empty(a.shape[0], columns, dtype)
        work.copy(c[:n, :], b[:n, :])
        for own, stacked, reflections in leaves:
            reflections.apply(work, part := c[own, :], True)
            work.copy(kept := part[: stacked.stop - stacked.start, :], b[stacked, :])
            work.clear(kept)
        unmatched.append(c[n:, :])
    r = work.whole(n, n, dtype)
    root = _reduce_whole(work, a if unmatched else work.copied(a, dtype), r)
    root.apply(work, c := work.copied(b, dtype), True)
    work.copy(c[:n, :], b := work.whole(n, columns, dtype))
    unmatched.append(c[n:, :])
    squares = work.whole(len(unmatched), columns, np.finfo(dtype).dtype)
    for step, rest in enumerate(unmatched):
        _add_up_squares(work, rest, squares[step : step + 1, :])
    solved = [work.whole(target.shape[0], target.shape[1], target.dtype) for target in targets]
    finish = partial(_solve_triangle, rcond=rcond)
    work.apply("lstsq of a triangle", finish, (r, b, squares), solved, threads=None)
    for source, target in zip(solved, targets, strict=True):
        work.copy(source, target)


def _reduce_bands(
    work: Workspace, a: Matrix, height: int, dtype: DType, keeps: bool
) -> tuple[Matrix, Iterator[_Leaf]]:
    """One level of the tree: the stack, and its leaves, each of which is reduced when it is drawn.

    Without `keeps`, a later leaf may overwrite the reflections of one that has been drawn.
    """
    (m, n), usual = a.shape, work.tiling(a.shape[1], dtype)
    bands, t = blocks(n, m, height), tiling.for_leaf(usual, n)
    rows = m if keeps or not usual.is_free else _BANDS_PER_WORKER * max(work.call.cpus, 1) * height
    v = work.empty(min(rows, m), n, dtype, height)
    # Each leaf's triangles, and its R, are on the rank that has its rows.
    spare = 2 * t.size + n
    extras = work.empty(spare * -(-v.shape[0] // height), n, dtype, spare)
    stack = work.empty(n + sum(min(i.stop - i.start, n) for i in bands), n, dtype)
    work.copy(a[:n, :], stack[:n, :])

    def leaves() -> Iterator[_Leaf]:
        for index, own in enumerate(bands):
            top, first, count = (index + 1) * n, own.start % rows, own.stop - own.start
            slot, kept = first // height, min(count, n)
            extra = extras[slot * spare : (slot + 1) * spare, :]
            triangle = extra[spare - n : spare - n + kept, :]
            work.copy(a[own, :], band := v[first : first + count, :])
            reflections = _factorise(work, band, triangle, extra, t)
            work.copy(triangle, stack[top : top + kept, :])
            yield own, slice(top, top + kept), reflections

    return stack, leaves()


def _reduce_whole(work: Workspace, a: Matrix, r: Matrix) -> _Reflections:
    """It overwrites `a`."""
    m, n = a.shape
    t = tiling.for_panels(work.call, work.tiling(min(m, n), a.dtype), m, n, min(m, n))
    return _factorise(work, a, r, work.empty(2 * t.size, n, a.dtype), t)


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
