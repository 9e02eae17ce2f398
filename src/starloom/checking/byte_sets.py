"""Sets of host addresses, and checksums of what is stored there."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, final

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from starloom.data.host_view import array_at

Array = NDArray[Any]
Addresses = NDArray[np.int64]

_LONG_RUN = 4096  # shorter runs are gathered by NumPy, not visited one by one
_LARGEST_COPY = 8 << 20
_BYTE = np.dtype(np.uint8)


@final
class ByteSet:
    """Sorted runs of addresses that don't touch. It does not keep their memory alive."""

    __slots__ = ("ends", "high", "low", "starts")

    def __init__(self, starts: Addresses, ends: Addresses) -> None:
        self.starts, self.ends = starts, ends
        self.low, self.high = (int(starts[0]), int(ends[-1])) if len(starts) else (0, 0)

    def __bool__(self) -> bool:
        return self.low != self.high

    def minus(self, other: "ByteSet") -> "ByteSet":
        """The addresses that are not in `other`. If that is all of them, it returns `self`."""
        if other.high <= self.low or self.high <= other.low:
            return self
        if len(other.starts) == 1 and other.low <= self.low and self.high <= other.high:
            return NO_BYTES
        gap_starts = np.concatenate(([0], other.ends))
        gap_ends = np.concatenate((other.starts, [max(self.high, other.high)]))
        first = gap_ends.searchsorted(self.starts, "right")
        counts = np.maximum(gap_starts.searchsorted(self.ends) - first, 0)
        run = np.arange(len(counts)).repeat(counts)
        gap = np.arange(len(run)) + (first + counts - counts.cumsum())[run]
        starts = np.maximum(self.starts[run], gap_starts[gap])
        ends = np.minimum(self.ends[run], gap_ends[gap])
        if (ends - starts).sum() == (self.ends - self.starts).sum():
            return self
        return ByteSet(starts[starts < ends], ends[starts < ends])

    def checksum(self) -> int:
        checksum = 0
        for chunk in self._chunks():
            checksum = zlib.crc32(chunk, checksum)
        return checksum

    def fingerprint(self) -> object:
        """Like `checksum`, for keeping briefly: a copy is several times faster to make."""
        is_small = (self.ends - self.starts).sum() <= _LARGEST_COPY
        return list(map(bytes, self._chunks())) if is_small else self.checksum()

    def _chunks(self) -> Iterator[memoryview]:
        if not self:
            return
        offsets, lengths = self.starts - self.low, self.ends - self.starts
        if len(offsets) < 16 or lengths.sum() >= _LONG_RUN * len(lengths):
            memory = bytes_at(self.low, self.high).data
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                yield memory[offset : offset + length]
            return
        for length in np.unique(lengths).tolist():
            count = self.high - self.low - length + 1
            runs = array_at(self.low, (count,), (1,), np.dtype(f"V{length}"), None)
            yield runs[offsets[lengths == length]].view(_BYTE).data


NO_BYTES = ByteSet(np.empty(0, np.int64), np.empty(0, np.int64))


def bytes_at(low: int, high: int) -> NDArray[np.uint8]:
    return array_at(low, (high - low,), (1,), _BYTE, None).view(_BYTE)


def bytes_of(array: Array) -> ByteSet:
    if not array.nbytes:
        return NO_BYTES
    axes = zip(map(abs, array.strides), array.shape, strict=True)
    starts, width = np.array([byte_bounds(array)[0]]), array.itemsize
    for stride, size in sorted(axes):
        if stride <= width and len(starts) == 1:
            width += stride * (size - 1)
        elif size > 1:
            starts = (np.arange(size)[:, None] * stride + starts).ravel()
    return merged(starts, starts + width)


def union(sets: Iterable[ByteSet]) -> ByteSet:
    parts = list(filter(None, sets))
    if len(parts) <= 1:
        return parts[0] if parts else NO_BYTES
    starts, ends = zip(*((part.starts, part.ends) for part in parts), strict=True)
    return merged(np.concatenate(starts), np.concatenate(ends))


def merged(starts: Addresses, ends: Addresses) -> ByteSet:
    if len(starts) > 1 and not (starts[1:] > ends[:-1]).all():
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        apart = starts[1:] > ends[:-1]
        starts, ends = starts[np.append(True, apart)], ends[np.append(apart, True)]
    return ByteSet(starts, ends)
