"""A runtime's accelerators, as the runtime and the extension see them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from starloom import _core
from starloom.data.foreign import Resident
from starloom.devices.base import Device
from starloom.errors import DataLostError
from starloom.memory.coherence import Coherence
from starloom.memory.memory import Memory
from starloom.memory.worker import DeviceWorker
from starloom.signals import shielded

if TYPE_CHECKING:
    from starloom.trace.recording.writer import Writer

_DEFAULT_SHARE = 0.85  # of free memory; the rest is for what bodies allocate themselves


class Offload:
    session: _core.Session  # set before the first task

    def __init__(self, devices: Sequence[Device], capacity: int | None, sharers: int) -> None:
        free = [device.open() for device in devices]
        self._coherence = Coherence(
            lambda number: self.session.is_needed(self.directory, number),
            lambda number, place: self.session.note_evicted(self.directory, number, place),
        )
        self._memories = [
            Memory(
                device,
                place,
                min(capacity, nbytes) if capacity else int(_DEFAULT_SHARE * nbytes / sharers),
            )
            for place, (device, nbytes) in enumerate(zip(devices, free, strict=True), 1)
        ]
        self.final_loss: DataLostError | None = None
        self.directory = self._coherence.directory
        self.fetch = self._coherence.fetch
        self.show = self._coherence.show
        self.count_bytes = self._coherence.count_bytes
        self.forget_clean = self._coherence.forget_clean
        self.workers = [
            DeviceWorker(m, self._coherence, self._land, self._pending) for m in self._memories
        ]

    @property
    def bytes_moved(self) -> int:
        return self._coherence.transfers.bytes_moved

    def record_to(self, trace: "Writer") -> None:
        for memory in self._memories:
            memory.trace = trace

    def settle(self, arrays: Sequence[NDArray[Any] | Resident] | None, hand_back: bool) -> None:
        """Make the host's copies current, or all of them. Raises if one was lost."""
        on_host = None if arrays is None else [a for a in arrays if not isinstance(a, Resident)]
        homes = {array.home for array in arrays or () if isinstance(array, Resident)}
        for worker in self.workers:
            if worker.device in homes:
                worker.wait_until_idle()
        if loss := self._coherence.settle(on_host, hand_back):
            raise loss

    @shielded
    def bring_all_home(self) -> None:
        """The last step before the runtime closes, which a loss must not prevent."""
        self.final_loss = self._coherence.settle(None, hand_back=True) or self.final_loss

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        for memory in self._memories:
            memory.close()
        self._coherence.transfers.close()
        vars(self).pop("session", None)  # a cycle that the garbage collector can't see

    def _land(
        self, tokens: list[int], error: BaseException | None, seconds: float, typical: bool
    ) -> None:
        self.session.complete(tokens, error, seconds, typical)

    def _pending(self) -> int:
        submitted, finished, _, _ = self.session.counts()
        return submitted - finished
