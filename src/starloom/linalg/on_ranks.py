"""The workspace for TiledArrays, whose tiles may be on many ranks."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.data.arguments.wrappers import opaque
from starloom.data.modes import MODES, In, Out
from starloom.data.owned import Data, array_of
from starloom.data.tiled import TiledArray, tiles_of
from starloom.linalg.kernels import Kernels
from starloom.linalg.problem import Problem
from starloom.linalg.tiling import Tiling
from starloom.linalg.windows import Matrix, Window
from starloom.linalg.workspace import DType, OwnLines, Workspace, kernels_for
from starloom.mpi.copying import simulating
from starloom.mpi.pruned import pruning
from starloom.mpi.scattering import active_cluster
from starloom.runtime.registry import active_run
from starloom.runtime.routine import Routine
from starloom.signals import interruptible
from starloom.tasks.decorator import task
from starloom.tasks.task import Task

_FEWEST_TO_PRUNE = 4  # with fewer ranks, most calls concern each of them
_FEWEST_CALLS = 1000  # pruning costs three meetings, and the ranks' copies


class OnRanks(Workspace):
    """Matrices come back as TiledArrays like the first operand, and the rest as plain arrays."""

    def __init__(self, call: Routine, problem: Problem) -> None:
        self._problem = problem
        self._inputs = [a if type(a) is Window else Window.on(a) for a in problem.inputs]
        first, last = self._inputs[0], self._inputs[-1]
        (height, depth), width = first.tile, last.tile[1]
        if problem.name != "matmul":
            if height != depth:
                raise ValueError(f"{problem.name} needs square tiles, not {first.tile}")
            width = depth
        elif min(depth, first.shape[1]) != min(last.tile[0], last.shape[0]):
            raise ValueError(
                f"tiles of {first.tile} and {last.tile} don't match along the inner dimension"
            )
        super().__init__(call, depth)
        self._size, self._tile, self._grid = depth, (height, width), (*first.array.grid, 1)[:2]
        self._cluster, self._run = active_cluster(), active_run()
        self._first_call = self._cluster.router.calls + 1 if self._cluster else 0
        self._flags: list[Data] = []

    def solve(self) -> Any:
        problem = self._problem
        if problem.overwrites:
            outputs = self._inputs[:1]
        else:
            outputs = [
                self._tiled(o.matrix, self._tile, o.dtype, self._grid) for o in problem.outputs
            ]
        self._awaited += outputs
        problem.algorithm(self, *self._inputs, *outputs)
        self.finish()
        pairs = zip(outputs, problem.outputs, strict=True)
        return problem.pack(
            *(a.array if o.shape is None else self._read(a).reshape(o.shape) for a, o in pairs)
        )

    def tiling(self, extent: float, dtype: DType) -> Tiling:
        height, width = self._tile
        return super().tiling(extent, dtype)._replace(height=height, width=width, sweep=self._size)

    def kernels(self, dtype: DType, kinds: tuple[str, ...] = ("cpu",), urgency: int = 0) -> Kernels:
        return kernels_for(dtype, kinds, True, urgency)

    def empty(self, rows: int, columns: int, dtype: DType, band: int | None = None) -> Matrix:
        ranks = math.prod(self._grid)
        if band:
            return self._tiled((rows, columns), (band, columns or 1), dtype, (ranks, 1))
        return self._tiled((rows, columns), (rows or 1, self._size), dtype, (1, ranks))

    def empty_like(self, a: Matrix, dtype: DType) -> Matrix:
        return self._tiled(a.shape, a.tile, dtype, self._grid)

    def whole(self, rows: int, columns: int, dtype: DType) -> Matrix:
        self._awaited.append(matrix := self.empty(rows, columns, dtype, band=rows or 1))
        return matrix

    def _tiled(self, *layout: Any) -> Window:
        return Window.on(TiledArray(*layout))

    def suits(self, a: Matrix, dtype: DType, in_columns: bool = False) -> bool:
        return bool(a.dtype == dtype and (a.tile[0] >= a.shape[0] or not in_columns))

    @contextmanager
    def pruning(self, *matrices: Matrix) -> Iterator[list[OwnLines]]:
        """It suits an algorithm in whose steps a rank reads a row and a column of tiles."""
        arrays, cluster = [each.array for each in matrices], self._cluster
        if not (cluster and _are_worth_pruning(arrays, cluster)):
            yield [OwnLines()] * len(matrices)
            return
        with ExitStack() as stack:
            interruptible(stack.enter_context)(pruning(*arrays))
            yield [_own_lines(each, cluster.rank) for each in matrices]
            interruptible(stack.close)()

    def pieces(self, *matrices: Matrix) -> Iterator[tuple[slice, slice]]:
        def cuts(axis: int) -> list[slice]:
            edges = itertools.chain(*(a.edges(axis) for a in matrices))
            ends = sorted({0, matrices[0].shape[axis], *edges})
            return [slice(*pair) for pair in itertools.pairwise(ends)]

        return itertools.product(cuts(0), cuts(1))

    def apply(
        self,
        name: str,
        function: Callable[..., object],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        threads: int | None = 1,
    ) -> None:
        """Its task fails, so that the runtime gives the error to all ranks."""
        data = ([a.data() if type(a) is Window else a for a in each] for each in (inputs, outputs))
        self._applied.append(_calling(name)(opaque(function), *map(tuple, data)))

    def require(self, function: Callable[[Any, Any], None], a: Matrix) -> None:
        for piece in self.pieces(a):
            data = a[piece].data()
            self._flags.append(passed := Data((), np.dtype(bool), getattr(data, "owner", None)))
            self.apply("check", function, [data], [passed])

    def finish(self) -> None:
        written = self._flags + [tile for each in self._awaited for tile in tiles_of(each.array)]
        if self._cluster:
            interruptible(self._cluster.finish_routine)(written, self._first_call)
        elif self._run and simulating():  # this leaves the tiles on their nodes
            interruptible(self._run.operations.wait)((written,))
        else:
            self.call.finish(written, self._applied)
        if not simulating():
            for check, small in self._checks:
                check(self._read(small))

    def _read(self, window: Window) -> NDArray[Any]:
        array, whole = window.array, np.zeros(window.shape, window.dtype)
        if self._run is None:
            for index in array.indices():
                whole[array.slices(*index)] = array_of(array[index])
        elif whole.size and not simulating():
            with self._run.operations.acquire(array, MODES["In"]) as tiles:
                whole[...] = tiles
        return whole


def _are_worth_pruning(arrays: list[TiledArray], cluster: Any) -> bool:
    grid = arrays[0].grid
    if len(grid) != 2 or not _FEWEST_TO_PRUNE <= math.prod(grid) == cluster.size:
        return False
    calls = math.prod(arrays[0].tiles) * arrays[-1].tiles[-1]
    if calls < _FEWEST_CALLS or any(each.grid != grid for each in arrays):
        return False
    line_bytes = max(
        -(-count // ranks) * math.prod(each.tile) * each.dtype.itemsize
        for each in arrays
        for count, ranks in zip(each.tiles, grid, strict=True)
    )
    return bool(interruptible(cluster.can_prune)(math.lcm(*grid) + max(grid), 2 * line_bytes))


def _own_lines(window: Window, rank: int) -> OwnLines:
    order, grid = -1 if window.is_transposed else 1, window.array.grid
    grid, place = grid[::order], divmod(rank, grid[1])[::order]

    def along(axis: int, first: int) -> Callable[[slice], bool]:
        step, ranks, own = window.tile[axis], grid[axis], place[axis]
        return lambda block: (first + block.start) // step % ranks == own

    return OwnLines(along(0, window.rows.start), along(1, window.columns.start))


@cache
def _calling(name: str) -> Task[None]:
    return task(_call, name=name, threads=1)


def _call(function: Callable[..., object], inputs: In, outputs: Out) -> None:
    function(*inputs, *outputs)
