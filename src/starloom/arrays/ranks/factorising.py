"""`numpy.linalg` for split matrices. Their rows are dealt out as tiles, for `sl.linalg`."""

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from starloom._core import arrays as native
from starloom.api import default_run
from starloom.api.runtime import Runtime
from starloom.arrays.forms.basics import as_array, empty, is_lazy
from starloom.arrays.ranks.job import job, meet, showing_mpi4py
from starloom.arrays.ranks.parts import Rows
from starloom.data.arguments.wrappers import local, opaque
from starloom.data.modes import In, Out
from starloom.data.tiled import TiledArray
from starloom.devices.discovery import no_devices
from starloom.linalg import calls, like_numpy
from starloom.linalg.algorithms.householder import OutOfRangeError
from starloom.runtime.registry import active_run
from starloom.tasks.decorator import task

_LEAST_SIZE = 4  # times the smallest split array. Gathering a smaller matrix is quicker.


@task(name="deal", threads=1)
def _fill(tile: Out, rounds: list[NDArray[Any]], at: tuple[Any, ...]) -> None:
    tile[...] = rounds[0][at]


@task(name="collect", threads=1, repeatable=False)
def _read(tile: In, rounds: list[NDArray[Any]], at: tuple[Any, ...]) -> None:
    rounds[0][at] = tile


class _Dealt:
    """A vector or matrix whose bands of rows go to the ranks in turn, as a TiledArray's do."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, band: int) -> None:
        self._band, self._round = band, band * job.size
        self._rows = Rows((job.size, math.ceil(shape[0] / self._round), band, *shape[1:]), dtype)

    def pairs(self, array: Any) -> list[tuple[Any, Any]]:
        """Views of the array, each with the view of this that has the same elements."""
        own, (rounds, rest) = self._rows.array, divmod(len(array), self._round)
        whole = array[: len(array) - rest].reshape(rounds, job.size, self._band, *array.shape[1:])
        starts = range(len(array) - rest, len(array), self._band)
        bands = [array[start : start + self._band] for start in starts]
        pairs = [(band, own[rank, rounds, : len(band)]) for rank, band in enumerate(bands)]
        # An assignment of no elements would be NumPy's to do, and so would gather the rows.
        return [*pairs, (whole.swapaxes(0, 1), own[:, :rounds])] if rounds else pairs

    def lend(self, writes: bool) -> Any:
        return local(opaque([self._rows.own(writes)[0]]))

    @staticmethod
    def place_of(tiled: TiledArray, index: tuple[int, ...]) -> tuple[Any, ...]:
        rows, *columns = tiled.slices(*index)
        return index[0] // job.size, slice(rows.stop - rows.start), *columns


def solve(name: str, operands: tuple[Any, ...], rest: tuple[Any, ...], options: Any) -> Any:
    def describe(*given: Any) -> Any:
        return getattr(like_numpy, name)(*given, *rest, **options)

    if active_run() or operands[0].size < _LEAST_SIZE * native.smallest_split():
        return NotImplemented
    arrays = [*map(as_array, operands)]
    if not all(is_lazy(each) and each.size and each.ndim < 3 for each in arrays):
        return NotImplemented
    try:
        if describe(*arrays) is None:
            return NotImplemented
    except (TypeError, ValueError):  # NumPy's own code raises it, in its own words
        return NotImplemented
    try:
        return _by_tiles(name, describe, arrays)
    except OutOfRangeError:
        return NotImplemented


def _by_tiles(name: str, describe: Callable[..., Any], arrays: list[Any]) -> Any:
    band = max(min(2 * math.isqrt(native.tile_size()), len(arrays[0]) // (2 * job.size)), 1)
    dealt = [_Dealt(each.shape, each.dtype, band) for each in arrays]
    for array, rows in zip(arrays, dealt, strict=True):
        for source, target in rows.pairs(array):
            target[...] = source
    lent = [rows.lend(writes=False) for rows in dealt]
    meet(name)  # no halo is under way while the tasks run

    with (
        showing_mpi4py(),
        Runtime(default_run.cpus(), devices=no_devices(), comm=job.comm, trace=None) as runtime,
    ):
        tiled = [TiledArray(a.shape, band, a.dtype, (job.size, 1)[: a.ndim]) for a in arrays]
        for matrix, rounds in zip(tiled, lent, strict=True):
            for index in matrix.indices():
                _fill(matrix[index], rounds, _Dealt.place_of(matrix, index))
        runtime.wait()
        del dealt, lent, rows, target
        result = calls.solve(describe, None, tiled, None)
        results = result if isinstance(result, tuple) else (result,)
        collected = [_collect(each) if type(each) is TiledArray else None for each in results]

    finished = [
        _joined(each, rows) if rows else native.adopt(each)
        for each, rows in zip(results, collected, strict=True)
    ]
    if results is not result:
        return finished[0]
    return tuple(finished) if type(result) is tuple else type(result)(*finished)


def _collect(matrix: TiledArray) -> _Dealt:
    rows = _Dealt(matrix.shape, matrix.dtype, matrix.tile[0])
    rounds = rows.lend(writes=True)
    for index in matrix.indices():
        _read(matrix[index], rounds, _Dealt.place_of(matrix, index))
    return rows


def _joined(matrix: TiledArray, rows: _Dealt) -> Any:
    array = empty(matrix.shape, matrix.dtype)
    for target, source in rows.pairs(array):
        target[...] = source
    return array
