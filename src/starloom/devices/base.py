"""What an accelerator's back end provides. `starloom.memory` builds the rest on top."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

AFTER_FORK = (
    "its driver was started before this process was forked. "
    'Use the "spawn" or "forkserver" start method of multiprocessing'
)

Buffer = Any
DeviceArray = Any
Event = Any  # but not None


class Rows(NamedTuple):
    """Host memory for a 2-D copy: `height` runs of `width` bytes, `pitch` bytes apart."""

    memory: NDArray[np.uint8]  # from the first byte to the last
    width: int
    height: int
    pitch: int

    def as_array(self) -> NDArray[np.uint8]:
        return np.ndarray((self.height, self.width), np.uint8, self.memory, 0, (self.pitch, 1))


class Unavailable(Exception):
    """Why a kind of device can't be used, and what to do about it."""

    def __init__(self, why: str, remedy: str, is_fault: bool = False) -> None:
        super().__init__(f"{why}. {remedy}")
        self.why = why
        self.remedy = remedy
        self.is_fault = is_fault  # such a device is there, but does not work


class Worker(Protocol):
    """What a back end may ask of the runtime, from inside a body."""

    def make_room(self, nbytes: int) -> bool:
        """Free about so much of the device's memory. False if there is nothing left to free."""

    def needs_finishing(self, always: bool) -> None:
        """Call `finish_body` after this body, or after every one. Short ones usually skip it."""


class Device(ABC):
    """An accelerator. Any thread may call any method.

    The abstract methods are enough for a device whose work is done when a body returns. The others
    let it run ahead of the host, on three in-order queues: compute, upload and download.
    """

    name: str  # identical devices have the same one, and so share their models
    kind: str  # `find` sets it
    details: Mapping[str, Any] = MappingProxyType({})  # for `starloom info`
    is_cpu = False  # it computes on the host's own cores
    largest_buffer = 2**63 - 1
    refused_dtypes = ""  # NumPy's characters for the types that it can't compute with

    @abstractmethod
    def open(self) -> int:
        """Get ready for work, if not yet done, and return the bytes of memory that are free.

        Raises if the device is busy or broken, or was found before a fork.
        """

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Contiguous memory, which is freed when it is dropped. Raises MemoryError if it can't."""

    @abstractmethod
    def array(
        self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        """The buffer as a body gets it, in C order. The buffer is None for an empty array."""

    @abstractmethod
    def read(self, array: DeviceArray) -> NDArray[Any]:
        """A copy on the host. Like `write`, it follows the compute queue's work, and blocks."""

    @abstractmethod
    def write(self, array: DeviceArray, values: NDArray[Any]) -> None: ...

    @cached_property
    def array_type(self) -> type:
        """What bodies get. The device must be open."""
        return type(self.array(None, (0,), np.dtype(np.uint8)))

    # For bodies that only enqueue their work.

    def mark(self) -> Event:
        """An event for all work on the compute queue so far."""
        return time.perf_counter()

    def wait(self, event: Event) -> None:  # noqa: B027
        """Sleep without the GIL until the event, and raise the driver's error if it failed."""

    def seconds_between(self, start: Event, end: Event) -> float:
        """The device's time between two completed events of `mark`."""
        return float(end - start)

    def defer(self) -> None:  # noqa: B027
        """A hint that many small launches follow, and need not start before the next `mark`."""

    def enter_thread(self, worker: Worker | None = None) -> ExitStack:
        """Make bodies on this thread use the compute queue, until the result is closed."""
        return ExitStack()

    def finish_body(self) -> None:  # noqa: B027
        """Make the compute queue follow what this thread's last body enqueued elsewhere."""

    # For copies that overlap computing. Each follows the events in `after`, and returns its own.

    def upload(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        self.order_after(after)
        values = np.ascontiguousarray(rows.as_array())
        self.write(self.array(buffer, values.shape, values.dtype), values)
        return self.mark()

    def download(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        self.order_after(after)
        target = rows.as_array()
        target[...] = self.read(self.array(buffer, target.shape, target.dtype))
        return self.mark()

    def order_after(self, events: Sequence[Event]) -> None:
        """Hold later work on the compute queue back until these events."""
        for event in events:
            with suppress(Exception):  # the runtime waits for it too, and reports a failure
                self.wait(event)

    copies_need_pinning = False  # a copy of pageable memory would block the caller

    def pinned_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """New host memory to copy through, page-locked if that helps."""
        return np.empty(nbytes, np.uint8)

    def pin(self, address: int, nbytes: int) -> bool:
        """Page-lock existing host memory, if the back end can."""
        return False

    def unpin(self, address: int) -> None:
        raise NotImplementedError("a back end that pins must unpin")

    # For devices that work together without the host.

    def shares_events_with(self, other: Device) -> bool:
        """Whether this device's queues can wait for the other's events."""
        return other is self

    def reaches(self, other: Device) -> bool:
        """Whether `copy_from` works, with no stop in host memory."""
        return False

    def copy_from(
        self, buffer: Buffer, other: Device, source: Buffer, nbytes: int, after: Sequence[Event]
    ) -> Event:
        raise NotImplementedError("a device that reaches another must copy from it")

    # For a back end that adopts arrays with gaps.

    def contiguous(self, array: DeviceArray) -> DeviceArray:
        """The array itself if it is C-contiguous, or else such a copy."""
        return array

    def assign(self, array: DeviceArray, values: DeviceArray) -> None:
        raise NotImplementedError("a back end that copies in `contiguous` must copy back")

    # For the kernels that `sl.Array` generates, which are CUDA or OpenCL.

    runs_array_kernels = False

    def queue_for_arrays(self) -> Any:
        """A new `starloom.devices.kernels.queue.Queue`. The device must be open."""
        raise NotImplementedError("a back end that runs array kernels must give them a queue")

    def __repr__(self) -> str:
        return f"<{self.kind} device {self.name}>"


class Adopted(NamedTuple):
    """The program's own array on a device, whose compute queue now follows the work on it."""

    home: Device
    array: DeviceArray  # it has NumPy's `shape`, `strides` and `dtype`
    address: int  # for finding overlaps; unique to the memory, but need not be real


class BackEnd(ABC):
    """A kind of device. Give a subclass to `register`, or name it in an entry point."""

    kind: str
    array_types: tuple[str, ...] = ()  # all but NumPy's that its devices hold, as "cupy.ndarray"

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """All of them, the best first. Raises `Unavailable` to say why there is none."""

    def may_have_devices(self) -> bool:
        """Asked first if the program gave no number, so that `devices` may be slow."""
        return True

    def is_wanted(self, device: Device, chosen: Sequence[Device]) -> bool:
        """Whether to use it unasked, beside the devices of kinds that were registered earlier."""
        return not device.is_cpu

    def adopt(self, array: Any) -> Adopted:
        """Take one of `array_types` that the program has made, as a task's argument."""
        raise TypeError(f"the {self.kind} back end does not take its own arrays as arguments")
