"""`sl.Data`: an array whose memory the runtime owns, or a slice of one."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from starloom import _core
from starloom.data import pool
from starloom.errors import AccessError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

MAX_RANKS = 2**24 - 1
_NO_MEMORY = np.empty(0, np.dtype([]))  # its elements have no bytes, so any strides are safe


class Family:
    """Data that the ranks name together, so that none needs to see every call on it."""

    def __init__(self, written: Iterable[tuple[int, ...]] = ()) -> None:
        self.router = 0  # that has given it the number
        self.number = 0
        self.written = set(written)  # the places that pruned calls have written

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, (self.written,)  # a copy is other data, and needs a name of its own


@final
class Data:
    """An array for tasks. Make one with `sl.empty`, and read it with `rt.acquire` or `rt.gather`.

    It has NumPy's `shape`, `ndim`, `size`, `dtype` and `nbytes`. Its first access must be `sl.Out`,
    and reading any part before that raises `sl.AccessError`. If a view is written first, the rest
    holds zeros.

    Integers, slices, `...`, `None` and `.T` give views, as in NumPy. A view is an `sl.Data` too,
    and is ordered by its bytes. One element is a view with no axes. Lists, arrays and masks are
    refused as indices, since they would make a copy.
    """

    # native/python/arguments/owned.hpp reads these, and calls `_reserve` and `_select`.
    __slots__ = (
        "__weakref__",
        "_array",
        "_base",
        "_dtype",
        "_entry",
        "_member",
        "_offset",
        "_owner",
        "_shape",
        "_strides",
        "_written",
        "_zeroed",
    )

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], owner: int | None = None
    ) -> None:
        self._shape = shape + dtype.shape
        self._dtype = dtype.base
        self._owner = owner
        # For a slice: the whole, and where it lies in that, counted in elements.
        self._base: Data | None = None
        self._offset = 0
        self._strides: tuple[int, ...] | None = None
        # For a whole.
        self._array: NDArray[Any] | None = None
        self._written = False  # a write to some part of it has been submitted
        self._zeroed = False
        self._entry: object = None  # in the MPI directory of copies
        self._member: tuple[Family, tuple[int, ...]] | None = None  # with its place there

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def owner(self) -> int | None:
        """The rank that holds it, or None if every rank does."""
        return self._owner

    @property
    def base(self) -> Data | None:
        """The whole that this is a slice of, or None."""
        return self._base

    @property
    def T(self) -> Data:
        return self._slice(self._shape[::-1], self._steps()[::-1], self._offset)

    def __getitem__(self, index: Any) -> Data:
        items = [*map(_basic_index, index if isinstance(index, tuple) else [index])]
        if not any(item is Ellipsis for item in items):
            items.append(Ellipsis)  # so that one element is a view too
        outline = as_strided(_NO_MEMORY, self._shape, self._steps())
        part = outline[tuple(items)]
        offset = self._offset + part.ctypes.data - outline.ctypes.data
        return self._slice(part.shape, part.strides, offset)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        return self._shape[0]

    def __iter__(self) -> Iterator[Data]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        """True whatever its length, as for any handle."""
        return True

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("sl.empty data is read with `with rt.acquire(data, sl.In) as array:`")

    def __repr__(self) -> str:
        where = "" if self._owner is None else f" on rank {self._owner}"
        return f"<starloom.Data {self._shape} {self._dtype}{where}>"

    def _steps(self) -> tuple[int, ...]:
        if self._strides is not None:
            return self._strides
        return tuple(math.prod(self._shape[axis + 1 :]) for axis in range(self.ndim))

    def _slice(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Data:
        part = Data(shape, self._dtype, self._owner)
        part._base, part._strides = self._base or self, strides
        part._offset = offset if part.size else 0
        return part

    def _reserve(self) -> None:
        """Give the whole its addresses, for a first write. Pages come when the writer runs."""
        whole = self._base or self
        needs_zeros = whole is not self
        if whole._array is None:
            whole._array = (pool.zeros if needs_zeros else pool.reserve)(whole._shape, whole._dtype)
            whole._zeroed = needs_zeros
        elif needs_zeros and not whole._zeroed:
            whole._array[...] = np.zeros((), whole._dtype)
            whole._zeroed = True

    def _select(self, whole: NDArray[Any]) -> NDArray[Any]:
        """Its part of a C-ordered array like the whole."""
        if self._strides is None:
            return whole
        if whole.dtype.kind == "T":
            return self._select_by_indexing(whole)
        size = whole.itemsize
        strides = [step * size for step in self._strides]
        return np.ndarray(self._shape, whole.dtype, whole, self._offset * size, strides)

    def _select_by_indexing(self, whole: NDArray[Any]) -> NDArray[Any]:
        """The slower way, for StringDType, of which NumPy makes no array from a buffer."""
        if not self.size:
            return whole.reshape(-1)[:0].reshape(self._shape)
        first = np.array(np.unravel_index(self._offset, whole.shape), np.intp)
        index: Any = [slice(i, i + 1) for i in first]
        axes: list[int] = []
        for count, stride in zip(self._shape, self._steps(), strict=True):
            if count > 1:
                move = np.unravel_index(self._offset + stride, whole.shape) - first
                (axis,) = np.flatnonzero(move)
                stop = first[axis] + count * move[axis]
                index[axis] = slice(first[axis], stop if stop >= 0 else None, move[axis])
                axes.append(int(axis))
        axes += [other for other in range(whole.ndim) if other not in axes]
        part: NDArray[Any] = whole[(*index, ...)]
        return part.transpose(axes).reshape(self._shape)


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


def array_of(data: Data) -> NDArray[Any]:
    """Its memory in this process. This does not wait, so tasks may still be writing it."""
    whole = data._base or data
    if not whole._written or whole._array is None:
        raise AccessError("this sl.empty data has not been written yet")
    return data._select(whole._array)


def packed_like(data: Data, allocate: Callable[[Data], NDArray[Any]]) -> NDArray[Any]:
    """An array for a copy of a slice. It is a view of the little memory that `allocate` gives.

    NumPy's choice of loops, and so its rounding, depends on the order and direction of the axes and
    on which are contiguous. The view keeps all that, and shrinks each gap to one element.
    """
    shape, steps = data.shape, data._steps()
    strides, span, offset, contiguous_step = [0] * data.ndim, 1, 0, 1
    for axis in sorted(range(data.ndim), key=lambda axis: abs(steps[axis])):
        if shape[axis] > 1:
            span += abs(steps[axis]) != contiguous_step
            contiguous_step = abs(steps[axis]) * shape[axis]
        strides[axis] = -span if steps[axis] < 0 else span
        offset += span * (shape[axis] - 1) if steps[axis] < 0 else 0
        span *= shape[axis]
    packed = Data((span,), data.dtype)
    return packed._slice(shape, tuple(strides), offset)._select(allocate(packed))


def family_of(data: Data, otherwise: Family, place: tuple[int, ...]) -> Family:
    """Data that has no family yet joins the given one."""
    whole = data._base or data
    whole._member = whole._member or (otherwise, place)
    return whole._member[0]


def real_ranks() -> int | None:
    """The number of ranks in the open runtime, if that uses MPI."""
    session = _core.active_session()
    return getattr(session and session.router, "ranks", None)


def _basic_index(item: Any) -> Any:
    """One item of an index. What is no index at all is left for NumPy to refuse."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    with suppress(TypeError):
        if not isinstance(item, bool | np.bool_):
            return operator.index(item)
    if (
        isinstance(item, Data | bool | np.bool_)
        or np.asarray(item).dtype.kind in "biu"
        or np.ndim(item)
    ):
        raise IndexError(
            "sl.Data takes only integers, slices, ... and None as indices. A list, array or mask "
            "would make a copy: index the array inside a task, or inside rt.acquire."
        )
    return item


def _rank(owner: SupportsIndex) -> int:
    try:
        rank = operator.index(owner)
    except TypeError:
        raise TypeError(f"owner must be a rank or None, not {owner!r}") from None
    ranks = real_ranks()
    if not 0 <= rank < (ranks or MAX_RANKS):
        known = f" of this run, which has {ranks}" if ranks else ""
        raise ValueError(f"owner={rank} is not a rank{known}")
    return rank
