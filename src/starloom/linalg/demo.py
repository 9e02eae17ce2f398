"""The program of `starloom demo cholesky`: make a matrix, factorise it, and check the factor."""

import math
import os
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import starloom.linalg as linalg
from starloom.api.private_runs import routine
from starloom.api.runtime import Runtime
from starloom.data.modes import MODES
from starloom.data.owned import array_of
from starloom.data.tiled import TiledArray
from starloom.mpi.launch import load_mpi
from starloom.runtime.stats import Stats
from starloom.tasks.decorator import task

_PROBES = 8


class Outcome(NamedTuple):
    seconds: float
    residual: float  # |A X - L L' X| / |A X| for a few random X, which costs far less than L L'
    stats: Stats


def on_one_process(runtime: Runtime, n: int, tile: int | None, dtype: np.dtype[Any]) -> Outcome:
    _require_memory(n, 2 * n * n * dtype.itemsize, _node_memory())
    a = _tile_of_matrix(n, (0, 0), (n, n), dtype)
    factor = a.copy()
    linalg.cholesky(np.eye(1))  # makes the kernels' tasks before the clock starts
    with runtime:
        start = time.perf_counter()
        linalg.cholesky(factor, tile=tile, overwrite=True)
        seconds = time.perf_counter() - start
    x = _probes(n, dtype)
    return Outcome(seconds, _relative_error(factor @ (factor.T @ x), a @ x), runtime.stats())


def on_ranks(
    runtime: Runtime, comm: Any, n: int, tile: int | None, dtype: np.dtype[Any]
) -> Outcome:
    """No rank holds more than its share. Each checks its own tiles, apart from the runtime."""
    node = comm.Split_type(load_mpi().COMM_TYPE_SHARED)
    memory = min(comm.allgather(_node_memory() // node.size)) * comm.size
    node.Free()
    _require_memory(n, n * n * dtype.itemsize, memory)
    linalg.cholesky(np.eye(1))
    fill = task(_fill, name="make tile", modes={"target": MODES["Out"]})
    with runtime:
        a = TiledArray((n, n), tile or min(comm.allgather(_tile_size(n, dtype, comm.size))), dtype)
        for i, j in a.indices():
            if j <= i:
                fill(a[i, j], n, i, j)
        runtime.wait()
        made = runtime.stats().tasks_by_device["cpu"]
        start = time.perf_counter()
        linalg.cholesky(a, overwrite=True)
        seconds = time.perf_counter() - start

    own = [(i, j) for i, j in a.indices() if a[i, j].owner == comm.rank]
    x = _probes(n, dtype)
    expected, halfway, found = (np.zeros_like(x) for _ in range(3))
    for i, j in own:
        rows, columns = a.slices(i, j)
        expected[rows] += _tile_of_matrix(n, (i, j), a[i, j].shape, dtype) @ x[columns]
        halfway[columns] += array_of(a[i, j]).T @ x[rows]
    halfway = comm.allreduce(halfway)
    for i, j in own:
        rows, columns = a.slices(i, j)
        found[rows] += array_of(a[i, j]) @ halfway[columns]
    residual = _relative_error(comm.allreduce(found), comm.allreduce(expected))
    stats = runtime.stats()
    stats.tasks_by_device["cpu"] -= made
    return Outcome(seconds, residual, stats)


def _tile_size(n: int, dtype: np.dtype[Any], ranks: int) -> int:
    from starloom.linalg import tiling

    with routine() as call:
        return tiling.choose(call, None, n / math.sqrt(ranks), dtype.itemsize).size


def _fill(target: NDArray[Any], n: int, i: int, j: int) -> None:
    target[...] = _tile_of_matrix(n, (i, j), target.shape, target.dtype)


def _tile_of_matrix(
    n: int, index: tuple[int, int], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    i, j = index
    if j > i:
        return _tile_of_matrix(n, (j, i), shape[::-1], dtype).T
    tile: NDArray[Any] = np.random.default_rng(index).random(shape, dtype)
    tile -= 0.5
    if i == j:
        tile = tile + tile.T
        # The eigenvalues of the noise stay within about sqrt(n) of zero. A far heavier diagonal
        # would hide errors in the rest.
        tile[np.diag_indices(len(tile))] += 2 * math.sqrt(n)
    return tile


def _probes(n: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.random.default_rng(1).standard_normal((n, _PROBES), dtype)


def _relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(expected - found) / np.linalg.norm(expected))


def _node_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _require_memory(n: int, needed: int, memory: int) -> None:
    if needed > memory:
        raise MemoryError(
            f"--n {n} needs {needed / 2**30:.1f} GiB, and there are {memory / 2**30:.1f} GiB"
        )
