"""Triangular solves."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from starloom.linalg import tiling
from starloom.linalg.tiling import Tiling
from starloom.linalg.windows import Matrix, blocks
from starloom.linalg.workspace import Workspace


def solve_triangular(
    work: Workspace, a: Matrix, b: Matrix, target: Matrix, *, trans: int, lower: bool, unit: bool
) -> None:
    a = work.usable(a, target.dtype)
    if not unit and b.shape[1]:
        work.check(_require_regular, work.diagonal(a, for_right_hand_sides(work, target).size))
    if trans == 1:
        a, lower = a.T, not lower
    work.copy(b, target)
    substitute(work, a, target, lower=lower, transposed=trans == 2, unit=unit)


def _require_regular(diagonal: NDArray[Any]) -> None:
    if (zeros := np.flatnonzero(diagonal == 0)).size:
        raise LinAlgError(f"singular matrix: resolution failed at diagonal {zeros[0]}")


def for_right_hand_sides(work: Workspace, b: Matrix) -> Tiling:
    n, columns = b.shape
    return tiling.for_panels(work.call, work.tiling(n, b.dtype), n, columns, n)


def substitute(
    work: Workspace,
    triangle: Matrix,
    b: Matrix,
    *,
    lower: bool,
    transposed: bool = False,
    unit: bool = False,
) -> None:
    """Replace b by inverse(triangle) @ b. Transposing also conjugates."""
    t = for_right_hand_sides(work, b)
    kernels = work.kernels(b.dtype, t.kinds)
    n, goes_down = b.shape[0], lower != transposed
    for k in blocks(0, n, t.size)[:: 1 if goes_down else -1]:
        rest = blocks(k.stop, n, t.height) if goes_down else blocks(0, k.start, t.height)[::-1]
        for j in blocks(0, b.shape[1], t.width):
            solved = b[k, j]
            kernels.trsm(triangle[k, k], transposed, solved, True, lower, unit)
            for i in rest:
                factor = triangle[k, i] if transposed else triangle[i, k]
                kernels.gemm(-1.0, factor, transposed, solved, False, b[i, j])
