"""What an accelerator back end provides. Coherence, pooling and eviction are built on top."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

KINDS = ("cpu", "cuda", "opencl")
AFTER_FORK = (
    "its driver was started before this process was forked. "
    'Use the "spawn" or "forkserver" start method of multiprocessing'
)

Buffer = Any
DeviceArray = Any
Event = Any


class Rows(NamedTuple):
    """Host memory for a 2-D copy: `height` runs of `width` bytes, `pitch` bytes apart."""

    memory: NDArray[np.uint8]  # from the first byte to the last
    width: int
    height: int
    pitch: int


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
    """An accelerator with three in-order queues: compute, upload and download.

    Any thread may call any method. A method that returns an event only enqueues its work, behind
    the events in `after`, which come from devices of the same `domain`. Buffers are contiguous.
    """

    kind: ClassVar[str]
    copies_need_pinning: ClassVar[bool]  # a copy of pageable memory would block the caller
    name: str
    details: dict[str, Any]  # for `starloom info`
    used_by_default: bool
    domain: object
    largest_buffer: int
    refused_dtypes: str = ""  # NumPy's characters for the types that it can't compute with

    @abstractmethod
    def open(self) -> int:
        """Get ready for work, if not yet done, and return the bytes of memory that are free.

        Raises RuntimeError if the device is busy or broken, or was found before a fork.
        """

    def enter_thread(self, worker: Worker | None = None) -> ExitStack:
        """Make bodies on this thread use the compute queue, until the result is closed."""
        return ExitStack()

    def finish_body(self) -> None:  # noqa: B027
        """Make the compute queue follow what this thread's last body enqueued elsewhere."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Raises MemoryError if it does not fit. Dropping the buffer frees it."""

    @abstractmethod
    def array(
        self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        """What a body gets. The buffer is None for an empty array."""

    @abstractmethod
    def pinned_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """New page-locked host memory."""

    def pin(self, address: int, nbytes: int) -> bool:
        """Page-lock existing host memory, if the back end can."""
        return False

    def unpin(self, address: int) -> None:
        raise NotImplementedError("only a back end that pins can unpin")

    @abstractmethod
    def upload(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event: ...

    @abstractmethod
    def download(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event: ...

    @abstractmethod
    def reaches(self, other: "Device") -> bool:
        """Whether `copy_from` works, with no stop in host memory."""

    @abstractmethod
    def copy_from(
        self, buffer: Buffer, other: "Device", source: Buffer, nbytes: int, after: Sequence[Event]
    ) -> Event: ...

    @abstractmethod
    def order_after(self, events: Sequence[Event]) -> None:
        """Hold later work on the compute queue back until these events."""

    def defer(self) -> None:  # noqa: B027
        """A hint that many small launches follow, and need not start before the next `mark`."""

    @abstractmethod
    def mark(self) -> Event:
        """An event for all work on the compute queue so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Sleep without the GIL until the event, and raise the driver's error if it failed."""

    @abstractmethod
    def seconds_between(self, start: Event, end: Event) -> float:
        """For two finished events of `mark`."""

    # Arrays that the runtime did not place: results, and arguments that live on the device.
    # These work on the compute queue. `read` and `write` block.

    @abstractmethod
    def is_array(self, value: object) -> bool: ...

    @abstractmethod
    def read(self, array: DeviceArray) -> NDArray[Any]: ...

    @abstractmethod
    def write(self, array: DeviceArray, values: NDArray[Any]) -> None: ...

    def contiguous(self, array: DeviceArray) -> DeviceArray:
        """The array itself if it is C-contiguous, or else such a copy."""
        return array

    def assign(self, array: DeviceArray, values: DeviceArray) -> None:
        raise NotImplementedError("only a back end that copies in `contiguous` needs this")

    def __repr__(self) -> str:
        return f"<{self.kind} device {self.name}>"


class Adopted(NamedTuple):
    """Another library's array on a device. The device's compute queue follows its producer."""

    home: Device
    array: DeviceArray
    address: int  # for finding overlaps; unique to the memory, but need not be real
