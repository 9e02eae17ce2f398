"""Matrices whose tiles are spread over the ranks."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from starloom.data.arguments.wrappers import Local
from starloom.data.modes import MODES
from starloom.data.owned import Data
from starloom.mpi.chores import Chore, assign, simulating
from starloom.mpi.internal import internal_task
from starloom.runtime.extension import Run
from starloom.runtime.local import LocalOperations
from starloom.runtime.registry import active_run
from starloom.runtime.routine import routine_in

if TYPE_CHECKING:
    from starloom.mpi.cluster import Cluster

Pair = tuple[int, int]


_COPY = internal_task("copy tile", assign)
_SCATTER = Chore("scatter", assign)


class TiledMatrix:
    """A matrix of `sl.empty` tiles, dealt to a grid of ranks in a 2-D block-cyclic layout.

    `a[i, j]` is a tile, which starts unwritten. The last row and column of tiles may be smaller.
    `grid` is by default the most nearly square one that uses all ranks of the open runtime.
    """

    def __init__(
        self,
        shape: Sequence[int],
        tile: int | Sequence[int],
        dtype: DTypeLike = np.float64,
        grid: Sequence[int] | None = None,
    ) -> None:
        self.shape = _pair("shape", shape, 0)
        self.tile = _pair("tile", tile if np.iterable(tile) else (tile, tile), 1)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        run = active_run()
        ranks = run.resources.ranks if run else 1
        self.grid = _square_grid(ranks) if grid is None else _pair("grid", grid, 1)
        if active_cluster() and math.prod(self.grid) > ranks:
            raise ValueError(f"a grid of {self.grid} needs more ranks than this run's {ranks}")
        self.tiles = (-(-self.shape[0] // self.tile[0]), -(-self.shape[1] // self.tile[1]))
        self._made: dict[Pair, Data] = {}

    def __getitem__(self, index: Pair) -> Data:
        try:
            return self._made[index]
        except (KeyError, TypeError):
            i, j = self._position(index)
        rows, columns = self.slices(i, j)
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        owner = i % self.grid[0] * self.grid[1] + j % self.grid[1]
        return self._made.setdefault((i, j), Data(shape, self.dtype, owner))

    def slices(self, i: int, j: int) -> tuple[slice, slice]:
        """The rows and columns of the whole matrix that a tile holds."""
        rows, columns = (
            slice(at * step, min((at + 1) * step, size))
            for at, step, size in zip(self._position((i, j)), self.tile, self.shape, strict=True)
        )
        return rows, columns

    def indices(self) -> Iterator[Pair]:
        """Every `(i, j)`, row by row."""
        return ((i, j) for i in range(self.tiles[0]) for j in range(self.tiles[1]))

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a TiledMatrix is read with rt.gather(matrix), or a tile at a time")

    def __iter__(self) -> NoReturn:
        raise TypeError("a TiledMatrix is not iterable; use `for i, j in matrix.indices()`")

    def __repr__(self) -> str:
        return (
            f"<starloom.TiledMatrix {self.shape} {self.dtype}, tile {self.tile}, grid {self.grid}>"
        )

    def _position(self, index: Any) -> Pair:
        try:
            i, j = map(operator.index, index)
        except (TypeError, ValueError):
            raise TypeError(f"a tile is named by two integers, as a[i, j], not {index!r}") from None
        if not all(-count <= at < count for at, count in zip((i, j), self.tiles, strict=True)):
            raise IndexError(f"there is no tile {i, j} in a matrix of {self.tiles} tiles")
        return i % self.tiles[0], j % self.tiles[1]

    def _contents(self) -> list[Data]:
        """What stands for it in `rt.wait`."""
        return [self[index] for index in self.indices()]

    def _gather_here(self, run: Run) -> NDArray[Any]:
        if simulating():  # the tiles travel to node 0, and there are no values
            LocalOperations(run).wait_for(self._contents(), MODES["In"])
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        whole = np.empty(self.shape, self.dtype)
        for i, j in self.indices():
            _COPY(self[i, j], whole[self.slices(i, j)])
        LocalOperations(run).wait_for(whole, MODES["InOut"])
        return whole

    def _gather_across(self, cluster: "Cluster", root: int) -> NDArray[Any] | None:
        whole = np.empty(self.shape, self.dtype) if cluster.rank == root else None
        copies = []
        for i, j in self.indices():
            part = None if whole is None else whole[self.slices(i, j)]
            action = cluster.submitter(_COPY, self[i, j], part)
            copies.append(cluster.step("gather()", root, self[i, j], action=action))
        cluster.settle(lambda: [copy.result() for copy in copies if copy is not None])
        return whole


def scatter(
    array: ArrayLike | None,
    tile: int | Sequence[int],
    grid: Sequence[int] | None = None,
    root: int | None = None,
) -> TiledMatrix:
    """Copy a matrix into tiles. The array is the caller's again on return.

    By default every rank has the same array, and each copies its own tiles. With `root`, only that
    rank has it and sends the tiles; the others pass None.
    """
    cluster = active_cluster()
    if cluster and root is not None:
        return _scatter_from(cluster, cluster.require_rank("root", root), array, tile, grid)
    if root not in (None, 0):
        raise ValueError(f"root={root!r} is not a rank of this run, which has only rank 0")
    with routine_in(active_run()) as call:
        whole = _matrix(array)
        tiled = TiledMatrix(whole.shape, tile, whole.dtype, grid)
        for i, j in tiled.indices():
            part = whole[tiled.slices(i, j)]
            _SCATTER(Local(part) if isinstance(array, Local) else part, tiled[i, j])
        call.finish(whole.view())
    if cluster:  # this raises if the ranks' matrices differ
        cluster.return_inputs("scatter()", whole)
    return tiled


def _scatter_from(
    cluster: "Cluster", root: int, array: object, tile: Any, grid: Sequence[int] | None
) -> TiledMatrix:
    whole: Any = None

    def look() -> None:
        nonlocal whole
        whole = _matrix(array)

    cluster.step("scatter()", root)
    cluster.settle(look if cluster.rank == root else None)
    layout = (whole.shape, whole.dtype) if cluster.rank == root else None
    shape, dtype = cluster.exchange(layout)[root]
    tiled = TiledMatrix(shape, tile, dtype, grid)
    copies = []
    for i, j in tiled.indices():
        part = None if whole is None else whole[tiled.slices(i, j)]
        action = cluster.submitter(_COPY, part, tiled[i, j])
        copies.append(cluster.step("scatter()", root, tiled[i, j], MODES["Out"], action))
    cluster.settle(lambda: [copy.result() for copy in copies if copy is not None])
    return tiled


def active_cluster() -> "Cluster | None":
    if (run := active_run()) is None or not run.is_distributed:
        return None
    from starloom.mpi.cluster import Cluster  # it needs mpi4py

    return run.find(Cluster)


def _matrix(array: object) -> NDArray[Any]:
    array = array.value if isinstance(array, Local) else array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array can't be used here; fill it first")
    matrix = np.asarray(array)
    if matrix.ndim != 2:
        what = "None" if array is None else f"an array of shape {matrix.shape}"
        raise ValueError(f"scatter() needs a matrix, not {what}")
    return matrix


def _pair(name: str, value: Any, least: int) -> Pair:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be two integers, not {value!r}") from None
    if min(first, second) < least:
        raise ValueError(f"{name} must be at least {least} each way, not {first, second}")
    return first, second


def _square_grid(ranks: int) -> Pair:
    rows = max(rows for rows in range(1, math.isqrt(ranks) + 1) if ranks % rows == 0)
    return rows, ranks // rows
