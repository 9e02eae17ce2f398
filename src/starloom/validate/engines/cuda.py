"""Products on CUDA and ROCm: float32 and float64 through CuPy's BLAS, the rest through BLASLt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from starloom.devices.base import Buffer
from starloom.devices.cuda import CudaDevice
from starloom.validate.engines import blaslt
from starloom.validate.engines.base import Accelerator, Engine, Launch, Wait
from starloom.validate.errors import Unsupported
from starloom.validate.gemm import Gemm, dtype_of

# Older GPUs lack the types, or would run them as float32 and so be judged on the wrong thing.
_FIRST_CAPABILITY = {
    "float16": (5, 3),
    "int8": (6, 1),
    "bfloat16": (8, 0),
    "tf32": (8, 0),
    "float8_e4m3fn": (8, 9),
    "float8_e5m2": (8, 9),
}
_MI300_TYPES = {"float8_e4m3fn": "float8_e4m3fnuz", "float8_e5m2": "float8_e5m2fnuz"}


class CudaEngine(Accelerator):
    device: CudaDevice

    def __init__(self, device: CudaDevice, ordinal: int) -> None:
        super().__init__(device, ordinal)
        self._ordinal = ordinal
        self._properties = runtime.getDeviceProperties(ordinal)
        self._vendor = blaslt.AMD if runtime.is_hip else blaslt.NVIDIA

    def adapt(self, gemm: Gemm) -> Gemm:
        if gemm.is_plain:
            return gemm
        for type in (gemm.input, gemm.output):
            dtype_of(type)
        blaslt.library(self._vendor)
        return self._for_amd(gemm) if runtime.is_hip else self._for_nvidia(gemm)

    def _for_nvidia(self, gemm: Gemm) -> Gemm:
        capability = self._properties["major"], self._properties["minor"]
        if capability < (first := _FIRST_CAPABILITY.get(gemm.precision, (0, 0))):
            needs, has = (".".join(map(str, version)) for version in (first, capability))
            raise Unsupported(f"{gemm.precision} needs compute capability {needs}; this is {has}")
        if gemm.output.startswith("float8") and gemm.beta != 0:
            raise Unsupported("cuBLASLt cannot add to fp8: set beta to 0, or an out_data_type")
        return gemm

    def _for_amd(self, gemm: Gemm) -> Gemm:
        architecture = self._properties.get("gcnArchName", b"")
        if isinstance(architecture, bytes):
            architecture = architecture.decode()
        if gemm.compute == "tf32" and not architecture.startswith(("gfx94", "gfx95")):
            raise Unsupported(f"tf32 needs gfx942 or gfx950; this is {architecture}")
        types = _MI300_TYPES if architecture.startswith("gfx94") else {}
        input, output = (types.get(type, type) for type in (gemm.input, gemm.output))
        return replace(gemm, input=input, output=output)

    def _finish_computing(self) -> None:
        self.device.stream.synchronize()  # our events sleep, and waking up would be timed too

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """With unified addressing, a kernel reaches pinned memory by the host's own address."""
        memory = self.host_memory(nbytes)
        mapped = cupy.cuda.UnownedMemory(memory.ctypes.data, nbytes, memory, self._ordinal)
        return cupy.cuda.MemoryPointer(mapped, 0)

    def fetcher(
        self, target: Buffer, other: Engine, source: Buffer, nbytes: int
    ) -> Callable[[], Wait]:
        """On a stream of its own, so that copies from several peers arrive at the same time."""
        with cupy.cuda.Device(self._ordinal):
            stream = cupy.cuda.Stream(non_blocking=True)

        def start() -> Wait:
            with cupy.cuda.Device(self._ordinal):
                ends = target.ptr, self._ordinal, source.ptr, source.device_id
                runtime.memcpyPeerAsync(*ends, nbytes, stream.ptr)
            return stream.synchronize  # type: ignore[no-any-return]

        return start

    def launcher(
        self, source: str, name: str, groups: tuple[int, int], lanes: int, arguments: Sequence[Any]
    ) -> Launch:
        kernel = _kernel(source, name, self._ordinal)
        values = tuple(x if isinstance(x, np.generic) else np.uint64(x.ptr) for x in arguments)

        def launch() -> None:
            with cupy.cuda.Device(self._ordinal):
                kernel(groups, (lanes,), values, stream=self.device.stream)

        return launch

    def extra_bytes(self, gemm: Gemm) -> int:
        unread = blaslt.unread_c(self._vendor, gemm)
        return self._vendor.workspace_bytes + (unread.nbytes if unread else 0)

    @contextmanager
    def multipliers(
        self, gemm: Gemm, factors: Sequence[tuple[Buffer, Buffer]], c: Buffer
    ) -> Iterator[list[Launch]]:
        if gemm.is_plain:
            scalars = np.array([gemm.alpha, gemm.beta], gemm.input)  # alive until the block ends
            yield [_plain(gemm, scalars.ctypes.data, a.ptr, b.ptr, c.ptr) for a, b in factors]
            return
        with blaslt.Matmul(self._vendor, gemm, self.allocate) as matmul:
            stream = self.device.stream.ptr
            yield [matmul.launcher(a.ptr, b.ptr, c.ptr, stream) for a, b in factors]


@cache
def _module(source: str, ordinal: int) -> Any:
    return cupy.RawModule(code=source)


@cache
def _kernel(source: str, name: str, ordinal: int) -> Any:
    with cupy.cuda.Device(ordinal):
        return _module(source, ordinal).get_function(name)


def _plain(gemm: Gemm, scalars: int, *addresses: int) -> Launch:
    """CuPy's wrappers run on the current stream."""
    from cupy_backends.cuda.libs import cublas

    batched = gemm.batch > 1
    a, b, c = (
        (address, layout.leading, layout.stride)[: 3 if batched else 2]
        for address, layout in zip(addresses, gemm.layouts, strict=True)
    )
    name = {"float32": "sgemm", "float64": "dgemm"}[gemm.input]
    operations = [
        cublas.CUBLAS_OP_T if t else cublas.CUBLAS_OP_N for t in (gemm.transa, gemm.transb)
    ]
    alpha, beta = scalars, scalars + dtype_of(gemm.input).itemsize
    handle = cupy.cuda.device.get_cublas_handle()
    arguments = (handle, *operations, gemm.m, gemm.n, gemm.k, alpha, *a, *b, beta, *c)
    if batched:
        return partial(getattr(cublas, f"{name}StridedBatched"), *arguments, gemm.batch)
    return partial(getattr(cublas, name), *arguments)
