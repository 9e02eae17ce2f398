"""The kernels that write, check and stream through a device's memory.

Memory is seen as rows of 32-bit words. A pattern gives one row and what each further row adds, so
one kernel serves every test, and a device checks its memory without sending it to the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.devices.base import Buffer

# It has the factor 15, so a faulty address line never lands on the same column of another row.
ROW = 15 * 2048
WORD_BYTES = 4
MODULUS = 20  # of the words that a write may spare
# A power of two multiplies exactly, so a fused multiply-add gives the same bits.
SCALAR = 0.5

Launch = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Pattern:
    """The word in row r and column c is `row[c] + r * step`, modulo 2^32."""

    row: NDArray[np.uint32]
    step: int = 0

    @classmethod
    def repeating(cls, *words: int) -> "Pattern":
        return cls(np.resize(np.array(words, np.uint32), ROW))

    @classmethod
    def random(cls, generator: np.random.Generator) -> "Pattern":
        words = generator.integers(1 << 32, size=ROW + 1, dtype=np.uint32)
        return cls(words[:ROW], int(words[ROW]) | 1)

    @cached_property
    def inverse(self) -> "Pattern":
        return Pattern(~self.row, -self.step % 2**32)


class Words(NamedTuple):
    """A part of a buffer. Patterns count the buffer's first row as number `first_row`."""

    buffer: Buffer
    start: int
    stop: int
    first_row: int = 0


class Fault(NamedTuple):
    """So many words were wrong, and this is one of them."""

    words: int
    position: int
    found: int
    expected: int


class Arrays(NamedTuple):
    """The operands of the stream kernels. One that a kernel does not use may be any buffer."""

    dtype: str
    elements: int
    a: Buffer
    b: Buffer
    c: Buffer


class Kernels(ABC):
    """One thread uses it at a time."""

    @abstractmethod
    def march(
        self, words: Words, expect: Pattern | None, write: Pattern | None, spare: int = -1
    ) -> Fault | None:
        """Compare each word with one pattern and then set it to another, and wait for that.

        Words at `spare` modulo MODULUS are not written.
        """

    @abstractmethod
    def streamer(self, kernel: str, arrays: Arrays) -> Launch:
        """A function that starts one call.

        The kernels that write set c to SCALAR, a, SCALAR b, a + b and a + SCALAR b.
        "read" adds up the bits of a as unsigned integers, and "dot" the products of a and b.
        """

    @abstractmethod
    def take_sums(self, kernel: str, arrays: Arrays) -> NDArray[Any]:
        """The partial sums of the latest "read" or "dot". They can be taken only once."""

    @abstractmethod
    def longest_sum(self, arrays: Arrays) -> int:
        """The most roundings that any product goes through in a partial sum."""

    @abstractmethod
    def finish(self) -> None: ...


def sum_type(kernel: str, dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype.replace("float", "uint") if kernel == "read" else dtype)
