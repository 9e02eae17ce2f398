"""The memory kernels on the host's own memory, with NumPy on several threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from starloom.validate.engines.kernels import (
    MODULUS,
    ROW,
    SCALAR,
    WORD_BYTES,
    Arrays,
    Fault,
    Kernels,
    Launch,
    Pattern,
    Words,
    sum_type,
)

Part = TypeVar("Part")

_BLOCK = 4 * ROW  # words or elements that stay in a core's cache between two NumPy calls
_SUM = 1024  # products in one sum of the arrays' own precision
_BYTES_PER_THREAD = 4 << 20  # less is not worth waking one


@contextmanager
def host_kernels(threads: int) -> Iterator["HostKernels"]:
    with ThreadPoolExecutor(threads) as pool:
        yield HostKernels(pool, threads)


class HostKernels(Kernels):
    def __init__(self, pool: ThreadPoolExecutor, threads: int) -> None:
        self._pool, self._threads = pool, threads
        self._sums: dict[str, list[Any]] = {}

    def march(
        self, words: Words, expect: Pattern | None, write: Pattern | None, spare: int = -1
    ) -> Fault | None:
        memory = words.buffer.view(np.uint32)

        def through(start: int, stop: int) -> list[Fault]:
            faults = []
            for first, last in _blocks(start, stop):
                block = memory[first:last].reshape(-1, min(last - first, ROW))
                values = partial(_values, first + words.first_row * ROW, block.shape)
                if expect and (wrong := block != (right := values(expect))).any():
                    at = int(wrong.argmax())
                    both = block.flat[at], np.broadcast_to(right, block.shape).flat[at]
                    faults.append(Fault(int(wrong.sum()), first + at, *map(int, both)))
                if write and spare < 0:
                    block[...] = values(write)
                elif write:
                    columns = np.arange(first, first + block.shape[1])
                    np.copyto(block, values(write), where=columns % MODULUS != spare)
            return faults

        parts = self._split(through, words.start, words.stop, WORD_BYTES)
        faults = [fault for part in parts for fault in part]
        return faults[0]._replace(words=sum(fault.words for fault in faults)) if faults else None

    def streamer(self, kernel: str, arrays: Arrays) -> Launch:
        a, b, c = (buffer.view(arrays.dtype) for buffer in (arrays.a, arrays.b, arrays.c))
        body = _STREAMS[kernel]

        def through(start: int, stop: int) -> Any:
            return body(a[start:stop], b[start:stop], c[start:stop])

        def launch() -> None:
            self._sums[kernel] = self._split(through, 0, arrays.elements, a.itemsize)

        return launch

    def take_sums(self, kernel: str, arrays: Arrays) -> NDArray[Any]:
        parts = self._sums.pop(kernel, [])
        return np.array([one for part in parts for one in part], sum_type(kernel, arrays.dtype))

    def longest_sum(self, arrays: Arrays) -> int:
        return _SUM + 64  # the sums of those are added in pairs, in float64

    def finish(self) -> None:
        """Everything is done by the time its call returns."""

    def _split(
        self, work: Callable[[int, int], Part], start: int, stop: int, item_bytes: int
    ) -> list[Part]:
        count = min(self._threads, (stop - start) * item_bytes // _BYTES_PER_THREAD)
        if count < 2:
            return [work(start, stop)]
        cuts = [start + (stop - start) * part // count for part in range(count + 1)]
        return list(self._pool.map(work, cuts[:-1], cuts[1:]))


def _blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Ranges that are either whole rows or a part of one."""
    first, last = min(start + -start % ROW, stop), max(stop - stop % ROW, start)
    return pairwise(sorted({start, first, *range(first, last, _BLOCK), last, stop}))


def _values(position: int, shape: tuple[int, ...], pattern: Pattern) -> NDArray[np.uint32]:
    row, column = divmod(position, ROW)
    words = pattern.row[column : column + shape[1]]
    if not pattern.step:
        return words
    return words + np.arange(row, row + shape[0], dtype=np.uint32)[:, None] * np.uint32(
        pattern.step
    )


def _triad(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> None:
    for start in range(0, len(a), _BLOCK):
        part = slice(start, start + _BLOCK)
        np.add(np.multiply(b[part], SCALAR, out=c[part]), a[part], out=c[part])


def _dot(a: NDArray[Any], b: NDArray[Any], _: NDArray[Any]) -> Sequence[Any]:
    """Not through BLAS, whose own threads would compete with these."""
    whole = len(a) - len(a) % _SUM
    sums = np.einsum("ij,ij->i", a[:whole].reshape(-1, _SUM), b[:whole].reshape(-1, _SUM))
    return [sums.sum(dtype=np.float64), (a[whole:] * b[whole:]).sum()]


def _read(a: NDArray[Any], *_: NDArray[Any]) -> Sequence[Any]:
    bits = a.view(f"u{a.itemsize}")
    return [bits.sum(dtype=bits.dtype)]


_STREAMS: dict[str, Callable[[NDArray[Any], NDArray[Any], NDArray[Any]], Any]] = {
    "read": _read,
    "write": lambda a, b, c: c.fill(SCALAR),
    "copy": lambda a, b, c: np.copyto(c, a),
    "mul": lambda a, b, c: np.multiply(b, SCALAR, out=c),
    "add": lambda a, b, c: np.add(a, b, out=c),
    "triad": _triad,
    "dot": _dot,
}
