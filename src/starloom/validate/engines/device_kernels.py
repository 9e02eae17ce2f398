"""The memory kernels on an accelerator, from memory.cl."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from starloom.devices.base import Buffer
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

_GPU_TILE, _CPU_TILE = (256, 4), (1, 2048)  # lanes, and elements for each; a tile divides ROW
_GROUPS_OF_ROWS = 128
_SUMMING_GROUPS = 2048
_MOST_GROUPS = 1 << 22
_TALLY_BYTES = 6 * WORD_BYTES


class Driver(Protocol):
    """What the kernels need from an accelerator's engine."""

    in_host_memory: bool

    def host_memory(self, nbytes: int) -> NDArray[np.uint8]: ...
    def allocate(self, nbytes: int) -> Buffer: ...
    def upload(self, buffer: Buffer, memory: NDArray[np.uint8]) -> None: ...
    def download(self, buffer: Buffer, memory: NDArray[np.uint8]) -> None: ...
    def finish(self) -> None: ...
    def launcher(
        self, source: str, name: str, groups: tuple[int, int], lanes: int, arguments: Sequence[Any]
    ) -> Launch: ...


class DeviceKernels(Kernels):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lanes, self._each = _CPU_TILE if driver.in_host_memory else _GPU_TILE
        self._rows = WeakKeyDictionary[Pattern, Buffer]()
        self._staging = driver.host_memory(ROW * WORD_BYTES)
        self._tally = driver.allocate(_TALLY_BYTES)
        self._clear_tally()
        self._ticket = 0
        self._sums: tuple[Buffer, NDArray[np.uint8]] | None = None

    def march(
        self, words: Words, expect: Pattern | None, write: Pattern | None, spare: int = -1
    ) -> Fault | None:
        self._ticket = self._ticket % 2**31 + 1
        rows = [self._row(pattern) if pattern else self._tally for pattern in (expect, write)]
        numbers = [words.first_row]
        for pattern in (expect, write):
            numbers += [1, pattern.step] if pattern else [0, 0]
        arguments = [
            words.buffer,
            *rows,
            self._tally,
            np.uint64(words.start),
            np.uint64(words.stop),
        ]
        arguments += map(np.uint32, (*numbers, spare % 2**32, self._ticket))
        height = (words.stop - 1) // ROW - words.start // ROW + 1
        groups = ROW // (self._lanes * self._each), min(height, _GROUPS_OF_ROWS)
        self._launcher("march", "float32", groups, arguments)()
        self.finish()
        if expect is None:
            return None
        tally = self._staging[:_TALLY_BYTES]
        self._driver.download(self._tally, tally)
        wrong, row, column, found, right, ticket = tally.view(np.uint32).tolist()
        if ticket != self._ticket:
            raise RuntimeError("it did not run the kernel that checks its memory")
        if not wrong:
            return None
        self._clear_tally()
        return Fault(wrong, row * ROW + column, found, right)

    def streamer(self, kernel: str, arrays: Arrays) -> Launch:
        sums = kernel in ("read", "dot")
        groups = self._groups(arrays, _SUMMING_GROUPS if sums else _MOST_GROUPS)
        output = self._room_for_sums()[0] if sums else arrays.c
        arguments = [arrays.a, arrays.b, output, np.uint64(arrays.elements)]
        return self._launcher(f"stream_{kernel}", arrays.dtype, (groups, 1), arguments)

    def take_sums(self, kernel: str, arrays: Arrays) -> NDArray[Any]:
        buffer, memory = self._room_for_sums()
        dtype = sum_type(kernel, arrays.dtype)
        memory = memory[: self._groups(arrays, _SUMMING_GROUPS) * self._lanes * dtype.itemsize]
        self._driver.download(buffer, memory)
        sums = memory.view(dtype).copy()
        memory.fill(0xFF)  # NaN
        self._driver.upload(buffer, memory)
        return sums

    def longest_sum(self, arrays: Arrays) -> int:
        items = self._groups(arrays, _SUMMING_GROUPS) * self._lanes
        return arrays.elements // items + self._each + 1

    def finish(self) -> None:
        self._driver.finish()

    def _groups(self, arrays: Arrays, most: int) -> int:
        return min(-(-arrays.elements // (self._lanes * self._each)), most)

    def _launcher(
        self, name: str, dtype: str, groups: tuple[int, int], arguments: Sequence[Any]
    ) -> Launch:
        source = _source(dtype, self._lanes, self._each)
        return self._driver.launcher(source, name, groups, self._lanes, arguments)

    def _row(self, pattern: Pattern) -> Buffer:
        if pattern not in self._rows:
            self._staging.view(np.uint32)[:] = pattern.row
            self._rows[pattern] = self._driver.allocate(self._staging.nbytes)
            self._driver.upload(self._rows[pattern], self._staging)
        return self._rows[pattern]

    def _clear_tally(self) -> None:
        self._staging[:_TALLY_BYTES] = 0
        self._driver.upload(self._tally, self._staging[:_TALLY_BYTES])

    def _room_for_sums(self) -> tuple[Buffer, NDArray[np.uint8]]:
        if self._sums is None:
            nbytes = _SUMMING_GROUPS * self._lanes * 8
            self._sums = self._driver.allocate(nbytes), self._driver.host_memory(nbytes)
        return self._sums


@cache
def _source(dtype: str, lanes: int, each: int) -> str:
    real, bits = {"float32": ("float", "u32"), "float64": ("double", "u64")}[dtype]
    settings = {"REAL": real, "BITS": bits, "LANES": lanes, "EACH": each, "ROW": ROW}
    settings |= {"MODULUS": MODULUS, "SCALAR": f"{SCALAR}f"}
    head = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return head + files("starloom.validate.engines").joinpath("memory.cl").read_text()
