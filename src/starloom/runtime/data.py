"""Data that the runtime owns."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from starloom.runtime.errors import AccessError


@final
class Data:
    """An array that tasks use whole. Make one with `sl.empty`; read it with `rt.acquire`."""

    __slots__ = ("__weakref__", "_array", "_dtype", "_reserved", "_shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._shape = shape
        self._dtype = dtype
        self._reserved: NDArray[Any] | None = None
        self._array: NDArray[Any] | None = None  # set once a write has been submitted

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def _reserve(self) -> NDArray[Any]:
        # Only addresses are reserved here. The pages come when, and where, the writer runs.
        if self._reserved is None:
            self._reserved = np.empty(self._shape, self._dtype)
        return self._reserved

    def _written_array(self) -> NDArray[Any]:
        if self._array is None:
            raise AccessError("this sl.empty data has not been written yet")
        return self._array

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("sl.empty data is read with `with rt.acquire(data, sl.In) as array:`")

    def __repr__(self) -> str:
        return f"<starloom.Data {self._shape} {self._dtype}>"


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: DTypeLike = np.float64,
    owner: int | None = None,
) -> Data:
    """Make data that takes memory from its first write until nothing refers to it.

    `owner` is the rank that holds it; a single process is rank 0.
    """
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative: {sizes}")
    if owner not in (None, 0):
        raise ValueError(f"owner={owner!r} is not a rank of this run, which has only rank 0")
    data = Data(sizes, np.dtype(dtype))
    if data.nbytes > sys.maxsize:
        raise ValueError(f"an array of shape {sizes} is too large to address")
    return data
