"""One device's memory: a pool of buffers under a cap, and the choice of what to evict."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

from starloom import _core
from starloom.data.host_view import HostView
from starloom.devices.base import Buffer, Device
from starloom.memory.replicas import Replica, unfinished
from starloom.memory.steps import Step, Watcher

if TYPE_CHECKING:
    from starloom.trace.recording.writer import Writer

_EVICTION_CANDIDATES = 64
_MOST_SPARE_SIZES = 256
# A program can take views of one array without end, so their replicas have a budget of their own:
# a few times the size of the arrays, and some more. Each counts with the host objects behind it.
_COPIES_OF_AN_ARRAY = 4
_MORE_BYTES = 8 << 20
_HOST_BYTES_PER_REPLICA = 4096


class Memory:
    """Guarded by the coherence lock."""

    def __init__(self, device: Device, place: int, capacity: int) -> None:
        self.device = device
        self.place = place
        self.trace: Writer | None = None
        self.capacity = capacity
        self.allocated = 0  # spare buffers included
        self.replicas: OrderedDict[Replica, None] = OrderedDict()  # least recently used first
        self.streak = _core.Streak()
        self.uploads = Watcher(device, "uploads")
        self.downloads = Watcher(device, "downloads")
        # A spare buffer comes with the steps that may still touch it, so that reusing it is a
        # wait on the device and not on the host.
        self._spare: OrderedDict[int, deque[tuple[Buffer, list[Step]]]] = OrderedDict()
        self._views_of: dict[tuple[int, int], int] = {}  # the number of replicas, by their owner
        self._view_budget = _MORE_BYTES  # what is left of it

    def keep(self, replica: Replica) -> None:
        replica.datum.replicas[self] = replica
        if replica not in self.replicas:
            self.replicas[replica] = None
            self._count_view(replica.datum.host, 1)

    def has_too_many_views(self) -> bool:
        return self._view_budget < 0

    def allocate(self, nbytes: int, evict: Callable[["Memory"], bool]) -> tuple[Buffer, list[Step]]:
        """A buffer, and the steps that its first use must follow."""
        refusal = MemoryError(
            f"{nbytes} bytes do not fit in the {self.capacity} of {self.device.name}"
        )
        while nbytes not in self._spare and len(self._spare) > _MOST_SPARE_SIZES:
            self._free_one_spare()
        while True:
            has_room = self.allocated + nbytes <= self.capacity
            spare = self._spare.get(nbytes)
            if spare and not (has_room and unfinished(spare[0][1])):
                return self._take_spare(nbytes)
            if has_room:
                try:
                    buffer = self.device.allocate(nbytes)
                except MemoryError as error:  # something else is using the device
                    refusal = error
                else:
                    self._resize(nbytes)
                    return buffer, []
            if self._spare:
                self._free_one_spare()
            elif not evict(self):
                raise refusal

    def shrink(self, nbytes: int, evict: Callable[["Memory"], bool]) -> bool:
        """Give up to so many bytes back to the driver, and say whether there were any."""
        before = self.allocated
        while before - self.allocated < nbytes and (self._spare or evict(self)):
            self._free_one_spare()
        return self.allocated < before

    def recycle(self, replica: Replica) -> None:
        if replica in self.replicas:
            del self.replicas[replica]
            self._count_view(replica.datum.host, -1)
        spare = self._spare.setdefault(replica.datum.host.nbytes, deque())
        spare.append((replica.buffer, replica.unfinished_uses()))
        replica.buffer = replica.array = None

    def victim(self, is_needed: Callable[[Replica], bool]) -> Replica | None:
        """The oldest replica that is clean and unneeded, else unneeded, else the oldest of all.

        Among those that are needed, being clean does not count: inputs are reused the most.
        """
        dirty = needed = None
        unused = (replica for replica in self.replicas if not replica.used)
        for replica in islice(unused, _EVICTION_CANDIDATES):
            if is_needed(replica):
                needed = needed or replica
            elif replica.datum.dirty and len(replica.datum.replicas) == 1:
                dirty = dirty or replica
            else:
                return replica
        return dirty or needed

    def close(self) -> None:
        self.uploads.stop()
        self.downloads.stop()
        self._spare.clear()

    def _count_view(self, host: HostView, change: int) -> None:
        owner = host.owner_id, host.owner_nbytes
        before = self._views_of.pop(owner, 0)
        if after := before + change:
            self._views_of[owner] = after
        # A broadcast view may be far larger than its array.
        cost = min(host.nbytes, host.owner_nbytes) + _HOST_BYTES_PER_REPLICA
        self._view_budget -= change * cost
        if not (before and after):
            # An array that borrows its memory may be just another view, which we alone keep alive.
            allowance = _COPIES_OF_AN_ARRAY * host.owner_nbytes
            allowance += 0 if host.is_borrowed else _HOST_BYTES_PER_REPLICA
            self._view_budget += change * allowance

    def _take_spare(self, nbytes: int) -> tuple[Buffer, list[Step]]:
        spare = self._spare[nbytes].popleft()
        if not self._spare[nbytes]:
            del self._spare[nbytes]
        return spare

    def _free_one_spare(self) -> None:
        nbytes = next(iter(self._spare))
        for step in self._spare[nbytes][0][1]:
            step.wait()
        self._take_spare(nbytes)
        self._resize(-nbytes)

    def _resize(self, change: int) -> None:
        self.allocated += change
        if self.trace is not None:
            self.trace.memory_used(self.place, time.monotonic_ns(), self.allocated)
