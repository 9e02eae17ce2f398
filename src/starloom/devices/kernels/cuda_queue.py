"""Array kernels on a CUDA device, through CuPy's bindings of NVRTC and the driver."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import compiler, driver, nvrtc, runtime

from starloom.devices import cuda_bodies
from starloom.devices.base import Buffer, Event
from starloom.devices.cuda_context import Context, Resource
from starloom.devices.kernels.description import GROUP, Target
from starloom.devices.kernels.products import blas_layout
from starloom.devices.kernels.queue import Kernel, Queue
from starloom.devices.kernels.source import NAME

# `cupy.RawKernel` would add -ftz=true, which loses denormals.
OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "-w")
_LARGEST_STAGED = 64 << 10
_LONG_PARAMETERS = 32764  # bytes, from CUDA 12.1 and compute capability 7.0 on


def compile_for(architecture: str, source: str) -> bytes:
    """It needs no GPU."""
    binary, _ = compiler.compile_using_nvrtc(source, OPTIONS, architecture, cache_in_memory=True)
    return bytes(binary)


class _Product:
    """cuBLAS is column-major, so it sees each matrix transposed, and the factors swap sides."""

    def __init__(self, item_size: int, stream: Any) -> None:
        from cupy_backends.cuda.libs import cublas

        letter = "d" if item_size == 8 else "s"
        self._one, self._stack = (
            getattr(cublas, f"{letter}gemm{n}") for n in ("", "StridedBatched")
        )
        self._operations = cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T
        self._scalars = np.array([1, 0], f"f{item_size}")
        self._handle, self._stream = cublas.create(), stream

    def launch(self, words: bytes) -> None:
        a, b, c, _, _, count, rows, columns, depth, *strides = struct.unpack("18q", words)
        left = blas_layout(rows, depth, *strides[1:3])
        right = blas_layout(depth, columns, *strides[4:6])
        assert left is not None
        assert right is not None
        operations = (self._operations[each.is_transposed] for each in (right, left))
        one = self._scalars.ctypes.data
        problem = self._handle, *operations, columns, rows, depth, one
        first, second = (b, right.leading), (a, left.leading)
        result = one + self._scalars.itemsize, c, columns
        previous = cupy.cuda.get_current_stream()
        self._stream.use()  # CuPy's wrappers give the handle the current stream
        try:
            if count == 1:
                self._one(*problem, *first, *second, *result)
            else:
                self._stack(
                    *problem, *first, strides[3], *second, strides[0], *result, strides[6], count
                )
        finally:
            previous.use()


class CudaQueue(Queue):
    """It calls the driver itself, for which a thread must push even the first GPU's context."""

    def __init__(self, name: str, context: Context) -> None:
        self._context = context
        with context:
            self._cupy_stream = cupy.cuda.Stream(non_blocking=True)
            self._stream = self._cupy_stream.ptr
            self._architecture = cupy.cuda.Device(context.ordinal).compute_capability
            is_new = nvrtc.getVersion() >= (12, 1) and runtime.driverGetVersion() >= 12010
        takes_more = is_new and int(self._architecture) >= 70
        self.target = Target("cuda", _LONG_PARAMETERS) if takes_more else Target("cuda")
        self.identity = repr((name, self._architecture, nvrtc.getVersion(), OPTIONS))
        self._parameter = ctypes.c_char_p()
        self._parameters = ctypes.addressof(self._parameter)

    def compile(self, source: str) -> bytes:
        with self._context:
            return compile_for(self._architecture, source)

    def load(self, binary: bytes) -> Kernel:
        """The module is never unloaded, since its kernel may be in the queue."""
        with self._context:
            return driver.moduleGetFunction(driver.moduleLoadData(binary), NAME)

    def product(self, item_size: int, build: Callable[[str], Kernel]) -> Kernel:
        with self._context:
            return _Product(item_size, self._cupy_stream)

    def allocate(self, nbytes: int) -> tuple[Buffer, int]:
        with self._context:
            buffer = Resource(self._context, cuda_bodies.malloc(nbytes), runtime.free)
        return buffer, buffer.ptr

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        target, direction = buffer.ptr + offset, runtime.memcpyHostToDevice
        if nbytes > _LARGEST_STAGED:
            return self._copy(target, address, nbytes, direction)
        # The driver has read pageable memory when the call returns, so the queue need not drain.
        pageable = np.frombuffer(ctypes.string_at(address, nbytes), np.uint8)
        with self._context:
            runtime.memcpyAsync(target, pageable.ctypes.data, nbytes, direction, self._stream)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        self._copy(address, buffer.ptr + offset, nbytes, runtime.memcpyDeviceToHost)

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        with self._context:
            runtime.memcpyAsync(target, source, nbytes, direction, self._stream)
            runtime.streamSynchronize(self._stream)  # someone may have pinned the host's memory

    def launch(self, kernel: Kernel, groups: int, words: bytes, buffers: Sequence[Buffer]) -> None:
        self._parameter.value = words
        with self._context:
            if type(kernel) is _Product:
                return kernel.launch(words)
            driver.launchKernel(
                kernel, groups, 1, 1, GROUP, 1, 1, 0, self._stream, self._parameters, 0
            )

    def mark(self) -> Event:
        """A wait for it spins, since a time loop may wait for a reduction in each step."""
        with self._context:
            event = Resource(self._context, runtime.eventCreateWithFlags(0), runtime.eventDestroy)
            runtime.eventRecord(event.ptr, self._stream)
        return event

    def wait(self, event: Event) -> None:
        with self._context:
            runtime.eventSynchronize(event.ptr)

    def seconds_between(self, start: Event, end: Event) -> float:
        with self._context:
            return float(runtime.eventElapsedTime(start.ptr, end.ptr)) * 1e-3
