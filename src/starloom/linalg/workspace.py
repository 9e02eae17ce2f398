"""Where one call keeps its matrices, and how it ends. The algorithms see nothing else."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom._core import Future
from starloom._core import arrays as native
from starloom.data import pool
from starloom.data.arguments.wrappers import opaque
from starloom.data.modes import In, InOut
from starloom.linalg import tiling
from starloom.linalg.kernels import Kernels
from starloom.linalg.tiling import Tiling
from starloom.linalg.windows import Matrix, Window, blocks
from starloom.mpi.copying import simulating
from starloom.runtime.routine import Routine
from starloom.tasks.decorator import task
from starloom.tasks.task import Task

DType = np.dtype[Any]

_BLAS_INT_MAX = 2**31 - 1
_COPIED_AT_ONCE = 1 << 18  # elements
_CACHE_LINE = 64


class OwnLines(NamedTuple):
    """Say whether a block of a matrix's rows, or of its columns, has any of this rank's tiles."""

    row: Callable[[slice], bool] = lambda _: True
    column: Callable[[slice], bool] = lambda _: True


class Workspace:
    """For ordinary arrays. The call returns when its results are finished."""

    def __init__(self, call: Routine, tile: int | None, gives_lazy: bool = False) -> None:
        self.call, self.tile, self._gives_lazy = call, tile, gives_lazy
        self._awaited: list[Any] = []  # all that a task writes, but for the largest temporaries
        self._checks: list[tuple[Callable[[NDArray[Any]], None], Matrix]] = []
        self._applied: list[Future[Exception | None]] = []

    def tiling(self, extent: float, dtype: DType) -> Tiling:
        return tiling.choose(self.call, self.tile, extent, dtype.itemsize)

    def kernels(self, dtype: DType, kinds: tuple[str, ...] = ("cpu",), urgency: int = 0) -> Kernels:
        """Urgency is for ranks, since one process finds its own critical path."""
        return kernels_for(dtype, kinds, False, min(urgency, 0))

    def take(self, array: Any) -> Matrix:
        return self.call.take(array)

    def output(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """An array to return. Write it through `take`."""
        self._awaited.append(array := np.empty(shape, dtype))
        return array

    def overwrite(self, array: Any) -> None:
        self._awaited.append(array)

    def empty(self, rows: int, columns: int, dtype: DType, band: int | None = None) -> Matrix:
        """A task may take any part of one column of tiles, or else of one `band` of rows."""
        line = max(_CACHE_LINE // dtype.itemsize, 1)
        # Rows that are a power of two apart would compete for the same sets of the cache.
        pitch = (-(-columns // line) | 1) * line if columns >= 64 and rows > 1 else columns
        return self._allocate((rows, pitch), dtype)[:, :columns]

    def empty_like(self, a: Matrix, dtype: DType) -> Matrix:
        return self.empty(a.shape[0], a.shape[1], dtype)

    def whole(self, rows: int, columns: int, dtype: DType) -> Matrix:
        """A task may take all of it."""
        self._awaited.append(array := self.empty(rows, columns, dtype))
        return array

    def _allocate(self, shape: tuple[int, int], dtype: DType) -> NDArray[Any]:
        return pool.reserve(shape, dtype)

    def suits(self, a: Matrix, dtype: DType, in_columns: bool = False) -> bool:
        """Whether its tiles are matrices as BLAS knows them: unit stride one way, and a pitch."""
        if a.dtype != dtype or not a.flags.aligned:
            return False
        return any(
            a.strides[inner] == a.itemsize
            and (
                a.shape[1 - inner] == 1
                or a.shape[inner] <= a.strides[1 - inner] // a.itemsize <= _BLAS_INT_MAX
            )
            for inner in (0, 1)
        )

    def usable(self, a: Matrix, dtype: DType) -> Matrix:
        """The matrix, or a copy of it that the kernels can read."""
        if self.suits(a, dtype):
            return a
        self.copy(a, copy := self.empty_like(a, dtype))
        return copy

    def copied(self, a: Matrix, dtype: DType) -> Matrix:
        self.copy(a, copy := self.empty(a.shape[0], a.shape[1], dtype))
        return copy

    @contextmanager
    def working_on(
        self, target: Matrix, dtype: DType, in_columns: bool = False
    ) -> Iterator[Matrix]:
        """The target, or a matrix that suits the kernels and is then copied to it."""
        if self.suits(target, dtype, in_columns):
            yield target
        else:
            rows, columns = target.shape
            matrix = (
                self.empty(rows, columns, dtype) if in_columns else self.empty_like(target, dtype)
            )
            yield matrix
            self.copy(matrix, target)

    @contextmanager
    def pruning(self, *matrices: Matrix) -> Iterator[list[OwnLines]]:
        """In the block, a call may be left out if it has none of this rank's tiles."""
        yield [OwnLines()] * len(matrices)

    def pieces(self, *matrices: Matrix) -> Iterator[tuple[slice, slice]]:
        """Cuts matrices of one shape into pieces that a task can move."""
        rows, columns = matrices[0].shape
        height = self.tile or max(_COPIED_AT_ONCE // max(columns, 1), 16)
        return itertools.product(blocks(0, rows, height), blocks(0, columns, tiling.WHOLE))

    def copy(self, source: Matrix, target: Matrix) -> None:
        kernels = self.kernels(target.dtype)
        is_alike = source.dtype == target.dtype
        is_aligned = all(type(a) is Window or a.flags.aligned for a in (source, target))
        copy = kernels.copy if is_alike and is_aligned else kernels.convert
        for piece in self.pieces(source, target):
            copy(source[piece], target[piece])

    def clear(self, target: Matrix, urgency: int = 0) -> None:
        clear = self.kernels(target.dtype, urgency=urgency).clear
        for piece in self.pieces(target):
            clear(target[piece])

    def set_identity(self, target: Matrix) -> None:
        identity = self.kernels(target.dtype).identity
        for i, j in self.pieces(target):
            identity(target[i, j], target.dtype.char in "fF", i.start, j.start)

    def diagonal(self, a: Matrix, size: int) -> Matrix:
        """As one row."""
        row = self.whole(1, n := min(a.shape), a.dtype)
        for k in blocks(0, n, size):
            self.kernels(a.dtype).diagonal(a[k, k], row[:, k])
        return row

    def apply(
        self,
        name: str,
        function: Callable[..., object],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        threads: int | None = 1,
    ) -> None:
        """A task that calls `function(*inputs, *outputs)`. The call raises what that does."""
        self._applied.append(_applying(name, threads)(opaque(function), (*inputs,), (*outputs,)))

    def require(self, function: Callable[[Any, Any], None], a: Matrix) -> None:
        """The function gets each piece of the matrix, and either raises or fills in a flag."""
        pieces = list(self.pieces(a))
        passed = self.whole(1, len(pieces), np.dtype(bool))
        for at, piece in enumerate(pieces):
            self.apply("check", function, [a[piece]], [passed[:, at : at + 1]])

    def check(self, check: Callable[[NDArray[Any]], None], small: Matrix) -> None:
        """The function sees the finished matrix, and raises if the results are bad."""
        self._checks.append((check, small))

    def finish(self) -> None:
        self.call.finish(self._awaited)
        self._raise_if_bad()

    def result(self, output: Any) -> Any:
        return native.adopt(output) if self._gives_lazy and output.ndim else output

    def _raise_if_bad(self) -> None:
        if simulating():
            return
        for future in self._applied:
            if error := future.result():
                raise error
        for check, small in self._checks:
            check(small)


def share(length: int, work: float, cpus: int) -> list[slice]:
    """Cuts a batch of like problems into as many tasks for each worker as its flops are worth."""
    parts = min(cpus * min(max(math.ceil(work / 5e7 / cpus), 1), 16), length)
    return [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]


def kernels_for(dtype: DType, kinds: tuple[str, ...], on_windows: bool, priority: int) -> Kernels:
    return _cached_kernels(simulating(), dtype, kinds, on_windows, priority)


@lru_cache(1024)
def _cached_kernels(_is_simulated: bool, *settings: Any) -> Kernels:
    return Kernels(*settings)


@cache
def _applying(name: str, threads: int | None) -> Task[Exception | None]:
    return task(_apply, name=name, threads=threads)


def _apply(function: Callable[..., object], inputs: In, outputs: InOut) -> Exception | None:
    """A task that failed would spoil the memory of its outputs for all later work."""
    try:
        function(*inputs, *outputs)
    except Exception as error:
        return error.with_traceback(None)
    return None
