"""A stand-in for CuPy and two GPUs, for machines that have none. Load it with `pytest -p`.

Device memory is host memory, all work happens at once, and cuBLAS is the Fortran BLAS, which has
the same conventions. It checks the back end's arguments, transpositions and pinning. It can't show
that streams are ordered, or that the real driver agrees.
"""

import ctypes
import sys
import threading
import time
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from starloom.runtime import capsule_address

_current = threading.local()
_pinned = {}  # address to size


class Device:
    def __init__(self, ordinal):
        self.id = ordinal

    def __enter__(self):
        self._outer = getattr(_current, "device", 0)
        self.use()

    def __exit__(self, *_):
        _current.device = self._outer

    def use(self):
        _current.device = self.id


class Stream:
    def __init__(self, non_blocking):
        self.ptr = getattr(_current, "device", 0)

    def __enter__(self):
        self.use()

    def __exit__(self, *_):
        pass

    def use(self):
        assert self.ptr == getattr(_current, "device", 0), "a stream of another device"

    def wait_event(self, event):
        assert event.recorded_ms is not None

    def synchronize(self):
        pass


class Event:
    def __init__(self, block, disable_timing):
        self.timed, self.recorded_ms = not disable_timing, None

    def record(self, stream):
        stream.use()
        self.recorded_ms = time.perf_counter() * 1e3

    def synchronize(self):
        assert self.recorded_ms is not None

    def ms_until(self, end):
        assert self.timed
        assert end.timed
        return end.recorded_ms - self.recorded_ms


class MemoryPointer:
    def __init__(self, memory, offset):
        self.memory, self.ptr = memory, memory.ctypes.data + offset
        self.device_id = getattr(_current, "device", 0)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """Not an ndarray, so that it can't be taken for host data."""

    __module__ = "cupy"
    device = Device(0)

    def __init__(self, shape, dtype, memptr=None):
        self._values = np.ndarray(shape, dtype, memptr and memptr.memory)

    @classmethod
    def of(cls, values):
        array = cls.__new__(cls)
        array._values = np.asarray(values)
        return array

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def get(self):
        return np.array(self._values, order="C")

    def set(self, values):
        self._values[...] = values

    def ravel(self):
        return Array.of(self._values.ravel())

    def reshape(self, shape):
        return Array.of(self._values.reshape(shape))

    def __dlpack__(self):
        raise NotImplementedError("CuPy arrays are used as they are")

    def __getattr__(self, name):
        if name not in ("shape", "strides", "dtype", "size", "nbytes", "itemsize", "flags", "fill"):
            raise AttributeError(name)
        return getattr(self._values, name)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return Array.of(self._values[_plain(index)])

    def __setitem__(self, index, values):
        self._values[index] = _plain(values)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        result = ufunc(*map(_plain, inputs), out=out and _plain(out[0]))
        return out[0] if out else Array.of(result)

    def __array_function__(self, function, types, args, kwargs):
        return Array.of(function(*args, **kwargs))


def _plain(value):
    return value._values if isinstance(value, Array) else value


Array.__name__ = "ndarray"


def _pinned_memory(size, flags):
    memory = np.zeros(size, np.uint8)
    _pinned[memory.ctypes.data] = size
    return memory


def _copy_2d(target, target_pitch, source, source_pitch, width, height, kind, stream):
    assert stream == _current.device, "a stream of another device"
    host, pitch = (source, source_pitch) if kind == 1 else (target, target_pitch)
    end = host + (height - 1) * pitch + width
    assert any(a <= host and end <= a + size for a, size in list(_pinned.items())), "not pinned"
    for row in range(height):
        ctypes.memmove(target + row * target_pitch, source + row * source_pitch, width)


def _fortran(library, name, kinds, _handle, *arguments):
    """`kinds` has a letter for each argument: i for an integer, p for a pointer, or flags."""
    values = []
    for kind, argument in zip(kinds.split(), arguments, strict=True):
        if kind == "i":
            values.append(ctypes.byref(ctypes.c_int(argument)))
        else:
            values.append(ctypes.c_void_p(argument) if kind == "p" else kind[argument].encode())
    ctypes.CFUNCTYPE(None)(capsule_address(library.__pyx_capi__[name]))(*values)


