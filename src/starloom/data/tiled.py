"""`sl.TiledArray`: an array cut into tiles, each of which is an `sl.Data` with an owner."""

from __future__ import annotations

import copy
import itertools
import math
import operator
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from starloom import _core
from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.registry import register
from starloom.data.owned import Data, Family, family_of, real_ranks

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Index = tuple[int, ...]


class TiledArray:
    """An array of `sl.empty` tiles, dealt to a grid of ranks in a block-cyclic layout.

    `tile` is a size, or one for each axis, and the last tile along an axis may be smaller. `a[i,
    j]` is a tile, which starts unwritten. The array has `shape`, `ndim`, `dtype`, `tile`, `grid`
    and `tiles`, which is the number of tiles along each axis.

    On a `grid` of `(p, q)` ranks, the owner of `a[i, j]` is `i % p * q + j % q`, and likewise for
    other numbers of axes. The default grid is the most nearly square one that uses all ranks of the
    open runtime.

    A task, `wait` or `acquire` may take the whole, which counts as taking every tile. A body then
    gets a `TiledArray` whose tiles are arrays, and on a CPU `np.array` joins them. `rt.gather`
    gives a copy as one NumPy array.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        tile: int | Sequence[int],
        dtype: DTypeLike = np.float64,
        grid: Sequence[int] | None = None,
    ) -> None:
        self.ndim = ndim = len(shape) if isinstance(shape, Sized) else 1
        self.shape = _sizes("shape", shape if np.iterable(shape) else [shape], ndim, 0)
        self.tile = _sizes("tile", tile if np.iterable(tile) else [tile] * ndim, ndim, 1)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        ranks, session = real_ranks(), _core.active_session()
        if grid is None:
            grid = _square_grid(ranks or (session.nodes if session else 1), ndim)
        self.grid = _sizes("grid", grid, ndim, 1)
        if ranks and math.prod(self.grid) > ranks:
            raise ValueError(f"a grid of {self.grid} needs more ranks than this run's {ranks}")
        self.tiles = tuple(-(-n // step) for n, step in zip(self.shape, self.tile, strict=True))
        self._made: dict[Index, Any] = {}  # each tile is made at its first use
        self._family = Family()

    def __getitem__(self, index: int | Index) -> Any:
        try:
            return self._made[index]  # type: ignore[index]
        except (KeyError, TypeError):
            position = self._position(index)
        if position not in self._made:
            shape, owner = [], 0
            for at, step, size, ranks in zip(
                position, self.tile, self.shape, self.grid, strict=True
            ):
                shape.append(min(step, size - at * step))
                owner = owner * ranks + at % ranks
            family_of(tile := Data(tuple(shape), self.dtype, owner), self._family, position)
            self._made.setdefault(position, tile)
        return self._made[position]

    def __setitem__(self, index: int | Index, tile: object) -> None:
        """Only so that a body can write `a[i, j] += 1`."""
        if tile is not self[index]:
            raise TypeError("a tile can't be replaced; in a task, write into it: a[i, j][...] = x")

    def slices(self, *index: int) -> tuple[slice, ...]:
        """The part of the whole array that a tile holds."""
        return tuple(
            slice(at * step, min((at + 1) * step, size))
            for at, step, size in zip(self._position(index), self.tile, self.shape, strict=True)
        )

    def indices(self) -> Iterator[Index]:
        """Every tile's index, in C order."""
        return itertools.product(*map(range, self.tiles))

    def own_indices(self) -> Iterator[Index]:
        """The indices of this rank's tiles, in C order. Without MPI, that is all of them."""
        session = _core.active_session()
        if (rank := getattr(session and session.router, "rank", None)) is None:
            return self.indices()
        if rank >= math.prod(self.grid):
            return iter(())
        firsts = map(int, np.unravel_index(rank, self.grid)) if self.ndim else ()
        return itertools.product(*map(range, firsts, self.tiles, self.grid))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Joins the tiles where they are arrays, as in a task or in `rt.acquire`."""
        if any(isinstance(tile, Data) for tile in tiles_of(self)):
            raise TypeError("a TiledArray is read with rt.gather(array), or a tile at a time")
        if copy is False:
            raise ValueError("the tiles of a TiledArray can't be joined without a copy")
        whole = np.empty(self.shape, self.dtype if dtype is None else dtype)
        for index in self.indices():
            whole[self.slices(*index)] = self[index]
        return whole

    def __iter__(self) -> NoReturn:
        raise TypeError("a TiledArray is not iterable; use `for index in array.indices()`")

    def __repr__(self) -> str:
        return (
            f"<starloom.TiledArray {self.shape} {self.dtype}, tile {self.tile}, grid {self.grid}>"
        )

    def _position(self, index: Any) -> Index:
        position = _integers("a tile's index", index if np.iterable(index) else [index], self.ndim)
        pairs = list(zip(position, self.tiles, strict=True))
        if not all(-count <= at < count for at, count in pairs):
            raise IndexError(f"there is no tile {position} in an array of {self.tiles} tiles")
        return tuple(at % count for at, count in pairs)


def tiles_of(array: TiledArray) -> list[Any]:
    return [array[index] for index in array.indices()]


def family_of_tiles(array: TiledArray) -> Family:
    return array._family


def _with_tiles(array: TiledArray, tiles: Sequence[Any]) -> TiledArray:
    rebuilt = copy.copy(array)
    rebuilt._made = dict(zip(array.indices(), tiles, strict=True))
    return rebuilt


# It is opened as a tuple of its tiles would be.
register(TiledArray, Rule(Kind.CUSTOM, tiles_of, _with_tiles, is_container=True))


def _integers(name: str, values: Any, count: int) -> Index:
    with suppress(TypeError):
        if len(integers := tuple(map(operator.index, values))) == count:
            return integers
    raise TypeError(f"{name} must be {count} integer(s), one for each axis, not {values!r}")


def _sizes(name: str, values: Any, count: int, least: int) -> Index:
    sizes = _integers(name, values, count)
    if any(size < least for size in sizes):
        raise ValueError(f"{name} must be at least {least} each way, not {sizes}")
    return sizes


def _square_grid(ranks: int, ndim: int) -> Index:
    if ndim == 0:
        return ()
    first = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n**ndim <= ranks)
    return first, *_square_grid(ranks // first, ndim - 1)
