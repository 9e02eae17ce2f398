"""Host views, their copies on devices, and which copy a full device gives up."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from starloom import _core
from starloom.data.host_view import HostView
from starloom.devices.base import Buffer, Device, DeviceArray
from starloom.errors import DataLostError
from starloom.memory.buffers import DeviceBuffers
from starloom.memory.steps import Launch, Step, Watcher, unfinished
from starloom.signals import shielded

if TYPE_CHECKING:
    from starloom.trace.recording.writer import Writer

_EVICTION_CANDIDATES = 64
# A program can take views of one array without end, so their replicas have a budget of their own:
# a few times the size of the arrays, and some more. Each counts with the host objects behind it.
_COPIES_OF_AN_ARRAY = 4
_MORE_BYTES = 8 << 20
_HOST_BYTES_PER_REPLICA = 4096


class Datum:
    """A view of host memory that devices use, and its replicas: its copies on those devices.

    Every replica is current. While the datum is dirty the host is not, and no datum that overlaps
    it has a replica.
    """

    def __init__(
        self, key: object, number: int, array: NDArray[Any], when_freed: Callable[["Datum"], None]
    ) -> None:
        self.key = key
        self.number = number  # in the index of all data
        self.written_number: int | None = None  # in the index of written data, once it is written
        self.host = HostView(array, shielded(lambda _: when_freed(self)))
        # The data that overlap it. Two that were only ever read don't concern each other.
        self.neighbours: set[Datum] = set()
        self.replicas: dict[Memory, Replica] = {}
        self.dirty = False
        self.users = 0  # tasks that are being launched with it
        self.producer: Step | None = None  # the launch or download that makes its latest value
        self.copies: list[Step] = []  # to or from its host memory, perhaps unfinished
        self.launches: dict[Memory, Launch] = {}  # the latest on each device

    def link(self, neighbours: list["Datum"]) -> None:
        self.neighbours.update(neighbours)
        for neighbour in neighbours:
            neighbour.neighbours.add(self)

    def loss(self) -> DataLostError | None:
        """The error for a reader, if the step that made its latest value has failed."""
        error = self.producer and self.producer.passed_on()
        if error is None:
            return None
        what = f"an array of shape {self.host.shape} has no valid copy: {error}"
        loss = DataLostError(what)
        # With no failed task behind it, the loss is a failure in its own right.
        loss.__cause__ = error.__cause__ if isinstance(error, DataLostError) else None
        return loss

    def is_unused(self) -> bool:
        """Whether forgetting it would change nothing."""
        steps = [*self.copies, *self.launches.values()]
        return not (self.replicas or self.users or unfinished(steps) or self.loss())


@dataclass(eq=False, repr=False, slots=True)
class Replica:
    """A datum's buffer on one device."""

    datum: Datum
    buffer: Buffer
    blockers: list[Step]  # what the next launch with it must follow
    array: DeviceArray = None
    source: Step | None = None  # what gave it its contents
    # Copies from it, which the next write must follow.
    readers: list[Step] = field(default_factory=list)
    last_launch: Launch | None = None
    used: bool = False  # by the task that is being launched

    def is_invalid(self, reads: bool) -> bool:
        """Whether its contents are known to be bad."""
        source = self.source
        if source is None:
            return False
        # A copy also fails if its input is lost. An Out must survive that, so it has to know now.
        if not reads and source.needs and not isinstance(source, Launch):
            source.wait()
        return source.error is not None

    def needs(self, reads: bool) -> list[Step]:
        """The steps whose failure is also that of a user of its contents.

        A failed launch has lost the values, which an Out repairs. After a failed copy they still
        exist elsewhere, and an Out would replace those that it leaves unwritten with rubbish.
        """
        source = self.source
        return [source] if source and (reads or not isinstance(source, Launch)) else []

    def unfinished_uses(self) -> list[Step]:
        launches: list[Step] = [self.last_launch] if self.last_launch else []
        return unfinished(self.blockers + self.readers + launches)


class Memory:
    """The replicas on one device, and its queues of copies. Guarded by the coherence lock."""

    def __init__(self, device: Device, place: int, capacity: int) -> None:
        self.device = device
        self.place = place
        self.trace: Writer | None = None
        self.buffers = DeviceBuffers(device, capacity, self._note_size)
        self.replicas: OrderedDict[Replica, None] = OrderedDict()  # least recently used first
        self.batch = _core.LaunchBatch()
        self.latest: Launch | None = None
        self.uploads = Watcher(device, "uploads")
        self.downloads = Watcher(device, "downloads")
        self._views_of: dict[tuple[int, int], int] = {}  # the number of replicas, by their owner
        self._view_budget = _MORE_BYTES  # what is left of it

    def keep(self, replica: Replica) -> None:
        replica.datum.replicas[self] = replica
        if replica not in self.replicas:
            self.replicas[replica] = None
            self._count_view(replica.datum.host, 1)

    def has_too_many_views(self) -> bool:
        return self._view_budget < 0

    def recycle(self, replica: Replica) -> None:
        if replica in self.replicas:
            del self.replicas[replica]
            self._count_view(replica.datum.host, -1)
        self.buffers.recycle(replica.buffer, replica.datum.host.nbytes, replica.unfinished_uses())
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
        self.buffers.clear()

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

    def _note_size(self, nbytes: int) -> None:
        if self.trace is not None:
            self.trace.memory_used(self.place, time.monotonic_ns(), nbytes)
