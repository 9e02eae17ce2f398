"""The tasks that the algorithms are made of. Importing this loads SciPy's BLAS."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray
from scipy.linalg import cython_blas, cython_lapack

from starloom._core import Future, tile_kernels
from starloom.data.modes import In, InOut, Out
from starloom.mpi.copying import MemoryTask, assign
from starloom.tasks.decorator import task
from starloom.tasks.native_body import capsule_address, native
from starloom.tasks.task import Task

_routines = {**vars(cython_blas)["__pyx_capi__"], **vars(cython_lapack)["__pyx_capi__"]}
_on_cpu = tile_kernels(lambda name: capsule_address(_routines[name]))


class Kernels(NamedTuple):
    # a = cholesky(a), with zeros above the diagonal; `first_row` is for the error message
    potrf: Callable[..., Future[None]]
    # b = inverse(t) @ b if `left`, else b @ inverse(t), for a lower triangle t or its transpose
    trsm: Callable[..., Future[None]]
    # c -= a @ a.T, on and below the diagonal
    syrk: Callable[..., Future[None]]
    # c += alpha * a @ b, with either of a and b transposed
    gemm: Callable[..., Future[None]]


def not_positive_definite(order: int) -> LinAlgError:
    error = LinAlgError(
        f"Matrix is not positive definite: its leading minor of order {order} "
        "is not positive and finite"
    )
    vars(error)["_order"] = order
    return error


def require_finite_pivots(factor: NDArray[Any], first_row: int = 0) -> None:
    """A GPU reports a bad pivot as NaN, so that the host need not wait for each tile's status."""
    bad = np.flatnonzero(~np.isfinite(factor.diagonal()))
    if bad.size:
        raise not_positive_definite(first_row + int(bad[0]) + 1)


@cache
def _kernels_for(kind: str) -> object:
    return import_module(f"starloom.linalg.{kind}_kernels")


def _on_device(kind: str, name: str) -> Callable[..., None]:
    """The back end's library loads when a device first runs the kernel."""

    def body(*arguments: Any) -> None:
        getattr(_kernels_for(kind), name)(*arguments)

    return body


_FLOPS: dict[str, Callable[..., float]] = {
    "potrf": lambda a, first_row: a.shape[0] ** 3 / 3,
    "trsm": lambda t, transposed, b, left: t.shape[0] * b.size,
    "syrk": lambda a, c: a.size * c.shape[0],
    "gemm": lambda alpha, a, transpose_a, b, transpose_b, c: 2 * a.size * c.shape[1],
    "gemm_trsm": lambda a, b, t, c: 2 * a.size * c.shape[1] + t.shape[0] * c.size,
}


def _kernel(name: str, written: str, *kinds: str) -> Task[None]:
    error = not_positive_definite if name == "potrf" else None
    kernel = task(
        native(_on_cpu[name], error=error),
        name=name,
        modes={written: InOut},
        flops=_FLOPS[name],
        threads=1,
    )
    for kind in kinds:
        kernel.on(kind)(_on_device(kind, name))
    return kernel


_tasks = (
    _kernel("potrf", "a", "cuda"),
    _kernel("trsm", "b", "cuda"),
    _kernel("syrk", "c", "cuda", "opencl"),
    _kernel("gemm", "c", "cuda", "opencl"),
)
# c = (c - a @ b.T) @ inverse(t.T), on a CPU
gemm_trsm = _kernel("gemm_trsm", "c")


def kernels_on(*kinds: str, priority: int = 0, after: Future[None] | None = None) -> Kernels:
    return Kernels(*(kernel.options(on=kinds, priority=priority, after=after) for kernel in _tasks))


@task(flops=lambda a, b, c: 2 * a.size * c.shape[1], threads=1)
def multiply_add(a: In, b: In, c: InOut) -> None:
    """For the types that gemm lacks. Integers wrap round, so the order of the terms is moot."""
    c += a @ b


def has_gemm(dtype: np.dtype[Any]) -> bool:
    return dtype in (np.float32, np.float64)


def product_kernel(dtype: np.dtype[Any], kinds: tuple[str, ...]) -> Callable[..., Future[None]]:
    """c += a @ b, for a `c` of this type."""
    if not has_gemm(dtype):
        return multiply_add
    gemm = kernels_on(*kinds).gemm
    return lambda a, b, c: gemm(1.0, a, False, b, False, c)


def _clear(target: Out) -> None:
    target[...] = 0


copy, clear = MemoryTask("copy", assign), MemoryTask("clear", _clear)


@task
def check_pivots(factor: In, first_row: int, passed: Out) -> None:
    require_finite_pivots(factor, first_row)
    passed[...] = True
