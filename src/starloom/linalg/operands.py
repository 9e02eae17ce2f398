"""Turns what the caller gave into arrays that this process holds."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.api.private_runs import routine
from starloom.data.tiled import TiledArray
from starloom.mpi.scattering import active_cluster
from starloom.runtime.registry import active_run
from starloom.runtime.routine import Routine
from starloom.signals import interruptible, shielded_contextmanager


@shielded_contextmanager
def on_plain_arrays(
    *operands: object, written: bool = False, needs_workers: bool = True
) -> Iterator[tuple[Routine, list[NDArray[Any]]]]:
    """Under MPI each rank then works alone, since ranks with other devices choose other tiles."""
    if any(isinstance(operand, TiledArray) for operand in operands):
        raise TypeError(
            "cholesky takes one TiledArray and matmul takes two. For anything else, "
            "use rt.gather or sl.mpi.scatter first."
        )
    # A runtime would only take NumPy's BLAS threads away.
    inline = not needs_workers and active_run() is None
    with nullcontext(Routine(None)) if inline else routine() as call, ExitStack() as stack:
        if cluster := active_cluster():
            on_every_rank = interruptible(cluster.on_every_rank)
            operands = tuple(on_every_rank(operand, written) for operand in operands)
            stack.enter_context(cluster.on_this_rank_alone())
        yield call, [call.take(operand) for operand in operands]


def are_bare(*arrays: NDArray[Any]) -> bool:
    """A subclass, such as numpy.matrix or an array with units, has a say in NumPy's result."""
    return all(type(array) in (np.ndarray, np.memmap) for array in arrays)


def is_real(dtype: np.dtype[Any]) -> bool:
    """Whether the kernels for float32 or float64 can stand in for it."""
    return dtype.kind in "fiub" and dtype.itemsize <= 8


def factor_dtype(function: str, *arrays: NDArray[Any] | TiledArray) -> np.dtype[Any]:
    for array in arrays:
        if not is_real(array.dtype):
            raise TypeError(f"{function} works in float32 and float64, not {array.dtype}")
    single = all(array.dtype.kind == "f" and array.dtype.itemsize <= 4 for array in arrays)
    return np.dtype(np.float32 if single else np.float64)


def product_dtypes(a: np.dtype[Any], b: np.dtype[Any]) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """NumPy's type for the product, and the one in which it adds up the terms."""
    result = np.matmul.resolve_dtypes((a, b, None))[-1]
    return result, np.dtype(np.float32) if result == np.float16 else result
