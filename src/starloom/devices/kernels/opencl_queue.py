"""Array kernels on an OpenCL device."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl

from starloom.devices.base import Buffer, Event
from starloom.devices.kernels.description import GROUP, Target
from starloom.devices.kernels.products import opencl_source_for_arrays
from starloom.devices.kernels.queue import Kernel, Queue
from starloom.devices.kernels.source import NAME
from starloom.devices.opencl_events import OpenCLEvents

cl: Any = pyopencl


class OpenCLQueue(OpenCLEvents, Queue):
    def __init__(self, device: Any, has_float64: bool) -> None:
        if device.max_work_group_size < GROUP or not device.endian_little:
            raise RuntimeError(f"array kernels need groups of {GROUP} threads, and little-endian")
        self._device, self._context = device, cl.Context([device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, device, profiling)
        can, single = cl.device_fp_config, device.single_fp_config
        faithful = can.DENORM | can.INF_NAN | can.ROUND_TO_NEAREST
        divides = bool(single & can.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self.target = Target(
            "opencl", device.max_parameter_size, has_float64, single & faithful == faithful, divides
        )
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * divides]
        versions = device.platform.version, device.version, device.driver_version
        self.identity = repr((device.name, *versions, self._options))

    def compile(self, source: str) -> bytes:
        program = cl.Program(self._context, source).build(self._options, cache_dir=False)
        return bytes(program.binaries[0])

    def load(self, binary: bytes) -> Kernel:
        program = cl.Program(self._context, [self._device], [binary]).build(self._options)
        return cl.Kernel(program, NAME)

    def product(self, item_size: int, build: Callable[[str], Kernel]) -> Kernel:
        return build(opencl_source_for_arrays(item_size, self.target))

    def allocate(self, nbytes: int) -> tuple[Buffer, int]:
        try:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes), 0
        except cl.MemoryError as error:
            raise MemoryError(str(error)) from error

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, buffer, _host(address, nbytes), dst_offset=offset)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, _host(address, nbytes), buffer, src_offset=offset)

    def launch(self, kernel: Kernel, groups: int, words: bytes, buffers: Sequence[Buffer]) -> None:
        """The words get a buffer, since all arguments together may have only 1,024 bytes."""
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        arguments = [*buffers, cl.Buffer(self._context, flags, hostbuf=words)]
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * GROUP,), (GROUP,))

    def mark(self) -> Event:
        event = cl.enqueue_marker(self._queue)
        self._queue.flush()
        return event


def _host(address: int, nbytes: int) -> Any:
    """ctypes would make a new type for each length."""
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
