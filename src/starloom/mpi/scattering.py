"""`sl.mpi.scatter`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from starloom.data.arguments.wrappers import Local
from starloom.data.tiled import TiledArray
from starloom.mpi.copying import MemoryTask, assign
from starloom.runtime.registry import active_run
from starloom.runtime.routine import routine_in

if TYPE_CHECKING:
    from starloom.mpi.operations import ClusterOperations

_SCATTER = MemoryTask("scatter", assign)


def scatter(
    array: ArrayLike | None,
    tile: int | Sequence[int],
    grid: Sequence[int] | None = None,
    root: int | None = None,
) -> TiledArray:
    """Copy an array into tiles. The array is the caller's again on return.

    By default every rank has the same array, and each copies its own tiles. With `root`, only that
    rank has it and sends the tiles; the others pass None.
    """
    cluster = active_cluster()
    if cluster and root is not None:
        return _scatter_from(cluster, cluster.require_rank("root", root), array, tile, grid)
    if root not in (None, 0):
        raise ValueError(f"root={root!r} is not a rank of this run, which has only rank 0")
    with without_pruning(), routine_in(active_run()) as call:
        whole = _as_array(array)
        tiled = TiledArray(whole.shape, tile, whole.dtype, grid)
        for index in tiled.indices():
            part = whole[tiled.slices(*index)]
            _SCATTER(Local(part) if isinstance(array, Local) else part, tiled[index])
        call.finish(whole.view())
    if cluster:
        cluster.return_inputs("scatter()", whole)
    return tiled


def _scatter_from(
    cluster: "ClusterOperations", root: int, array: object, tile: Any, grid: Sequence[int] | None
) -> TiledArray:
    whole: Any = None

    def convert() -> None:
        nonlocal whole
        whole = _as_array(array)

    cluster.step("scatter()", root)
    cluster.barrier(convert if cluster.rank == root else None)  # all raise if the root does
    shape, dtype = cluster.allgather(None if whole is None else (whole.shape, whole.dtype))[root]
    tiled = TiledArray(shape, tile, dtype, grid)
    cluster.copy_tiles(tiled, whole, root, gathers=False)
    return tiled


def active_cluster() -> "ClusterOperations | None":
    """For library routines: None unless the open runtime has a communicator."""
    if (run := active_run()) is None or not run.is_distributed:
        return None
    from starloom.mpi.cluster import Cluster  # it needs mpi4py

    cluster = run.find(Cluster)
    return cluster.operations if cluster else None


def without_pruning() -> AbstractContextManager[None]:
    """For a library routine, whose calls all ranks make. They then meet once, and not for each."""
    cluster = active_cluster()
    return cluster.meetings.paused() if cluster else nullcontext()


def _as_array(array: object) -> NDArray[Any]:
    array = array.value if isinstance(array, Local) else array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array can't be used here; fill it first")
    if (whole := np.asarray(array)).ndim == 0:
        raise ValueError(f"scatter() needs an array with at least one axis, not {array!r}")
    return whole
