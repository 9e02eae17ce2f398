"""What a function of `sl.linalg` has to compute, going by its operands' shapes and types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# What else takes time, in flops.
_EACH_ELEMENT, _EACH_MATRIX = 30, 10_000


class Output(NamedTuple):
    """For one matrix of a stack."""

    matrix: tuple[int, int]  # the shape in which the algorithm sees it
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None = None  # the caller's, if that is a vector or a scalar

    @property
    def given_shape(self) -> tuple[int, ...]:
        return self.matrix if self.shape is None else self.shape


@dataclass
class Problem:
    name: str
    inputs: Sequence[Any]  # matrices, or stacks of them
    outputs: Sequence[Output]
    flops: float  # for one matrix, if it is real
    algorithm: Callable[..., None]  # takes a workspace, one matrix of each input, and the outputs
    # Takes the inputs, or a part of their stacks. Without one, the algorithm does small problems.
    library: Callable[..., Any] | None = None
    pack: Callable[..., Any] = lambda only: only  # makes the function's result from the outputs
    # Takes a workspace, and each part of the stacks, where that is quicker than the library.
    for_stacks: Callable[..., None] | None = None
    overwrites: bool = False  # its first input, which is then the output

    def __post_init__(self) -> None:
        stacks = [each.shape[:-2] for each in self.inputs]
        self.batch = np.broadcast_shapes(*stacks) if any(stacks) else ()
        elements = sum(math.prod(each.shape[-2:]) for each in self.inputs)
        is_complex = any(each.dtype.kind == "c" for each in self.inputs)
        self.work = math.prod(self.batch) * (
            self.flops * (4 if is_complex else 1) + _EACH_ELEMENT * elements + _EACH_MATRIX
        )
