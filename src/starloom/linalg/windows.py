"""Lets an algorithm slice a TiledArray as it slices an ordinary matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from starloom.data.tiled import TiledArray

Matrix = Any  # an ordinary array of two dimensions, or a Window


def blocks(start: int, stop: int, size: int) -> list[slice]:
    """Cuts a range at the multiples of the size."""
    firsts = range(start - start % size, stop, size) if start < stop else ()
    return [slice(max(first, start), min(first + size, stop)) for first in firsts]


@dataclass(slots=True)
class Window:
    """A rectangle of a TiledArray, in which a vector counts as a column."""

    array: TiledArray
    rows: range
    columns: range
    is_transposed: bool = False
    ndim = 2

    @classmethod
    def on(cls, array: TiledArray) -> "Window":
        rows, columns = (*array.shape, 1)[:2]
        return cls(array, range(rows), range(columns))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def tile(self) -> tuple[int, ...]:
        return (*self.array.tile, 1)[:2][:: -1 if self.is_transposed else 1]

    @property
    def T(self) -> "Window":
        return Window(self.array, self.columns, self.rows, not self.is_transposed)

    def __getitem__(self, key: Any) -> Any:
        return Window(self.array, self.rows[key[0]], self.columns[key[1]], self.is_transposed)

    def edges(self, axis: int) -> range:
        """Where a new tile begins along an axis."""
        span, step = self.columns if axis else self.rows, self.tile[axis]
        return range(-span.start % step, len(span), step)

    def data(self) -> Any:
        """What a task takes. The window must lie within one tile."""
        array, rows, columns = self.array, self.rows, self.columns
        if self.is_transposed:
            return self.T.data().T
        if array.ndim == 1:
            i, top = divmod(rows.start, array.tile[0])
            return array[i][top : top + len(rows), None]
        (i, top), (j, left) = (
            divmod(rows.start, array.tile[0]),
            divmod(columns.start, array.tile[1]),
        )
        tile, shape = array[i, j], (len(rows), len(columns))
        if tile.shape != shape:
            tile = tile[top : top + len(rows), left : left + len(columns)]
            assert tile.shape == shape
        return tile
