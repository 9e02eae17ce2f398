"""Problems that have no tiled algorithm. One task calls NumPy's function on the whole arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from starloom.data.modes import In
from starloom.mpi.copying import simulating
from starloom.runtime.routine import Routine
from starloom.tasks.decorator import task
from starloom.tasks.task import Task

Array = NDArray[Any]


def _cholesky(a: In, upper: bool) -> Array:
    factor: Array = np.linalg.cholesky(a, upper=upper)
    if not np.isfinite(factor).all():  # as on tiles; what NumPy does depends on its LAPACK
        raise LinAlgError("Matrix is not positive definite: it holds NaN or infinity")
    return factor


def _solve(a: In, b: In) -> Array:
    return np.linalg.solve(a, b)


def _matmul(a: In, b: In) -> Any:
    return np.matmul(a, b)


_TASKS: dict[Callable[..., Any], Task[Any]] = {
    body: task(body, name=body.__name__[1:]) for body in (_cholesky, _solve, _matmul)
}


def cholesky(call: Routine, a: Array, upper: bool) -> Array:
    return _run(call, _cholesky, [a], upper)


def solve(call: Routine, a: Array, b: Array) -> Array:
    return _run(call, _solve, [a, b])


def matmul(call: Routine, a: Array, b: Array) -> Array:
    return _run(call, _matmul, [a, b])


def _run(call: Routine, body: Callable[..., Any], arrays: list[Array], *options: object) -> Array:
    try:
        result: Array = _TASKS[body](*arrays, *options).result()
    finally:
        call.finish(())
    if not simulating():
        return result
    # A stack of no problems gives the shape, type and errors without any of the work.
    axes = max(array.ndim for array in arrays)
    stand_ins = [
        np.zeros((0,) + (1,) * (axes - a.ndim) + a.shape if a.ndim > 1 else a.shape, a.dtype)
        for a in arrays
    ]
    empty = np.asarray(body(*stand_ins, *options))
    return np.zeros(empty.shape[1:], empty.dtype)
