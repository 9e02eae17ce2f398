"""The algorithms, as sequential loops over tiles. They submit tasks and do not wait."""

from typing import Any

from numpy.typing import NDArray

from starloom.linalg.kernels import clear, copy, gemm, potrf, syrk, trsm
from starloom.runtime import Future

Matrix = NDArray[Any]


def blocks(size: int, tile: int) -> list[slice]:
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def copy_rows(source: Matrix, target: Matrix, tile: int, lower_only: bool = False) -> None:
    for i in blocks(len(source), tile):
        columns = slice(i.stop if lower_only else None)
        copy(source[i, columns], target[i, columns])


def factorise(a: Matrix, tile: int) -> list[Future[None]]:
    """Replace the lower triangle by its Cholesky factor. Returns the tasks that can fail."""
    cuts = blocks(len(a), tile)
    tiles = [[a[i, j] for j in cuts[: row + 1]] for row, i in enumerate(cuts)]
    pivots = []
    for k in range(len(cuts)):
        pivots.append(potrf(tiles[k][k], cuts[k].start))
        for i in range(k + 1, len(cuts)):
            trsm(tiles[k][k], tiles[i][k].T, True)
        for j in range(k + 1, len(cuts)):
            syrk(tiles[j][k], tiles[j][j])
            for i in range(j + 1, len(cuts)):
                gemm(-1.0, tiles[i][k], tiles[j][k].T, 1.0, tiles[i][j])
    return pivots


def clear_upper_tiles(a: Matrix, tile: int) -> None:
    for i in blocks(len(a), tile)[:-1]:
        clear(a[i, i.stop :])


def substitute(t: Matrix, b: Matrix, tile: int, lower: bool) -> None:
    """Replace b by inverse(t) @ b, for a triangular t."""
    cuts = blocks(len(t), tile)[:: 1 if lower else -1]
    for j in blocks(b.shape[1], tile):
        for step, k in enumerate(cuts):
            trsm(t[k, k], b[k, j], lower)
            for i in cuts[step + 1 :]:
                gemm(-1.0, t[i, k], b[k, j], 1.0, b[i, j])


def multiply(a: Matrix, b: Matrix, c: Matrix, tile: int) -> None:
    """Set c to a @ b."""
    for i in blocks(c.shape[0], tile):
        for j in blocks(c.shape[1], tile):
            gemm(1.0, a[i], b[:, j], 0.0, c[i, j])
