"""What a load needs from a device."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.devices.base import Buffer, Device, Event, Rows
from starloom.models import device_hardware
from starloom.validate.engines.device_kernels import DeviceKernels
from starloom.validate.engines.kernels import Kernels
from starloom.validate.engines.kernels import Launch as Launch
from starloom.validate.gemm import Gemm

Memory = NDArray[np.uint8]
Wait = Callable[[], object]  # returns when what was started has ended

_DEVICE_MASKS = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)


class Engine(ABC):
    """A thread uses it inside `in_use`. Only `upload` and `download` block.

    Several threads may use an accelerator's `kernels` and `fetcher` at once, each with its own.
    """

    kind: str
    label: str  # such as "cuda:1"
    name: str
    hardware: str  # shared by identical devices
    identity: str  # unique on its host
    device: Device | None = None
    in_host_memory: bool = True  # its buffers come out of the host's memory
    largest_buffer: int = 2**63
    threads: int | None = None  # the cores that it computes on, if it is the CPU
    index: int = 0  # among the devices under test
    gpu_id: int = 0  # what RVS calls it
    pci_device: int | None = None
    pci_address: str | None = None
    link_type: int | None = None  # of its link to the host, as RVS numbers them

    @property
    def family(self) -> str:
        """The kind, but "opencl-cpu" for an OpenCL device that is the CPU."""
        return f"{self.kind}-cpu" if self.device and self.in_host_memory else self.kind

    def clock(self) -> float:
        """The host's clock, so that a faulty device does not time itself."""
        return time.perf_counter()

    @abstractmethod
    def adapt(self, gemm: Gemm) -> Gemm:
        """The product in this device's own types. Raises Unsupported."""

    def require_dtype(self, dtype: str) -> None:  # noqa: B027
        """Raises Unsupported if its kernels can't compute in this type."""

    def free_bytes(self) -> int | None:
        """None if it has no memory of its own."""
        return None

    def extra_bytes(self, gemm: Gemm) -> int:
        """The device memory that `multipliers` takes."""
        return 0

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def host_memory(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """Host memory that the device's kernels use in place."""
        return self.allocate(nbytes)

    def buffer_for(self, memory: Memory) -> Buffer:
        """A buffer to copy this memory to and from. The CPU uses the memory itself."""
        return self.allocate(memory.nbytes)

    @abstractmethod
    def upload(self, buffer: Buffer, memory: Memory) -> None: ...

    @abstractmethod
    def download(self, buffer: Buffer, memory: Memory) -> None: ...

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    def start_upload(self, buffer: Buffer, memory: Memory) -> Wait:
        self.upload(buffer, memory)
        return self.finish

    def start_download(self, buffer: Buffer, memory: Memory) -> Wait:
        self.download(buffer, memory)
        return self.finish

    def reaches(self, other: "Engine") -> bool:
        """Whether `fetcher` works, with no stop in host memory."""
        return other is self

    def fetcher(
        self, target: Buffer, other: "Engine", source: Buffer, nbytes: int
    ) -> Callable[[], Wait]:
        """A function that starts one copy from the other device's buffer."""

        def start() -> Wait:
            self.copy(target, source, nbytes)
            return self.finish

        return start

    @abstractmethod
    def kernels(self) -> AbstractContextManager[Kernels]: ...

    @abstractmethod
    def multipliers(
        self, gemm: Gemm, factors: Sequence[tuple[Buffer, Buffer]], c: Buffer
    ) -> AbstractContextManager[list[Launch]]:
        """For each copy of A and B, a function that starts one product."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for all that was started, and raise its error if it failed."""


class Accelerator(Engine):
    device: Device

    def __init__(self, device: Device, ordinal: int) -> None:
        self.device = device
        self.kind, self.label, self.name = device.kind, f"{device.kind}:{ordinal}", device.name
        self.hardware = device_hardware(device)
        marks = [device.details.get(key) for key in ("uuid", "pci_bus_id")]
        if not any(marks):  # an ordinal means different devices to ranks with different masks
            marks = [self.label, *map(os.environ.get, _DEVICE_MASKS)]
        self.identity = " ".join(filter(None, marks))
        self.in_host_memory = device.is_cpu
        self.largest_buffer = device.largest_buffer
        self._last_copy: Event = None

    def free_bytes(self) -> int:
        return self.device.open()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.device.open()
        with self.device.enter_thread():
            yield

    def host_memory(self, nbytes: int) -> Memory:
        return self.device.pinned_buffer(nbytes)

    def allocate(self, nbytes: int) -> Buffer:
        return self.device.allocate(nbytes)

    def upload(self, buffer: Buffer, memory: Memory) -> None:
        self.start_upload(buffer, memory)()

    def download(self, buffer: Buffer, memory: Memory) -> None:
        self.start_download(buffer, memory)()

    def start_upload(self, buffer: Buffer, memory: Memory) -> Wait:
        return partial(self.device.wait, self.device.upload(buffer, _whole(memory), ()))

    def start_download(self, buffer: Buffer, memory: Memory) -> Wait:
        return partial(self.device.wait, self.device.download(buffer, _whole(memory), ()))

    def reaches(self, other: Engine) -> bool:
        if other is self or other.device is None:
            return other is self
        for device in (self.device, other.device):
            device.open()
        return self.device.reaches(other.device)

    def fetcher(
        self, target: Buffer, other: Engine, source: Buffer, nbytes: int
    ) -> Callable[[], Wait]:
        assert other.device is not None
        copy = partial(self.device.copy_from, target, other.device, source, nbytes, ())
        return lambda: partial(self.device.wait, copy())

    def kernels(self) -> AbstractContextManager[Kernels]:
        return nullcontext(DeviceKernels(self))

    @abstractmethod
    def launcher(
        self, source: str, name: str, groups: tuple[int, int], lanes: int, arguments: Sequence[Any]
    ) -> Launch:
        """A function that starts a kernel of this source, with buffers and NumPy scalars."""

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        self._last_copy = self.device.copy_from(target, self.device, source, nbytes, ())

    def finish(self) -> None:
        copy, self._last_copy = self._last_copy, None
        if copy is not None:  # copies have a queue of their own
            self.device.wait(copy)
        self._finish_computing()

    def _finish_computing(self) -> None:
        self.device.wait(self.device.mark())


def _whole(memory: Memory) -> Rows:
    return Rows(memory, memory.nbytes, 1, memory.nbytes)
