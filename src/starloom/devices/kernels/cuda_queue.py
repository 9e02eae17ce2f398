"""Array kernels on a CUDA device, through CuPy's bindings of NVRTC and the driver."""

import ctypes
from collections.abc import Sequence

import cupy
import numpy as np
from cupy.cuda import compiler, driver, nvrtc, runtime

from starloom.devices import cuda_bodies
from starloom.devices.base import Buffer, Event
from starloom.devices.cuda_context import Context, Resource
from starloom.devices.kernels.description import GROUP, Target
from starloom.devices.kernels.queue import Kernel, Queue
from starloom.devices.kernels.source import NAME

# `cupy.RawKernel` would add -ftz=true, which loses denormals.
OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "-w")
_LARGEST_STAGED = 64 << 10


def compile_for(architecture: str, source: str) -> bytes:
    """It needs no GPU."""
    binary, _ = compiler.compile_using_nvrtc(source, OPTIONS, architecture, cache_in_memory=True)
    return bytes(binary)


class CudaQueue(Queue):
    """It calls the driver itself, for which a thread must push even the first GPU's context."""

    target = Target("cuda")

    def __init__(self, name: str, context: Context) -> None:
        self._context = context
        with context:
            self._stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            self._architecture = cupy.cuda.Device(context.ordinal).compute_capability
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
