"""Products, transforms and sorts of split arrays. Each rank gets whole rows, and calls NumPy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.forms.basics import as_array, empty, is_lazy
from starloom.arrays.functions import wrap
from starloom.arrays.ranks.job import job
from starloom.arrays.ranks.parts import Rows
from starloom.data import pool

_PANEL_TILES = 32


def matmul(right: Any, left: Any, out: Any, compares: bool) -> None:
    if compares:
        native.compare_later(right.tobytes())
    np.matmul(left, right, out=out)


_multiply_into = wrap(matmul, only_reads=1)  # reports give its name


def product(a: Any, b: Any) -> Any:
    """As `a @ b`, for vectors and matrices."""
    if max(a.ndim, b.ndim) > 2 or a.shape[-1] != len(b) or not (a.size and b.size):
        return NotImplemented
    is_large = a.size // len(b) * (b.size // len(b)) >= native.smallest_split()
    if not (is_large or native.is_split(a) or native.is_split(b)):
        return NotImplemented
    a, b = as_array(a), as_array(b)
    if (
        not (is_lazy(a) and is_lazy(b))
        or (dtype := np.result_type(a.dtype, b.dtype)).char in "?egG"
    ):
        return NotImplemented
    if b.ndim == 1:
        return (a * b).sum(-1, dtype=dtype)
    if a.ndim == 1:
        return (a[:, None] * b).sum(0, dtype=dtype)
    if not is_large and len(b) > max(len(a), b.shape[1]):
        return _by_terms(a, b, dtype)
    left, result = Rows(a.shape, dtype, a), Rows((len(a), b.shape[1]), dtype)
    rows, out = left.own(), result.own(writes=True)
    width = max(_PANEL_TILES * native.tile_size() // len(b), 1)
    for start in range(0, b.shape[1], width):
        columns = slice(start, start + width)
        _multiply_into(b[:, columns].astype(dtype), rows, out[:, columns], not native.is_split(b))
    return result.array


def _by_terms(a: Any, b: Any, dtype: np.dtype[Any]) -> Any:
    """A small result of long sums: each rank adds up some of the terms."""
    left, right = Rows(a.shape[::-1], dtype, a.T), Rows(b.shape, dtype, b)
    sums = Rows((job.size, len(a), b.shape[1]), dtype)
    sums.own(writes=True)[...] = left.own().T @ right.own()
    return sums.array.sum(0, dtype=dtype)


def transform(a: Any, steps: Sequence[tuple[partial[Any], tuple[int, ...], Any]]) -> Any:
    """Each step has a function that works along one axis, and its result's shape and type."""
    order = sorted(range(a.ndim), key=lambda d: -abs(a.strides[d]))
    source, across = None, order[0]
    for function, shape, dtype in steps:
        axis = function.keywords["axis"] % a.ndim
        if across == axis or a.shape[across] < job.size:
            source, across = None, max({*range(a.ndim)} - {axis}, key=lambda d: (a.shape[d], -d))
        if source is None:
            moved = np.moveaxis(a, across, 0)
            source = Rows(moved.shape, a.dtype, moved)
        target = Rows((shape[across], *shape[:across], *shape[across + 1 :]), dtype)
        native.compare_later(repr(function.keywords).encode())
        given, out = (np.moveaxis(p, 0, across) for p in (source.own(), target.own(writes=True)))
        if out.size and (values := function(given, out=out)) is not out:  # hfft ignores `out`
            out[...] = values
        source, a = target, np.moveaxis(target.array, 0, across)
    # As in NumPy, the result is laid out like the input.
    result = empty([a.shape[d] for d in order], a.dtype).transpose(np.argsort(order))
    result[...] = a
    return native.as_owner(result)


def in_batches(function: Callable[[Any], Any], a: Any, across: int, none: Any, tables: Any) -> Any:
    """For a function that treats each index along `across` by itself, and gives `none` for none."""
    for table in tables:
        native.compare_later(table.tobytes())
    kept = none.shape.index(0)
    moved = np.moveaxis(a, across, 0)
    source = Rows(moved.shape, a.dtype, moved)
    target = Rows((len(moved), *none.shape[:kept], *none.shape[kept + 1 :]), none.dtype)
    values = pool.call(function, np.moveaxis(source.own(), 0, across))
    target.own(writes=True)[...] = np.moveaxis(values, kept, 0)
    return np.moveaxis(target.array, 0, kept).copy() if kept else target.array
