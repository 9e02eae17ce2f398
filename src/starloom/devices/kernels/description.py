"""What a kernel is made from. native/array/device_code.hpp has the other side."""

import enum
from typing import Any, NamedTuple

GROUP = 256  # threads


class Unsupported(Exception):
    """The device would not give NumPy's results, so the kernel runs on the CPUs."""


class Code(enum.IntEnum):
    LOAD = 0
    CONSTANT = 1
    CALL = 2
    TAKE = 3
    EXPAND = 4
    STORE = 5
    REDUCE = 6
    COMPRESS = 7


class Step(NamedTuple):
    """Its position names its value. A field that does not apply is -1, or empty."""

    code: int
    size: int  # of an element
    inputs: tuple[int, ...]
    pointer: int
    word: int  # the first of its strides, of its constant, or a stride and a length
    extra: int  # the first word of a roll's shifts, or the pointer to a mask's offsets
    name: str  # of NumPy's loop
    types: str  # as in "dd->d"
    wanted: int  # of the loop's outputs
    warns: bool


class Description(NamedTuple):
    """It has no shapes, strides, addresses or scalars. Each launch gives those, as 64-bit words."""

    ndim: int
    has_teams: bool  # several threads may share each box of the shape
    is_wide: bool  # it needs 64-bit indices
    pointers: int  # one more follows them, to the flags of floating-point errors
    words: int
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, fields: tuple[Any, ...]) -> "Description":
        ndim, has_teams, is_wide, pointers, words, steps = fields
        return cls(ndim, has_teams, is_wide, pointers, words, tuple(Step(*s) for s in steps))


class Target(NamedTuple):
    """A language, and what the device can do as IEEE 754 says."""

    language: str  # "cuda" or "opencl"
    parameter_bytes: int = 4096
    has_float64: bool = True
    has_float32: bool = True  # with denormals
    divides_float32: bool = True  # and takes its roots, rounded correctly
