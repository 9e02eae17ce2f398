"""The problems of the functions that NumPy has, each with NumPy's parameters.

One raises for a bad operand, and gives None for an unusual one, which NumPy's own code then gets.
NumPy computes in double precision whatever it is given, and so do these.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError, _linalg

from starloom.data.tiled import TiledArray
from starloom.linalg import algorithms
from starloom.linalg.problem import Output, Problem
from starloom.linalg.windows import Window

DType = np.dtype[Any]

_LARGEST_SMALL_SYSTEM = 24  # as in native/kernels/small_systems.hpp


def matmul(a: Any, b: Any, /) -> Problem | None:
    if not (a.ndim and b.ndim and a.dtype.kind in "biufc" and b.dtype.kind in "biufc"):
        return None
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"can't multiply shapes {a.shape} and {b.shape}")
    state = np.geterr()  # the kernels report no floating-point errors
    if "raise" in (state["over"], state["invalid"]) and not isinstance(a, TiledArray):
        return None
    result = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    dtype = np.dtype(np.float32) if result == np.float16 else result  # NumPy adds up in this
    shape = (*a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    left, right = a if a.ndim > 1 else as_columns(a).T, as_columns(b)
    (m, terms), n = left.shape[-2:], right.shape[-1]
    output = Output((m, n), result, None if len(shape) == 2 else shape)
    flops = 2.0 * m * n * terms * (1 if dtype.char in "fdFD" else 20)
    algorithm = partial(algorithms.matmul, dtype=dtype)
    return Problem("matmul", (left, right), [output], flops, algorithm, np.matmul, _or_scalar)


def cholesky(a: Any, /, *, upper: bool = False) -> Problem | None:
    n = order(a)
    if not (types := _types(a)):
        return None
    algorithm = partial(algorithms.cholesky, dtype=types[0], upper=upper, passes_nan=True)
    library = partial(np.linalg.cholesky, upper=upper)
    return Problem("cholesky", [a], [Output((n, n), types[1])], n**3 / 3, algorithm, library)


def solve(a: Any, b: Any) -> Problem | None:
    n = order(a)
    if not (types := _types(a, b)):
        return None
    columns, output = right_hand_sides(b, n, types[1])
    flops = 2 * n * n * (n / 3 + output.matrix[1])
    algorithm = partial(algorithms.solve, dtype=types[0])
    return _with_small_kernel(
        Problem("solve", (a, columns), [output], flops, algorithm, np.linalg.solve)
    )


def inv(a: Any) -> Problem | None:
    n = order(a)
    if not (types := _types(a)):
        return None
    algorithm = partial(algorithms.inv, dtype=types[0])
    outputs = [Output((n, n), types[1])]
    return _with_small_kernel(Problem("inv", [a], outputs, 8 / 3 * n**3, algorithm, np.linalg.inv))


def det(a: Any) -> Problem | None:
    n = order(a)
    if not (n and (types := _types(a))):
        return None
    algorithm, output = (
        partial(algorithms.determinant, dtype=types[0]),
        Output((1, 1), types[1], ()),
    )
    return Problem("det", [a], [output], 2 / 3 * n**3, algorithm, np.linalg.det, _or_scalar)


def slogdet(a: Any) -> Problem | None:
    if not (problem := det(a)):
        return None
    sign = problem.outputs[0]
    problem.outputs = [sign, sign._replace(dtype=np.finfo(sign.dtype).dtype)]
    problem.library = np.linalg.slogdet
    problem.pack = lambda *both: _linalg.SlogdetResult(*map(_or_scalar, both))
    return problem


def qr(a: Any, mode: str = "reduced") -> Problem | None:
    m, n = _matrix_shape(a)
    if mode not in ("reduced", "complete", "r") or not (m and n and (types := _types(a))):
        return None
    inner = m if mode == "complete" else min(m, n)
    shapes = [(inner, n)] if mode == "r" else [(m, inner), (inner, n)]
    problem = Problem(
        f"qr, {mode}",
        [a],
        [Output(shape, types[1]) for shape in shapes],
        2.0 * m * min(m, n) * sum(columns for _, columns in shapes),
        partial(algorithms.qr, dtype=types[0]),
        partial(np.linalg.qr, mode=mode),
    )
    if mode != "r":
        problem.pack = _linalg.QRResult
    return problem


def lstsq(a: Any, b: Any, rcond: float | None = None) -> Problem | None:
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(f"lstsq can't match arrays of shapes {a.shape} and {b.shape}")
    (m, n), count = a.shape, b.shape[1] if b.ndim == 2 else 1
    # Unless it is tall, nearly all the work is in singular values, and LAPACK has all cores.
    is_tall = m >= n if isinstance(a, TiledArray) else m >= 1.6 * n
    if not (n and count and is_tall and (types := _types(a, b))):
        return None
    real, rcond = (
        np.finfo(types[1]).dtype,
        np.finfo(float).eps * m if rcond is None else float(rcond),
    )
    outputs = [
        Output((n, count), types[1], (n,) if b.ndim == 1 else None),
        Output((1, count), real, (count,)),
        Output((1, 1), np.dtype(np.int32), ()),
        Output((1, n), real, (n,)),
    ]

    def pack(x: Any, residuals: Any, rank: Any, singular_values: Any) -> tuple[Any, ...]:
        rank = rank[()]
        return x, residuals if rank == n < m else np.empty(0, real), rank, singular_values

    return Problem(
        "lstsq",
        (a, as_columns(b)),
        outputs,
        2.0 * m * n * (n + 2 * count),
        partial(algorithms.lstsq, dtype=types[0], rcond=rcond),
        partial(np.linalg.lstsq, rcond=rcond),
        pack,
    )


def order(a: Any) -> int:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"expected a square matrix, not an array of shape {a.shape}")
    return int(a.shape[-1])


def right_hand_sides(b: Any, n: int, dtype: DType) -> tuple[Any, Output]:
    if not b.ndim or (columns := as_columns(b)).shape[-2] != n:
        raise ValueError(f"b must be a vector or matrix with {n} rows, not {b.shape}")
    return columns, Output(columns.shape[-2:], dtype, (n,) if b.ndim == 1 else None)


def as_columns(b: Any) -> Any:
    if b.ndim > 1:
        return b
    return Window.on(b) if isinstance(b, TiledArray) else b[:, None]


def _with_small_kernel(problem: Problem) -> Problem:
    (x,), batch = problem.outputs, problem.batch
    if (
        0 < len(batch) <= 6
        and not isinstance(problem.inputs[0], TiledArray)
        and 0 < min(x.matrix) <= max(x.matrix) <= _LARGEST_SMALL_SYSTEM
        and all(a.dtype == x.dtype and a.flags.aligned for a in problem.inputs)
    ):
        problem.for_stacks = algorithms.solve_small_stack
    return problem


def _matrix_shape(a: Any) -> tuple[int, int]:
    if a.ndim < 2:
        raise LinAlgError(f"expected a matrix, not an array of shape {a.shape}")
    return a.shape[-2], a.shape[-1]


def _types(*arrays: Any) -> tuple[DType, DType] | None:
    """The one to compute in, and the result's."""
    letters = [each.dtype.char for each in arrays]
    if not all(
        letter in "fdFD" or each.dtype.kind in "biu"
        for letter, each in zip(letters, arrays, strict=True)
    ):
        return None
    working = "D" if {"F", "D"} & {*letters} else "d"
    is_single = {*letters} <= {"f", "F"}
    return np.dtype(working), np.dtype({"d": "f", "D": "F"}[working] if is_single else working)


def _or_scalar(array: Any) -> Any:
    return array if array.ndim else array[()]
