"""Data that the runtime owns."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from starloom import _core
from starloom.data import pool
from starloom.errors import AccessError

MAX_RANKS = 2**24 - 1


@final
class Data:
    """An array that tasks use whole. Make one with `sl.empty`; read it with `rt.acquire`."""

    __slots__ = ("__weakref__", "_array", "_dtype", "_owner", "_reserved", "_shape", "_state")

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], owner: int | None = None
    ) -> None:
        self._shape = shape
        self._dtype = dtype
        self._owner = owner
        self._state: object = None  # starloom.mpi's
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

    @property
    def owner(self) -> int | None:
        """The rank that holds it, or None if every rank does."""
        return self._owner

    def _reserve(self) -> NDArray[Any]:
        # Only addresses are reserved here. The pages come when, and where, the writer runs.
        if self._reserved is None:
            self._reserved = pool.reserve(self._shape, self._dtype)
        return self._reserved

    def _written_array(self) -> NDArray[Any]:
        if self._array is None:
            raise AccessError("this sl.empty data has not been written yet")
        return self._array

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("sl.empty data is read with `with rt.acquire(data, sl.In) as array:`")

    def __repr__(self) -> str:
        where = "" if self._owner is None else f" on rank {self._owner}"
        return f"<starloom.Data {self._shape} {self._dtype}{where}>"


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: DTypeLike = np.float64,
    owner: SupportsIndex | None = None,
) -> Data:
    """Make data that takes memory from its first write until nothing refers to it.

    Under MPI, `owner` is the rank that holds it; with None, every rank does, as for a plain array.
    A single process holds everything.
    """
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative: {sizes}")
    data = Data(sizes, np.dtype(dtype), None if owner is None else _rank(owner))
    if data.nbytes > sys.maxsize:
        raise ValueError(f"an array of shape {sizes} is too large to address")
    return data


def _rank(owner: SupportsIndex) -> int:
    try:
        rank = operator.index(owner)
    except TypeError:
        raise TypeError(f"owner must be a rank or None, not {owner!r}") from None
    session = _core.active_session()
    ranks = getattr(session and session.router, "ranks", None)
    if not 0 <= rank < (ranks or MAX_RANKS):
        known = f" of this run, which has {ranks}" if ranks else ""
        raise ValueError(f"owner={rank} is not a rank{known}")
    return rank
