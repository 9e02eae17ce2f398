"""What array kernels need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from starloom.devices.base import Buffer, Event
from starloom.devices.kernels.description import Target

Kernel = Any


class Queue(ABC):
    """It works in order. Any thread may make kernels. The rest is for one thread at a time."""

    target: Target
    identity: str  # of the device, the compiler and its options: all but the source of a binary

    @abstractmethod
    def compile(self, source: str) -> bytes: ...

    @abstractmethod
    def load(self, binary: bytes) -> Kernel: ...

    @abstractmethod
    def product(self, item_size: int, build: Callable[[str], Kernel]) -> Kernel:
        """For real matrices. `build` compiles and loads a source. Raises Unsupported."""

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[Buffer, int]:
        """With its address, or zero if kernels take the buffer. Raises MemoryError."""

    @abstractmethod
    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        """The host's memory is free again when it returns."""

    @abstractmethod
    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        """It waits for the copy."""

    @abstractmethod
    def launch(self, kernel: Kernel, groups: int, words: bytes, buffers: Sequence[Buffer]) -> None:
        """If it raises, the kernel has not started."""

    @abstractmethod
    def mark(self) -> Event: ...

    @abstractmethod
    def wait(self, event: Event) -> None: ...

    @abstractmethod
    def seconds_between(self, start: Event, end: Event) -> float: ...
