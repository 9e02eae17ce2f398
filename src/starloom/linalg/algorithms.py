"""The algorithms, as sequential loops over tiles. They submit tasks and do not wait."""

from typing import Any

from numpy.typing import NDArray

from starloom.linalg.kernels import Kernels, clear, copy
from starloom.runtime import Future

Matrix = NDArray[Any]


def blocks(size: int, tile: int) -> list[slice]:
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def copy_rows(source: Matrix, target: Matrix, tile: int, lower_only: bool = False) -> None:
    for i in blocks(len(source), tile):
        columns = slice(i.stop if lower_only else None)
        copy(source[i, columns], target[i, columns])


def clear_upper_tiles(a: Matrix, tile: int) -> None:
    # Nothing waits for these, so they can fill the gaps when workers run short of other tasks.
    for i in blocks(len(a), tile)[:-1]:
        clear.options(priority=-1)(a[i, i.stop :])


def factorise(a: Matrix, tile: int, kernels: Kernels) -> list[Future[None]]:
    """Replace the lower triangle by its Cholesky factor. Returns the tasks that can fail.

    Finishing one column at a time puts the critical path first, and lets a device that can't hold
    the matrix write each tile back only once.
    """
    potrf, trsm, syrk, gemm = kernels
    cuts = blocks(len(a), tile)
    tiles = [[a[i, j] for j in cuts[: row + 1]] for row, i in enumerate(cuts)]
    pivots = []
    for j in range(len(cuts)):
        below = range(j + 1, len(cuts))
        for k in range(j):
            syrk(tiles[j][k], tiles[j][j])
        pivots.append(potrf(tiles[j][j], cuts[j].start))
        for i in below:
            for k in range(j):
                gemm(-1.0, tiles[i][k], False, tiles[j][k], True, tiles[i][j])
            trsm(tiles[j][j], True, tiles[i][j], False)
    return pivots


def substitute(factor: Matrix, b: Matrix, tile: int, transposed: bool, kernels: Kernels) -> None:
    """Replace b by inverse(factor) @ b, or by inverse(factor.T) @ b."""
    cuts = blocks(len(factor), tile)[:: -1 if transposed else 1]
    for j in blocks(b.shape[1], tile):
        for step, k in enumerate(cuts):
            kernels.trsm(factor[k, k], transposed, b[k, j], True)
            for i in cuts[step + 1 :]:
                t = factor[k, i] if transposed else factor[i, k]
                kernels.gemm(-1.0, t, transposed, b[k, j], False, b[i, j])


def multiply(a: Matrix, b: Matrix, c: Matrix, tile: int, kernels: Kernels) -> None:
    """Add a @ b to c."""
    for i in blocks(c.shape[0], tile):
        for j in blocks(c.shape[1], tile):
            for k in blocks(len(b), tile):
                kernels.gemm(1.0, a[i, k], False, b[k, j], False, c[i, j])
