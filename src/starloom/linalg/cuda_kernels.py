"""The tile kernels on CUDA, in place, through cuBLAS and cuSOLVER.

Arrays arrive C-contiguous. Those libraries are column-major, so they see every matrix transposed:
a lower triangle is their upper one, and the factors of a product swap sides.
"""

import threading
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver

_UPPER = cublas.CUBLAS_FILL_MODE_UPPER
_OPERATION = {False: cublas.CUBLAS_OP_N, True: cublas.CUBLAS_OP_T}
_C_TYPES = {"f": "float", "d": "double"}


class _WorkerState(threading.local):
    """A device has one worker thread, so nothing here is shared or made again for each task."""

    def __init__(self) -> None:
        self.scalars: dict[tuple[float, str], Any] = {}
        self.workspace: Any = None
        self.status: Any = None
        self.module: Any = None


_state = _WorkerState()


def gemm(alpha: float, a: Any, transpose_a: bool, b: Any, transpose_b: bool, c: Any) -> None:
    rows, columns = c.shape
    depth = a.shape[0 if transpose_a else 1]
    operations = _OPERATION[transpose_b], _OPERATION[transpose_a]
    factors = (_scalar(alpha, c), *_matrix(b), *_matrix(a))
    _routine(cublas, "gemm", c)(
        _blas_handle(), *operations, columns, rows, depth, *factors, _scalar(1, c), *_matrix(c)
    )


def syrk(a: Any, c: Any) -> None:
    product = (_OPERATION[True], *a.shape, _scalar(-1, c), *_matrix(a))
    _routine(cublas, "syrk", c)(_blas_handle(), _UPPER, *product, _scalar(1, c), *_matrix(c))


def trsm(t: Any, transposed: bool, b: Any, left: bool) -> None:
    rows, columns = b.shape
    side = cublas.CUBLAS_SIDE_RIGHT if left else cublas.CUBLAS_SIDE_LEFT
    triangle = side, _UPPER, _OPERATION[transposed], cublas.CUBLAS_DIAG_NON_UNIT
    _routine(cublas, "trsm", b)(
        _blas_handle(), *triangle, columns, rows, _scalar(1, b), *_matrix(t), *_matrix(b)
    )


def potrf(a: Any, first_row: int) -> None:
    n = len(a)
    problem = (cupy.cuda.device.get_cusolver_handle(), _UPPER, n, *_matrix(a))
    count = _routine(cusolver, "potrf_bufferSize", a)(*problem)
    if _state.workspace is None or _state.workspace.nbytes < count * a.itemsize:
        _state.workspace = cupy.empty(count * a.itemsize, np.uint8)
    if _state.module is None:
        source = files("starloom.linalg").joinpath("finish_factor.cu").read_text()
        names = [f"finish_factor<{name}>" for name in _C_TYPES.values()]
        _state.module = cupy.RawModule(code=source, name_expressions=names)
        _state.status = cupy.empty(1, np.int32)
    _routine(cusolver, "potrf", a)(
        *problem, _state.workspace.data.ptr, count, _state.status.data.ptr
    )
    finish = _state.module.get_function(f"finish_factor<{_C_TYPES[a.dtype.char]}>")
    finish((n,), (256,), (a, np.int32(n), _state.status))


def _routine(library: Any, name: str, like: Any) -> Any:
    """CuPy's wrapper, which runs on the current stream."""
    return getattr(library, {"f": "s", "d": "d"}[like.dtype.char] + name)


def _blas_handle() -> int:
    return int(cupy.cuda.device.get_cublas_handle())


def _matrix(array: Any) -> tuple[int, int]:
    return array.data.ptr, array.shape[1]


def _scalar(value: float, like: Any) -> int:
    key = value, like.dtype.char
    if key not in _state.scalars:
        _state.scalars[key] = np.array(value, like.dtype)
    return int(_state.scalars[key].ctypes.data)
