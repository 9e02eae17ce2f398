"""Lets a distributed form work on this rank's part of an array, with NumPy's own code."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom._core import arrays as native
from starloom.arrays.forms.basics import is_integer


def large_shape(size: object) -> tuple[int, ...] | None:
    """None unless it is the shape of an array that is large enough to split."""
    lengths: Any = size if type(size) in (tuple, list) else (size,)
    if not all(is_integer(length) and length > 0 for length in lengths):
        return None
    shape = tuple(map(int, lengths))
    return shape if math.prod(shape) >= native.smallest_split() else None


class Rows:
    """A new array in C's order, split along its first axis by that axis's length alone."""

    def __init__(self, shape: Sequence[int], dtype: object, values: Any = None) -> None:
        # A first axis of length 1 would be passed over.
        self._whole = native.split_empty((max(shape[0], 2), *shape[1:]), dtype, True)
        self.array = self._whole if shape[0] > 1 else self._whole[:1]
        if values is not None:
            self.array[...] = values.astype(dtype, copy=False)  # a cast may be NumPy's to do

    def own(self, writes: bool = False) -> NDArray[Any]:
        """It is valid until the array is next used."""
        part = native.own_part(self._whole, writes)
        assert part
        plain: NDArray[Any] = part[0][: len(self.array)][part[2] : part[3]]
        return plain


class Runs:
    """The runs of an array's elements, in C's order, that this rank owns."""

    def __init__(self, array: Any, writes: bool) -> None:
        """It takes a copy of an array that is only read, if that is not split in this way."""
        if not (part := array.flags.c_contiguous and native.own_part(array, writes)):
            assert not writes
            copy = native.split_empty([max(array.size, 2)], array.dtype, True)
            copy[: array.size] = array.ravel()
            part = native.own_part(copy, writes)
            assert part
            array, part = copy, (part[0][: array.size], *part[1:])
        assert part
        self._array, self._part = array, part

    def __iter__(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each with the position of its first element."""
        plain, axis, begin, end, _ = self._part
        row = math.prod(plain.shape[axis + 1 :])
        for index, plane in enumerate(plain.reshape(-1, plain.shape[axis] * row)):
            if begin < end:
                yield index * len(plane) + begin * row, plane[begin * row : end * row]

    def in_pieces(self, most: int) -> Iterator[tuple[int, NDArray[Any]]]:
        for start, run in self:
            for at in range(0, len(run), most):
                yield start + at, run[at : at + most]


def as_bytes(run: NDArray[Any]) -> memoryview:
    return run.view(np.uint8).data
