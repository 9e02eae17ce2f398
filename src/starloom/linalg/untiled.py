"""Problems that have no tiled algorithm. One task calls NumPy's function on the whole arrays."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from starloom import _core
from starloom.data.modes import In
from starloom.mpi.copying import simulating
from starloom.runtime.routine import Routine
from starloom.tasks.decorator import task
from starloom.tasks.task import Task

Array = NDArray[Any]


@task
def cholesky(a: In, upper: bool) -> Array:
    factor: Array = np.linalg.cholesky(a, upper=upper)
    if not np.isfinite(factor).all():  # as on tiles; what NumPy does depends on its LAPACK
        raise LinAlgError("Matrix is not positive definite: it holds NaN or infinity")
    return factor


@task
def solve(a: In, b: In) -> Array:
    return np.linalg.solve(a, b)


@task
def matmul(a: In, b: In) -> Any:
    return np.matmul(a, b)


def run(call: Routine, problem: Task[Any], arrays: list[Array], *options: object) -> Array:
    try:
        result: Array = problem(*arrays, *options).result()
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
    empty = np.asarray(_core.functions_of(problem)[0](*stand_ins, *options))
    return np.zeros(empty.shape[1:], empty.dtype)
