"""Products on OpenCL, which has no BLAS of its own, with the kernel in gemm.cl."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl

from starloom.devices.base import Buffer
from starloom.devices.opencl import OpenCLDevice
from starloom.validate.engines.base import Accelerator, Launch
from starloom.validate.errors import Unsupported
from starloom.validate.gemm import Gemm

cl: Any = pyopencl

_SIDE = 64  # rows and columns of C for each group
_ROWS, _COLUMNS = 8, 4  # and for each work item
_C_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "int8": "char",
    "int32": "int",
}
# By input, output and compute type: the extension with which a device says that it has them.
_EXTENSIONS = {
    ("float32", "float32", "float32"): None,
    ("float64", "float64", "float64"): "cl_khr_fp64",
    ("float16", "float16", "float32"): "cl_khr_fp16",
    ("float16", "float32", "float32"): "cl_khr_fp16",
    ("int8", "int32", "int32"): "cl_khr_integer_dot_product",
}


class OpenCLEngine(Accelerator):
    device: OpenCLDevice

    def extensions(self) -> list[str]:
        self.device.open()
        return list(self.device.queue.device.extensions.split())

    def adapt(self, gemm: Gemm) -> Gemm:
        types = gemm.input, gemm.output, gemm.compute
        if types not in _EXTENSIONS:
            raise Unsupported(f"OpenCL has no {gemm.types} with sums in {gemm.compute}")
        if (needed := _EXTENSIONS[types]) and needed not in self.extensions():
            raise Unsupported(f"the device has no {gemm.types} (it lacks {needed})")
        return gemm

    def require_dtype(self, dtype: str) -> None:
        if dtype == "float64" and "cl_khr_fp64" not in self.extensions():
            raise Unsupported("the device has no float64 (it lacks cl_khr_fp64)")

    def allocate_mapped(self, nbytes: int) -> Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        return cl.Buffer(self.device.queue.context, flags, nbytes)

    def launcher(
        self, source: str, name: str, groups: tuple[int, int], lanes: int, arguments: Sequence[Any]
    ) -> Launch:
        queue = self.device.queue
        kernel = cl.Kernel(_built(queue.context, queue.device, source), name)
        items = groups[0] * lanes, groups[1]
        for position, argument in enumerate(arguments):
            kernel.set_arg(position, argument)
        return partial(cl.enqueue_nd_range_kernel, queue, kernel, items, (lanes, 1))

    @contextmanager
    def multipliers(
        self, gemm: Gemm, factors: Sequence[tuple[Buffer, Buffer]], c: Buffer
    ) -> Iterator[list[Launch]]:
        queue = self.device.queue
        program = _program(queue.context, queue.device, gemm.input, gemm.output, gemm.compute)
        group = (_SIDE // _ROWS, _SIDE // _COLUMNS, 1)
        items = (-(-gemm.m // _SIDE) * group[0], -(-gemm.n // _SIDE) * group[1], gemm.batch)
        launches: list[Launch] = []
        for a, b in factors:
            arguments = [*np.array([gemm.transa, gemm.transb, gemm.m, gemm.n, gemm.k], np.int32)]
            arguments += [*np.array([gemm.alpha, gemm.beta], gemm.compute)]
            for buffer, layout in zip((a, b, c), gemm.layouts, strict=True):
                arguments += [buffer, np.int64(layout.leading), np.int64(layout.stride)]
            kernel = cl.Kernel(program, "gemm")
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            launches.append(partial(cl.enqueue_nd_range_kernel, queue, kernel, items, group))
        yield launches


@cache
def _built(context: Any, device: Any, source: str) -> Any:
    return cl.Program(context, source).build(["-w"], [device])


@cache
def _program(context: Any, device: Any, input: str, output: str, compute: str) -> Any:
    settings = {
        "IN": _C_TYPES[input],
        "OUT": _C_TYPES[output],
        "SUM": _C_TYPES[compute],
        "HALF_IN": int(input == "float16"),
        "HALF_OUT": int(output == "float16"),
        "SIDE": _SIDE,
        "COLUMNS": _COLUMNS,
    }
    source = files("starloom.validate.engines").joinpath("gemm.cl").read_text()
    options = ["-w", *(f"-D{name}={value}" for name, value in settings.items())]
    return cl.Program(context, source).build(options, [device])
