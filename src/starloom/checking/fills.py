"""Values to fill an `Out` array with before its body runs, and a search for them afterwards."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from starloom.checking.byte_sets import Array

# The real run gets "poison": NaNs with random bits, or else just random bits. A body might write a
# narrow type's poison by chance, so there the array keeps its own values instead. Extra runs get
# the other fills, of which "opposite" differs from the poison everywhere.
Fill = Literal["poison", "opposite", "zero", "high", "low"]
Mask = NDArray[np.bool_]


class Undefined:
    def __repr__(self) -> str:
        return "<undefined element of an sl.Out array>"


_UNDEFINED = Undefined()


def filled(original: Array, fill: Fill, seed: int) -> Array:
    values = np.zeros(original.shape, original.dtype)
    if fill == "zero":
        return values
    for number, (part, old) in enumerate(zip(parts_of(values), parts_of(original), strict=True)):
        noise = functools.partial(np.random.SFC64, [seed, number])
        if fill == "poison" and not _is_wide(part.dtype):
            part[...] = old
            continue
        part[...] = _values(part.shape, part.dtype, fill, noise())
        if fill == "opposite" and not _is_wide(part.dtype):
            other = _values(part.shape, part.dtype, "poison", noise())
            np.copyto(part, other, "unsafe", where=_bits(part) == _bits(old))
    return values


def parts_of(array: Array) -> Iterator[Array]:
    """Views of each field, and of real and imaginary parts, which can be written separately."""
    if array.dtype.names is not None:
        for name in array.dtype.names:
            yield from parts_of(array[name])
    elif array.dtype.kind == "c":
        yield from (array.real, array.imag)
    elif array.itemsize:
        yield array


def still_filled(array: Array, fill: Array) -> list[Mask]:
    """For each part, where it is bit for bit what it was filled with."""
    pairs = zip(parts_of(array), parts_of(fill), strict=True)
    return [np.asarray(_bits(now) == _bits(before)) for now, before in pairs]


def surely_unwritten(array: Array, poison: Array) -> list[Mask]:
    """Like `still_filled`, but only for the parts in which a match can't be chance."""
    masks = zip(still_filled(array, poison), parts_of(array), strict=True)
    return [mask & _is_wide(part.dtype) for mask, part in masks]


def describe(masks: list[Mask], shape: tuple[int, ...]) -> str | None:
    """Which elements of an array of this shape have a part in a mask, or None."""
    if not any(mask.any() for mask in masks):
        return None
    either = np.any([mask.any(tuple(range(len(shape), mask.ndim))) for mask in masks], axis=0)
    if either.size == 1:
        return "the only element"
    first = index_text(int(either.argmax()), shape)
    return f"{np.count_nonzero(either)} of the {either.size} elements, the first at {first},"


def index_text(position: int, shape: tuple[int, ...]) -> str:
    return str([int(index) for index in np.unravel_index(position, shape)])


def _is_wide(dtype: np.dtype[Any]) -> bool:
    """Whether its poison has 64 random bits, or is a NaN that no arithmetic gives."""
    return dtype.itemsize >= {"O": 0, "T": 0, "f": 4, "S": 16, "U": 64}.get(dtype.kind, 8)


def _bits(part: Array) -> Any:
    kind = part.dtype.kind
    if kind == "O":
        return np.fromiter(map(id, part.flat), np.uint64, part.size).reshape(part.shape)
    if kind == "f" and part.itemsize > 8:  # its padding means nothing
        with np.errstate(all="ignore"):
            part = part.astype(np.float64)
    if kind in "SUTb":
        return part
    size = part.itemsize
    return part.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _values(shape: tuple[int, ...], dtype: np.dtype[Any], fill: Fill, noise: Any) -> Any:
    def random_bytes(each: int) -> NDArray[np.uint8]:
        count = math.prod(shape) * each
        words: NDArray[np.uint64] = noise.random_raw(count // 8 + 1)
        chosen = words.view(np.uint8)[:count]
        return ~chosen if fill == "opposite" else chosen

    kind, is_random = dtype.kind, fill in ("poison", "opposite")
    if kind == "O":
        return _UNDEFINED if fill == "poison" else -(10**30) if fill == "low" else 10**30
    if kind == "T":
        return f"<{fill} {noise.random_raw():x}>"
    if kind == "b":
        return (random_bytes(1) >= 128).reshape(shape) if is_random else fill == "high"
    if kind in "SU":
        length = dtype.itemsize // (4 if kind == "U" else 1)
        if not is_random:
            return ("~" if fill == "high" else "!") * length
        return (random_bytes(length) % 16 + ord("a")).view(f"S{length}").reshape(shape)
    if kind == "f":
        size, large = min(dtype.itemsize, 8), 1e4 if dtype.itemsize == 2 else 1e30
        if fill == "poison":  # a quiet NaN stays one whatever its other bits are
            bits = random_bytes(size).view(f"u{size}") | np.array(np.nan, f"f{size}").view(
                f"u{size}"
            )
            return bits.view(f"f{size}").reshape(shape)
        is_high = (random_bytes(1) >= 128).reshape(shape) if is_random else fill == "high"
        return np.where(is_high, large, -large)
    if kind in "iumM" and not is_random:
        limits = np.iinfo(dtype if kind in "iu" else np.int64)
        return np.array(limits.max if fill == "high" else limits.min + (kind in "mM")).astype(dtype)
    if not is_random:  # opaque bytes, which may be another library's numbers
        constant = np.full(dtype.itemsize, 0x7E if fill == "high" else 0xFE, np.uint8)
        return constant.view(dtype).reshape(())
    return random_bytes(dtype.itemsize).view(dtype).reshape(shape)
