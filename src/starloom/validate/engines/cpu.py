"""The CPU cores as one device, through the BLAS that `sl.linalg` calls."""

import ctypes
import platform
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
from scipy.linalg import cython_blas
from threadpoolctl import threadpool_info, threadpool_limits

from starloom.devices import cpu
from starloom.models import cpu_hardware
from starloom.tasks.native_body import capsule_address
from starloom.validate.engines.base import Engine, Launch, Memory
from starloom.validate.engines.host_kernels import host_kernels
from starloom.validate.engines.kernels import Kernels
from starloom.validate.errors import Unsupported
from starloom.validate.gemm import Gemm

_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
_REALS = {"float32": ("sgemm", ctypes.c_float), "float64": ("dgemm", ctypes.c_double)}
# BLAS may be built for 32-bit or 64-bit integers. With the low half first, this serves both.
_BlasInt = ctypes.c_int64 if sys.byteorder == "little" else ctypes.c_int


class CpuEngine(Engine):
    kind = label = "cpu"
    threads: int

    def __init__(self) -> None:
        self.name = cpu.model_name() or platform.machine()
        self.hardware = cpu_hardware()
        self.identity = f"cpu {sum(1 << core for core in cpu.affinity()):x}"
        allowed = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        self.threads = min([cpu.usable_cores(), *allowed])  # OMP_NUM_THREADS and the like hold

    def adapt(self, gemm: Gemm) -> Gemm:
        if not gemm.is_plain:
            raise Unsupported(f"the CPU's BLAS has no {gemm.types}, only float32 and float64")
        return gemm

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with threadpool_limits(self.threads), ThreadPoolExecutor(self.threads) as self._copiers:
            yield

    def host_memory(self, nbytes: int) -> Memory:
        # Rates are lower on memory that starts inside a cache line or a huge page.
        unit = _HUGE_PAGE if nbytes >= _HUGE_PAGE else _CACHE_LINE
        block = np.empty(nbytes + unit, np.uint8)
        return block[-block.ctypes.data % unit :][:nbytes]

    def allocate(self, nbytes: int) -> Memory:
        return self.host_memory(nbytes)

    def buffer_for(self, memory: Memory) -> Memory:
        return memory

    def upload(self, buffer: Memory, memory: Memory) -> None:
        if buffer is not memory:
            self.copy(buffer, memory, memory.nbytes)

    def download(self, buffer: Memory, memory: Memory) -> None:
        self.upload(memory, buffer)

    def copy(self, target: Memory, source: Memory, nbytes: int) -> None:
        """Copies on all cores, since one can't fill the memory channels."""
        if (count := min(self.threads, nbytes >> 22)) < 2:
            np.copyto(target, source)
        else:
            parts = (np.array_split(memory, count) for memory in (target, source))
            list(self._copiers.map(np.copyto, *parts))

    def kernels(self) -> AbstractContextManager[Kernels]:
        return host_kernels(self.threads or 1)

    @contextmanager
    def multipliers(
        self, gemm: Gemm, factors: Sequence[tuple[Memory, Memory]], c: Memory
    ) -> Iterator[list[Launch]]:
        yield [_multiplier(gemm, a, b, c) for a, b in factors]

    def finish(self) -> None:
        """Everything is done by the time its call returns."""


def _multiplier(gemm: Gemm, *matrices: Memory) -> Launch:
    name, real = _REALS[gemm.input]
    # SciPy's Python wrappers hold the GIL, so Ctrl-C would wait for the call.
    routine = ctypes.CFUNCTYPE(None)(capsule_address(vars(cython_blas)["__pyx_capi__"][name]))
    flags = [b"T" if transposed else b"N" for transposed in (gemm.transa, gemm.transb)]
    sizes = (gemm.m, gemm.n, gemm.k, *(layout.leading for layout in gemm.layouts))
    m, n, k, lda, ldb, ldc = (ctypes.byref(_BlasInt(size)) for size in sizes)
    alpha, beta = (ctypes.byref(real(factor)) for factor in (gemm.alpha, gemm.beta))

    def arguments(member: int) -> tuple[object, ...]:
        a, b, c = (
            ctypes.c_void_p(matrix.ctypes.data + member * layout.stride * ctypes.sizeof(real))
            for matrix, layout in zip(matrices, gemm.layouts, strict=True)
        )
        return *flags, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc

    members = [arguments(member) for member in range(gemm.batch)]

    def batch() -> None:
        for member in members:
            routine(*member)

    return batch if gemm.batch > 1 else partial(routine, *members[0])
