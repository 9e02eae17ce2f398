"""The tile kernels on CUDA, in place, through cuBLAS and cuSOLVER.

Arrays arrive C-contiguous. Those libraries are column-major, so they see every matrix transposed:
a lower triangle is their upper one, and the factors of a product swap sides.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver

_UPPER = cublas.CUBLAS_FILL_MODE_UPPER
_OPERATION = {False: cublas.CUBLAS_OP_N, True: cublas.CUBLAS_OP_T}
_C_TYPES = {"f": "float", "d": "double"}
_constant = cache(np.array)  # cuBLAS takes scalars by their address, so they must stay alive


def gemm(alpha: float, a: Any, transpose_a: bool, b: Any, transpose_b: bool, c: Any) -> None:
    rows, columns = c.shape
    depth = a.shape[0 if transpose_a else 1]
    operations = _OPERATION[transpose_b], _OPERATION[transpose_a]
    factors = (_scalar(alpha, c), *_matrix(b), *_matrix(a))
    _routine(cublas, "gemm", c)(
        _blas_handle(), *operations, columns, rows, depth, *factors, _scalar(1, c), *_matrix(c)
    )


def syrk(alpha: float, a: Any, c: Any) -> None:
    product = (_OPERATION[True], *a.shape, _scalar(alpha, c), *_matrix(a))
    _routine(cublas, "syrk", c)(_blas_handle(), _UPPER, *product, _scalar(1, c), *_matrix(c))


def trsm(t: Any, transposed: bool, b: Any, left: bool, lower: bool, unit: bool) -> None:
    rows, columns = b.shape
    side = cublas.CUBLAS_SIDE_RIGHT if left else cublas.CUBLAS_SIDE_LEFT
    fill = _UPPER if lower else cublas.CUBLAS_FILL_MODE_LOWER
    diagonal = cublas.CUBLAS_DIAG_UNIT if unit else cublas.CUBLAS_DIAG_NON_UNIT
    triangle = side, fill, _OPERATION[transposed], diagonal
    _routine(cublas, "trsm", b)(
        _blas_handle(), *triangle, columns, rows, _scalar(1, b), *_matrix(t), *_matrix(b)
    )


def reflect(v: Any, t: Any, transposed: bool, c: Any) -> None:
    along, scaled = cupy.zeros((2, len(t), c.shape[1]), c.dtype)
    gemm(1, v, True, c, False, along)
    gemm(1, t, transposed, along, False, scaled)
    gemm(-1, v, False, scaled, False, c)


def potrf(a: Any) -> None:
    n = len(a)
    problem = (cupy.cuda.device.get_cusolver_handle(), _UPPER, n, *_matrix(a))
    count = _routine(cusolver, "potrf_bufferSize", a)(*problem)
    workspace, status = cupy.empty(count, a.dtype), cupy.empty(1, np.int32)
    _routine(cusolver, "potrf", a)(*problem, workspace.data.ptr, count, status.data.ptr)
    _finish_factor(a.dtype.char)((n,), (256,), (a, np.int32(n), status))


@cache
def _finish_factor(letter: str) -> Any:
    source = files("starloom.linalg").joinpath("finish_factor.cu").read_text()
    name = f"finish_factor<{_C_TYPES[letter]}>"
    return cupy.RawModule(code=source, name_expressions=[name]).get_function(name)


def _routine(library: Any, name: str, like: Any) -> Any:
    """CuPy's wrapper, which runs on the current stream."""
    return getattr(library, {"f": "s", "d": "d"}[like.dtype.char] + name)


def _blas_handle() -> int:
    return int(cupy.cuda.device.get_cublas_handle())


def _matrix(array: Any) -> tuple[int, int]:
    return array.data.ptr, array.shape[1]


def _scalar(value: float, like: Any) -> int:
    return int(_constant(value, like.dtype.char).ctypes.data)
