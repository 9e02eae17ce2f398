"""The Cholesky factorisation."""

from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from starloom.linalg import tiling
from starloom.linalg.algorithms.triangles import substitute
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import DType, Workspace
from starloom.mpi.copying import simulating


def cholesky(
    work: Workspace,
    a: Matrix,
    target: Matrix,
    *,
    dtype: DType,
    upper: bool,
    in_place: bool = False,
    passes_nan: bool = False,
) -> None:
    if upper:
        a, target = a.T, target.T
    with work.working_on(target, dtype) as factor:
        size = factorise(work, None if in_place and factor is target else a, factor, passes_nan)
        # Nothing waits for these, so they can fill the gaps when workers run short of other tasks.
        for i in blocks(0, a.shape[0], size):
            work.clear(factor[i, i.stop :], urgency=-1)


def solve_positive_definite(work: Workspace, a: Matrix, b: Matrix, target: Matrix) -> None:
    factor = work.empty_like(a, target.dtype)
    factorise(work, a, factor)
    cho_solve(work, factor, b, target, lower=True)


def cho_solve(work: Workspace, factor: Matrix, b: Matrix, target: Matrix, *, lower: bool) -> None:
    factor = work.usable(factor, target.dtype)
    work.copy(b, target)
    for transposed in (not lower, lower):
        substitute(work, factor, target, lower=lower, transposed=transposed)


def factorise(work: Workspace, source: Matrix | None, a: Matrix, passes_nan: bool = False) -> int:
    """Put the factor of the source, or else of `a`, in the lower tiles. Returns their size."""
    n = a.shape[0]
    t = tiling.for_cholesky(work.call, work.tiling(n, a.dtype), n)
    if source is not None:
        for i in blocks(0, n, t.size):
            work.copy(source[i, : i.stop], a[i, : i.stop])

    def update(j: slice, terms: list[slice], is_last: bool) -> None:
        """Subtract these terms from a column of tiles, and then perhaps finish it."""
        if not any(map(own.column, (j, *terms))):
            return
        # The next column to be finished goes first, so that other ranks get it in good time.
        kernels = work.kernels(a.dtype, t.kinds, urgency=(n - j.start) // t.size + 1)
        pivot, below = a[j, j], blocks(j.stop, n, t.height)
        # The newest column comes apart, so that the rest is off the critical path.
        newest = terms[-1].stop - t.size if terms else 0
        for k in blocks(terms[0].start, newest, t.depth) if terms else ():
            kernels.syrk(-1.0, a[j, k], pivot)
        if terms:
            kernels.syrk(-1.0, a[j, newest : terms[-1].stop], pivot)
        if is_last:
            kernels.potrf(pivot)
        # A fused update can't start before the pivot is done, so short columns would idle workers.
        fused = terms.pop() if is_last and terms and len(below) >= t.fuse_from else None
        rights = [a[j, k] for k in terms]
        for i in below if own.row(j) else filter(own.row, below):
            block = a[i, j]
            for k, right in zip(terms, rights, strict=True):
                kernels.gemm(-1.0, a[i, k], False, right, True, block)
            if fused:
                kernels.gemm_trsm(a[i, fused], a[j, fused], pivot, block)
            elif is_last:
                kernels.trsm(pivot, True, block, False, True, False)

    with work.pruning(a) as (own,):
        for sweep in blocks(0, n, t.sweep):
            for j in blocks(sweep.start, n, t.size):
                terms = blocks(sweep.start, min(j.start, sweep.stop), t.depth)
                update(j, terms, j.start < sweep.stop)
    if not simulating():
        work.check(partial(_require_positive, passes_nan=passes_nan), work.diagonal(a, t.size))
    return t.size


def _require_positive(diagonal: NDArray[Any], passes_nan: bool) -> None:
    """Where LAPACK lets NaN through, so does NumPy."""
    pivots = diagonal[0].real
    bad = np.flatnonzero(pivots == 0 if passes_nan else ~np.isfinite(pivots) | (pivots == 0))
    if bad.size:
        raise LinAlgError(
            f"Matrix is not positive definite: its leading minor of order {bad[0] + 1} "
            "is not positive and finite"
        )
