"""The CUDA and OpenCL back ends. Their libraries are slow to import, so that waits until needed."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from starloom.devices.base import Adopted, BackEnd, Device, Unavailable

_DRIVER_NODES = ("nv", "kfd", "dri", "dxg", "accel", "mali", "kgsl", "galcore")


class _GpuLibrary(BackEnd):
    def may_have_devices(self) -> bool:
        return _has_driver()


class Cuda(_GpuLibrary):
    kind = "cuda"
    array_types = ("cupy.ndarray", "torch.Tensor")

    def devices(self) -> Sequence[Device]:
        extra = "'starloom[cuda]', or 'starloom[cuda12]' for a driver older than 580"
        with _importing("CuPy", f"its cuda extra: pip install {extra}"):
            from starloom.devices import cuda
        return cuda.devices()

    def adopt(self, array: Any) -> Adopted:
        self.devices()  # explains a missing CuPy, if the array is a tensor
        from starloom.devices import cuda

        return cuda.adopt(array)


class OpenCL(_GpuLibrary):
    kind = "opencl"
    array_types = ("pyopencl.Array",)

    def devices(self) -> Sequence[Device]:
        with _importing("PyOpenCL", "its opencl extra: pip install 'starloom[opencl]'"):
            from starloom.devices import opencl
        return opencl.devices()

    def is_wanted(self, device: Device, chosen: Sequence[Device]) -> bool:
        suits_cupy = device.details["vendor"].startswith(("NVIDIA", "Advanced Micro Devices"))
        is_taken = suits_cupy and any(other.kind == "cuda" for other in chosen)
        return not (device.is_cpu or is_taken)

    def adopt(self, array: Any) -> Adopted:
        from starloom.devices import opencl

        return opencl.adopt(array)


@contextmanager
def _importing(library: str, extra: str) -> Iterator[None]:
    remedy = f"Install Starloom with {extra}"
    if find_spec(library.lower()) is None:
        raise Unavailable(f"{library} is not installed", remedy)
    try:
        yield
    except ImportError as error:
        raise Unavailable(f"{library} does not load ({str(error).strip()})", remedy) from None


def _has_driver() -> bool:
    if sys.platform != "linux":
        return True
    nodes = [node for node in os.listdir("/dev") if not node.startswith(("nvme", "nvram"))]
    return any(node.startswith(_DRIVER_NODES) for node in nodes)
