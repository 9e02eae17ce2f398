"""The tasks that the algorithms are made of. Transposing a complex matrix conjugates it too.

| gemm(alpha, a, transpose_a, b, transpose_b, c) | c += alpha a b |
| syrk(alpha, a, c) | c += alpha a a', on and below the diagonal |
| trsm(t, transposed, b, left, lower, unit) | b = inverse(t) b if `left`, else b inverse(t) |
| gemm_trsm(a, b, t, c) | c = (c - a b') inverse(t'), for a lower triangle |
| potrf(a) | a = cholesky(a), with a zero for the first pivot that is not positive |
| getrf(a, pivots, first_row) | LAPACK's LU of a tall panel, with rows counted from `first_row` |
| swap_rows(a, pivots, first_row, backwards) | Swaps rows as getrf did, or undoes that |
| geqrt(a, r, t) | a becomes v, where the old a is (1 - v t v') r |
| reflect(v, t, transposed, c) | c -= v t v' c |
| gesv(a, b, x, are_regular) | Solves a stack of small systems, or with no b inverts it |
| csrmm(starts, columns, values, x, y) | y = a x, for some rows of a sparse matrix |
| mirror(a) | Copies the lower triangle to the upper one |
| diagonal(a, target) | Copies the diagonal to a row |
| identity(a, is_single, first_row, first_column) | Fills in a block of the identity matrix |
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import numpy as np

from starloom._core import Future, tile_kernels
from starloom.data.modes import In, InOut, Out
from starloom.linalg import blas
from starloom.linalg.windows import Window
from starloom.mpi.copying import MemoryTask
from starloom.tasks.decorator import task
from starloom.tasks.native_body import native
from starloom.tasks.task import Task

Kernel = Callable[..., Future[None]]

_ON_DEVICES = {
    "cuda": ("gemm", "syrk", "trsm", "potrf", "reflect"),
    "opencl": ("gemm", "syrk"),
}
_COMPUTING: dict[str, tuple[dict[str, object], Callable[..., float]]] = {
    "gemm": (
        {"c": InOut},
        lambda alpha, a, transpose_a, b, transpose_b, c: 2 * a.size * c.shape[1],
    ),
    "syrk": ({"c": InOut}, lambda alpha, a, c: a.size * len(c)),
    "trsm": ({"b": InOut}, lambda t, transposed, b, left, lower, unit: len(t) * b.size),
    "gemm_trsm": ({"c": InOut}, lambda a, b, t, c: 2 * a.size * c.shape[1] + len(t) * c.size),
    "potrf": ({"a": InOut}, lambda a: len(a) ** 3 / 3),
    "getrf": ({"a": InOut, "pivots": Out}, lambda a, pivots, first_row: _panel_flops(a)),
    "geqrt": ({"a": InOut, "r": Out, "t": Out}, lambda a, r, t: 2 * _panel_flops(a)),
    "reflect": ({"c": InOut}, lambda v, t, transposed, c: (4 * v.size + 2 * t.size) * c.shape[1]),
    "gesv": (
        {"x": Out, "are_regular": Out},
        lambda a, b, x, are_regular: a.size * (a.shape[-1] * 2 / 3 + 2 * x.shape[-1]),
    ),
    "csrmm": ({"y": Out}, lambda starts, columns, values, x, y: 2 * values.size * y.shape[1]),
}
_MOVING: dict[str, dict[str, object]] = {
    **{name: {"target": Out} for name in ("copy", "clear", "diagonal")},
    **{name: {"a": InOut} for name in ("swap_rows", "mirror")},
    "identity": {"a": Out},
}


def has_blas(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "fdFD" and dtype.isnative


class Kernels:
    """Has each task as an attribute, for matrices of one type."""

    def __init__(
        self, dtype: np.dtype[Any], kinds: tuple[str, ...], on_windows: bool, priority: int = 0
    ) -> None:
        self._settings = dtype, kinds, on_windows, priority

    def __getattr__(self, name: str) -> Kernel:
        dtype, kinds, on_windows, priority = self._settings
        kernel: Kernel
        if name == "gemm" and not has_blas(dtype):
            kernel = _multiply_by_numpy
        elif name in _COMPUTING:
            full = f"complex_{name}" if dtype.kind == "c" else name
            usable = [kind for kind in kinds if kind == "cpu" or full in _ON_DEVICES[kind]]
            kernel = computing_task(full).options(on=usable or "cpu", priority=priority)
        else:
            kernel = _moving_task(name).options(priority=priority)
        vars(self)[name] = kernel = partial(call_on_windows, kernel) if on_windows else kernel
        return kernel


def call_on_windows(kernel: Callable[..., Future[Any]], *arguments: Any) -> Future[Any]:
    return kernel(*[each.data() if type(each) is Window else each for each in arguments])


@cache
def computing_task(name: str) -> Task[None]:
    modes, flops = _COMPUTING[name.removeprefix("complex_")]
    counted = _times_four(flops) if name not in _COMPUTING else flops
    kernel = task(native(_on_cpu()[name]), name=name, modes=modes, flops=counted, threads=1)
    for kind, names in _ON_DEVICES.items():
        if name in names:
            kernel.on(kind)(_on_device(kind, name))
    return kernel


@cache
def _moving_task(name: str) -> MemoryTask:
    if name == "convert":
        return MemoryTask(name, _convert)
    return MemoryTask(name, native(_on_cpu()[name]), modes=_MOVING[name], threads=1)


@cache
def _on_cpu() -> dict[str, object]:
    return tile_kernels(blas.finder())


def _panel_flops(a: Any) -> float:
    return float((len(a) - a.shape[1] / 3) * a.shape[1] ** 2)


def _times_four(flops: Callable[..., float]) -> Callable[..., float]:
    return wraps(flops)(lambda *arguments, **named: 4 * flops(*arguments, **named))


def _on_device(kind: str, name: str) -> Callable[..., None]:
    """The back end's library loads when a device first runs the kernel."""

    def body(*arguments: Any) -> None:
        getattr(_kernels_for(kind), name)(*arguments)

    return body


@cache
def _kernels_for(kind: str) -> object:
    return import_module(f"starloom.linalg.{kind}_kernels")


def _convert(source: In, target: Out) -> None:
    with np.errstate(all="ignore"):
        target[...] = source


@task(flops=lambda a, b, c: 2 * a.size * c.shape[1], threads=1)
def multiply_add(a: In, b: In, c: InOut) -> None:
    """For the types that BLAS lacks. Integers wrap round, so the order of the terms is moot."""
    with np.errstate(all="ignore"):
        c += a @ b


def _multiply_by_numpy(_: float, a: Any, __: bool, b: Any, ___: bool, c: Any) -> Future[None]:
    return multiply_add(a, b, c)
