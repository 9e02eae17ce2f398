"""The algorithms on tiled matrices, whose tiles may be on many ranks.

Both add one column of tiles' worth of terms to the whole result before the next. So a rank needs
the copies that it receives for a short while only, and a bounded cache holds them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from starloom._core import Future
from starloom.api.private_runs import routine
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray, tiles_of
from starloom.linalg import tiling
from starloom.linalg.kernels import check_pivots, clear, copy, kernels_on, product_kernel
from starloom.linalg.operands import factor_dtype, product_dtypes
from starloom.mpi.copying import simulating
from starloom.mpi.scattering import active_cluster
from starloom.runtime.registry import active_run
from starloom.signals import interruptible, shielded_contextmanager


class _Work(NamedTuple):
    kinds: tuple[str, ...]  # of device, for the kernels
    written: list[Data]  # what to wait for
    can_fail: list[Future[None]]  # the tasks whose failure explains a bad result


def cholesky(a: TiledArray, tile: int | None, overwrite: bool) -> TiledArray:
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise LinAlgError(f"expected a square matrix, not one of shape {a.shape}")
    if a.tile[0] != a.tile[1]:
        raise ValueError(f"cholesky needs square tiles, not {a.tile}")
    _require_own_tile(a, tile)
    dtype = factor_dtype("cholesky of a TiledArray", a)
    if overwrite and a.dtype != dtype:
        raise TypeError(f"overwrite=True needs tiles of float32 or float64, not {a.dtype}")
    factor = a if overwrite else TiledArray(a.shape, a.tile, dtype, a.grid)
    with _computing(factor) as work:
        if not overwrite:
            for i, j in a.indices():
                if j <= i:
                    copy(a[i, j], factor[i, j])
        _factorise(factor, work)
        # Nothing waits for these, so they can fill the gaps when workers run short of other tasks.
        clear_later = clear.options(priority=-1)
        for i, j in a.indices():
            if j > i:
                clear_later(factor[i, j])
    return factor


def _factorise(a: TiledArray, work: _Work) -> None:
    """Replace the lower triangle by its Cholesky factor."""
    count = a.tiles[0]
    rows = [[a[i, j] for j in range(i + 1)] for i in range(count)]
    # The next column to be factorised goes first, so that the other ranks get it in good time.
    by_column = [kernels_on(*work.kinds, priority=count - j) for j in range(count)]
    checked = None  # each pivot follows the check of the last, so a bad matrix is one failure
    for k in range(count):
        pivot, first_row = rows[k][k], k * a.tile[0]
        potrf = kernels_on(*work.kinds, priority=count - k, after=checked).potrf
        work.can_fail.append(potrf(pivot, first_row))
        if not simulating():
            work.written.append(passed := Data((), np.dtype(bool), pivot.owner))
            checked = check_pivots.options(priority=count - k)(pivot, first_row, passed)
            work.can_fail.append(checked)
        for row in rows[k + 1 :]:
            by_column[k].trsm(pivot, True, row[k], False)
        for j in range(k + 1, count):
            _, _, syrk, gemm = by_column[j]
            right = rows[j][k]
            syrk(right, rows[j][j])
            for row in rows[j + 1 :]:
                gemm(-1.0, row[k], False, right, True, row[j])


def matmul(a: TiledArray, b: TiledArray, tile: int | None) -> TiledArray:
    if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[0]:
        raise ValueError(f"can't multiply shapes {a.shape} and {b.shape}")
    if min(a.tile[1], a.shape[1]) != min(b.tile[0], b.shape[0]):
        raise ValueError(f"tiles of {a.tile} and {b.tile} don't match along the inner dimension")
    _require_own_tile(a, tile)
    result_dtype, dtype = product_dtypes(a.dtype, b.dtype)
    layout = (a.shape[0], b.shape[1]), (a.tile[0], b.tile[1])
    product = TiledArray(*layout, result_dtype, a.grid)
    sums = product if dtype == result_dtype else TiledArray(*layout, dtype, a.grid)
    with _computing(product) as work:
        add_product = product_kernel(dtype, work.kinds)
        for index in sums.indices():
            clear(sums[index])
        for k in range(a.tiles[1]):
            left = [_converted(a[i, k], dtype) for i in range(a.tiles[0])]
            right = [_converted(b[k, j], dtype) for j in range(b.tiles[1])]
            for i, j in sums.indices():
                add_product(left[i], right[j], sums[i, j])
        if sums is not product:
            for index in sums.indices():
                copy(sums[index], product[index])
    return product


@shielded_contextmanager
def _computing(result: TiledArray) -> Iterator[_Work]:
    """Waits for the result, and raises on every rank if it is not good."""
    with routine() as call:
        cluster = active_cluster()
        first_call = cluster.router.calls + 1 if cluster else 0
        tiles = tiling.choose(call, max(result.tile), max(result.shape), result.dtype.itemsize)
        work = _Work(tiles.kinds, tiles_of(result), [])
        yield work
        if cluster:
            interruptible(cluster.finish_routine)(work.written, first_call)
        elif simulating() and (run := active_run()):
            # Unlike `finish`, this leaves the tiles on their nodes.
            interruptible(run.operations.wait)((work.written,))
        else:
            call.finish(work.written, work.can_fail)


def _converted(tile: Data, dtype: np.dtype[Any]) -> Data:
    if tile.dtype == dtype:
        return tile
    converted = Data(tile.shape, dtype, tile.owner)
    copy(tile, converted)
    return converted


def _require_own_tile(a: TiledArray, tile: int | None) -> None:
    if tile not in (None, a.tile[0]):
        raise ValueError(f"a TiledArray keeps its own tiles of {a.tile}, so leave out tile={tile}")