def _potrf(name, handle, triangle, n, a, leading, _work, _count, status):
    _fortran(cython_lapack, name, "LU i p i p", handle, triangle, n, a, leading, status)


def _batched_gemm(name, handle, transa, transb, m, n, k, alpha, *rest):
    a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, count = rest
    for member in range(count):
        step = member * {"sgemm": 4, "dgemm": 8}[name]
        factors = a + step * stride_a, lda, b + step * stride_b, ldb
        sizes = handle, transa, transb, m, n, k
        getattr(cublas, name)(*sizes, alpha, *factors, beta, c + step * stride_c, ldc)


def _finish_factor(_grid, _block, arguments):
    a, n, (status,) = map(_plain, arguments)
    a[np.triu_indices(n, 1)] = 0
    for row in range(status - 1, n) if status else ():
        a[row, row] = np.nan


PROPERTIES = {"name": b"No GPU", "totalGlobalMem": 1 << 30, "major": 9, "minor": 0}
runtime = SimpleNamespace(
    CUDARuntimeError=RuntimeError,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
    getDeviceCount=lambda: 2,
    is_hip=False,
    getDeviceProperties=lambda _: PROPERTIES,
    deviceGetPCIBusId=lambda ordinal: f"0000:0{ordinal}:00.0",
    deviceCanAccessPeer=lambda a, b: a != b,
    deviceEnablePeerAccess=lambda peer: None,
    memGetInfo=lambda: (1 << 30, 1 << 30),
    hostRegister=lambda address, size, flags: _pinned.__setitem__(address, size),
    hostUnregister=_pinned.pop,
    memcpy2DAsync=_copy_2d,
    memcpyAsync=lambda to, source, n, kind, stream: _copy_2d(to, n, source, n, n, 1, kind, stream),
    memcpyPeerAsync=lambda to, _, source, __, n, stream: ctypes.memmove(to, source, n),
)
cublas = SimpleNamespace(
    CUBLAS_FILL_MODE_UPPER=1,
    CUBLAS_OP_N=0,
    CUBLAS_OP_T=1,
    CUBLAS_SIDE_LEFT=0,
    CUBLAS_SIDE_RIGHT=1,
    CUBLAS_DIAG_NON_UNIT=0,
    **{
        precision + name: partial(_fortran, cython_blas, precision + name, kinds)
        for precision in "sd"
        for name, kinds in {
            "gemm": "NT NT i i i p p i p i p p i",
            "syrk": "LU NT i i p p i p p i",
            "trsm": "LR LU NT NU i i p p i p i",
        }.items()
    },
    **{f"{name}StridedBatched": partial(_batched_gemm, name) for name in ("sgemm", "dgemm")},
)
cusolver = SimpleNamespace(
    **{f"{precision}potrf": partial(_potrf, f"{precision}potrf") for precision in "sd"},
    **{f"{precision}potrf_bufferSize": lambda *_: 8 for precision in "sd"},
)
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    Event=Event,
    Memory=lambda size: np.full(size, 0xA5, np.uint8),
    MemoryPointer=MemoryPointer,
    PinnedMemory=_pinned_memory,
    PinnedMemoryPointer=lambda memory, offset: memory[offset:].data,
    get_current_stream=lambda: Stream(False),
    get_elapsed_time=Event.ms_until,
    device=SimpleNamespace(get_cublas_handle=lambda: 1, get_cusolver_handle=lambda: 2),
    runtime=runtime,
)
MODULES = {
    "cupy": {
        "cuda": cuda,
        "ndarray": Array,
        "empty": Array,
        "asarray": lambda values: Array.of(np.array(values)),
        "RawModule": lambda code, name_expressions: SimpleNamespace(
            get_function=dict.fromkeys(name_expressions, _finish_factor).__getitem__
        ),
    },
    "cupy.cuda": vars(cuda),
    "cupy_backends.cuda.libs": {"cublas": cublas, "cusolver": cusolver},
}
for name, contents in MODULES.items():
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))
