"""Keeps host memory and its replicas in agreement: many readers or one writer, written back late.

The engine has already ordered conflicting tasks by the time that they get here. What is left is to
order the steps on the devices in the same way, by events wherever possible.

The program's own thread comes in only through shielded methods, so Ctrl-C can end a wait for a
step, but can't leave a change half made.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from starloom import _core
from starloom.data.foreign import Resident
from starloom.errors import DataLostError
from starloom.memory.replicas import Datum, Memory, Replica
from starloom.memory.steps import Launch, Step, unfinished
from starloom.memory.transfers import Transfers
from starloom.signals import interruptible, shielded

# A view's key, the view, whether it is read, whether it is written, and whether it is fresh.
# A view that is not read still needs its values, since the body may leave some of them as they
# are; but their loss is no error. A fresh view has never been written, so it has none.
Wanted = tuple[object, NDArray[Any], bool, bool, bool]


class Coherence:
    """Device workers place their arguments through it, and the session fetches the host's."""

    session: _core.Session  # from before the first task until `close`

    def __init__(self) -> None:
        self.memories: list[Memory] = []
        self.loss_at_closing: DataLostError | None = None
        self.lock = threading.RLock()
        self.directory = _core.Directory()
        self.transfers = Transfers()
        self._by_key: dict[object, Datum] = {}
        self._by_number: dict[int, Datum] = {}
        # A second index, of the data that a device has written. A reader need look at no other.
        self._written = _core.Directory()
        self._by_written_number: dict[int, Datum] = {}
        # Data that stay known only until their steps have completed. Oldest first.
        self._without_replica: OrderedDict[Datum, None] = OrderedDict()
        # An array can be freed on any thread at any moment, so that only leaves a message here.
        # Messages are read before any lookup, since the address may be in use again.
        self._freed: deque[Datum] = deque()

    def close(self) -> None:
        for memory in self.memories:
            memory.close()
        self.transfers.close()
        vars(self).pop("session", None)  # a cycle that the garbage collector can't see

    # For a device's worker, which holds the lock.

    def place(self, memory: Memory, wanted: list[Wanted]) -> list[Replica]:
        """A replica of each view, kept from eviction until `release`."""
        if self._freed:
            self._forget_freed()
        replicas = []
        for want in wanted:
            datum = self._by_key.get(want[0])
            replica = datum.replicas.get(memory) if datum else None
            if replica is None or replica.is_invalid(want[2]):
                return self._place_missing(memory, wanted)
            replicas.append(replica)
        for replica in replicas:
            replica.used = True
            replica.datum.users += 1
        return replicas

    def release(self, memory: Memory, replica: Replica, launch: Launch | None, wrote: bool) -> None:
        """After the body has returned. With no launch, the task never started."""
        datum = replica.datum
        datum.users -= 1
        replica.used = False
        if launch is not None:
            datum.launches[memory] = replica.last_launch = launch
        if wrote:
            if datum.written_number is None:
                self._note_written(datum)
            if len(datum.replicas) != 1 or datum.neighbours or memory not in datum.replicas:
                self._make_sole(memory, replica)
            datum.dirty = True
            replica.readers.clear()  # the launch follows them
            datum.producer = replica.source = launch
        if datum.replicas.get(memory) is replica:
            memory.replicas.move_to_end(replica)
        elif replica.buffer is not None:  # fresh, and never written
            memory.recycle(replica)
            self._without_replica[datum] = None

    def shrink(self, memory: Memory, nbytes: int) -> bool:
        self._forget_freed()
        return memory.buffers.shrink(nbytes, lambda: self._evict(memory))

    def _place_missing(self, memory: Memory, wanted: list[Wanted]) -> list[Replica]:
        self._forget_unused()
        data = [self._datum(want[0], want[1]) for want in wanted]
        read = {datum for datum, want in zip(data, wanted, strict=True) if want[2]}
        fresh = {datum for datum, want in zip(data, wanted, strict=True) if want[4]}
        placed: dict[Datum, Replica] = {}
        for datum in data:
            datum.users += 1
            replica = datum.replicas.get(memory)
            if replica is not None and datum not in placed and replica.is_invalid(datum in read):
                self._drop(memory, replica)
            elif replica is not None:  # before any allocation, which could evict it
                replica.used = True
                memory.replicas.move_to_end(replica)
                placed[datum] = replica
        try:
            for datum in data:
                if datum not in placed:
                    placed[datum] = self._new_replica(memory, datum)
                    if datum in read or datum not in fresh:
                        self._fill(memory, placed[datum], datum in read)
            while memory.has_too_many_views() and self._evict(memory):
                pass
        except BaseException:
            for datum in data:
                if datum in placed:
                    self.release(memory, placed[datum], None, wrote=False)
                else:
                    datum.users -= 1
                    self._without_replica[datum] = None
            raise
        return [placed[datum] for datum in data]

    def _new_replica(self, memory: Memory, datum: Datum) -> Replica:
        for neighbour in datum.neighbours:
            self._write_back(neighbour)
        host = datum.host
        buffer, blockers = memory.buffers.allocate(host.nbytes, lambda: self._evict(memory))
        replica = Replica(datum, buffer, blockers, used=True)
        try:
            replica.array = memory.device.array(buffer, host.shape, host.dtype)
        except BaseException:
            memory.recycle(replica)
            raise
        return replica

    def _fill(self, memory: Memory, replica: Replica, reads: bool) -> None:
        datum = replica.datum
        related = (datum, *datum.neighbours)
        if reads and (loss := next(filter(None, map(Datum.loss, related)), None)):
            raise loss
        for other, source in datum.replicas.items():
            if memory.device.reaches(other.device) and not source.is_invalid(reads):
                other.batch.forget()
                step = self.transfers.copy_across(memory, replica, other, source, reads)
                source.readers = [*unfinished(source.readers), step]
                break
        else:
            self._write_back(datum)
            downloads = [other.producer for other in related if other.producer]
            step = self.transfers.upload(memory, replica, downloads, reads)
            datum.copies = [*unfinished(datum.copies), step]
        replica.source, replica.blockers = step, [step]
        memory.keep(replica)

    def _note_written(self, datum: Datum) -> None:
        array = datum.host.items(datum.host.live_owner())
        datum.written_number = self._written.add(array)
        self._by_written_number[datum.written_number] = datum
        datum.link([other for other in self._overlapping([array]) if other is not datum])

    def _make_sole(self, memory: Memory, replica: Replica) -> None:
        """It has been written, so every other copy of its bytes is stale."""
        for datum in (replica.datum, *replica.datum.neighbours):
            for other, stale in list(datum.replicas.items()):
                if stale is not replica:
                    self._drop(other, stale)
        memory.keep(replica)
        self._forget_unused()

    def _evict(self, memory: Memory) -> bool:
        victim = memory.victim(lambda one: self.session.is_needed(self.directory, one.datum.number))
        if victim is None:
            return False
        datum = victim.datum
        written_back = datum.dirty and len(datum.replicas) == 1
        if written_back:
            self._write_back(datum)
        self._drop(memory, victim)
        self.session.note_evicted(self.directory, datum.number, memory.place)
        if memory.trace is not None:
            memory.trace.eviction(
                memory.place, datum.host.nbytes, time.monotonic_ns(), written_back
            )
        return True

    # For CPU tasks and the program's own thread.

    @shielded
    def fetch(self, array: NDArray[Any], reads: bool, writes: bool, fresh: bool) -> None:
        """Let a CPU task or `acquire` use the array. The flags are those of `Wanted`."""
        if writes:
            key = None if reads else _core.view_key(array)
            if fresh:
                self._forget_value(key)
            loss = self._to_host(lambda: self._overlapping([array]), exclusive=True)
            if loss and not reads:
                self._forget_value(key)
        else:
            loss = self._to_host(lambda: self._written_overlapping(array), exclusive=False)
        if loss and reads:
            raise loss

    @shielded
    def show(self, arrays: list[NDArray[Any]]) -> None:
        """Give the host the only copy of arrays that a finished task wrote. Raises if one is lost.

        Later tasks may be using them. A replica that is in a launch stays, and if that launch
        writes it, the datum becomes dirty again afterwards.
        """
        if loss := self._to_host(lambda: self._overlapping(arrays), exclusive=True):
            raise loss

    def settle(self, arrays: Sequence[NDArray[Any] | Resident] | None, hand_back: bool) -> None:
        """Make the host's copies of these arrays current, or of all. Raises if one is lost.

        After handing back, the host has the only copy, and a lost one counts as good again.
        """
        on_host = None if arrays is None else [a for a in arrays if not isinstance(a, Resident)]
        homes = {array.home for array in arrays or () if isinstance(array, Resident)}
        for memory in self.memories:
            if memory.device in homes and memory.latest is not None:
                memory.latest.wait()
        if loss := self._settle(on_host, hand_back):
            raise loss

    @shielded
    def settle_for_closing(self) -> None:
        """The session's last step. A loss must not stop it, so it is reported afterwards."""
        self.loss_at_closing = self._settle(None, hand_back=True) or self.loss_at_closing

    @shielded
    def _settle(self, arrays: list[NDArray[Any]] | None, hand_back: bool) -> DataLostError | None:
        def data() -> list[Datum]:
            return list(self._by_key.values()) if arrays is None else self._overlapping(arrays)

        return self._to_host(data, hand_back, hand_back)

    @shielded
    def forget_clean(self, arrays: list[NDArray[Any]]) -> None:
        """Drop the replicas that the host also has, so that changes there are seen."""
        with self.lock:
            for datum in self._overlapping(arrays):
                if not datum.dirty:
                    self._drop_all(datum)

    def _forget_value(self, key: object) -> None:
        with self.lock:
            if datum := self._by_key.get(key):
                datum.dirty, datum.producer = False, None

    def _to_host(
        self, find: Callable[[], list[Datum]], exclusive: bool, handing_back: bool = False
    ) -> DataLostError | None:
        """Download what `find` gives. If `exclusive`, the devices also lose their copies."""
        steps: list[Step] = []
        with self.lock:
            self._forget_freed()
            data = find()
            for datum in data:
                self._write_back(datum)
                steps += [datum.producer] if datum.producer else []
                if exclusive:
                    steps += datum.copies
                    self._drop_all(datum)
                if handing_back:
                    steps += datum.launches.values()
        for step in unfinished(steps):  # without the lock, so that devices go on meanwhile
            interruptible(step.wait)()
        with self.lock:
            losses = [loss for datum in data if (loss := datum.loss())]
            for datum in data:
                if handing_back and datum.loss():
                    datum.dirty, datum.producer = False, None
                if datum.is_unused():
                    self._forget(datum)
            self._forget_unused()
        return losses[0] if losses else None

    # For both.

    @shielded
    def count_bytes(self, nbytes: int) -> None:
        """For a copy that was made outside `transfers`."""
        with self.lock:
            self.transfers.bytes_moved += nbytes

    def _write_back(self, datum: Datum) -> None:
        if not datum.dirty:
            return
        for memory, replica in datum.replicas.items():
            memory.batch.forget()
            # The bytes may still be on their way up or down for an overlapping view.
            earlier = [step for other in (datum, *datum.neighbours) for step in other.copies]
            try:
                step = self.transfers.download(memory, replica, earlier)
            except Exception as error:
                step = memory.downloads.failed(error, [replica.source] if replica.source else [])
            if step is not None:
                replica.readers = [*unfinished(replica.readers), step]
                datum.copies = [*unfinished(datum.copies), step]
                datum.producer = step
            break
        datum.dirty = False

    def _datum(self, key: object, array: NDArray[Any]) -> Datum:
        if key in self._by_key:
            return self._by_key[key]
        datum = Datum(key, self.directory.add(array), array, self._note_freed)
        self._by_key[key] = self._by_number[datum.number] = datum
        datum.link(self._written_overlapping(array))
        return datum

    def _overlapping(self, arrays: Iterable[NDArray[Any]]) -> list[Datum]:
        numbers = {number for array in arrays for number in self.directory.overlapping(array)}
        return [self._by_number[number] for number in sorted(numbers)]

    def _written_overlapping(self, array: NDArray[Any]) -> list[Datum]:
        return [self._by_written_number[n] for n in sorted(self._written.overlapping(array))]

    def _drop(self, memory: Memory, replica: Replica) -> None:
        datum = replica.datum
        if datum.dirty and len(datum.replicas) == 1 and replica.source and replica.source.error:
            datum.producer = replica.source
        memory.batch.forget()
        del datum.replicas[memory]
        memory.recycle(replica)
        if not datum.replicas:
            self._without_replica[datum] = None

    def _drop_all(self, datum: Datum) -> None:
        for memory, replica in list(datum.replicas.items()):
            memory.batch.forget()  # first, so that no task can start using it after the test
            if not replica.used:  # by a task that another thread submitted since
                self._drop(memory, replica)

    def _note_freed(self, datum: Datum) -> None:
        self._freed.append(datum)
        for memory in list(datum.replicas):
            memory.batch.forget()

    def _forget_freed(self) -> None:
        while self._freed:
            datum = self._freed.popleft()
            self._drop_all(datum)
            self._forget(datum)

    def _forget_unused(self) -> None:
        """Steps end roughly in order, so this stops at the first datum that has to stay."""
        while self._without_replica:
            datum, _ = self._without_replica.popitem(last=False)
            if datum.is_unused():
                self._forget(datum)
            elif not datum.replicas:
                self._without_replica[datum] = None
                return

    def _forget(self, datum: Datum) -> None:
        self._without_replica.pop(datum, None)
        if self._by_number.pop(datum.number, None) is None:
            return
        del self._by_key[datum.key]
        self.directory.remove(datum.number)
        if datum.written_number is not None:
            del self._by_written_number[datum.written_number]
            self._written.remove(datum.written_number)
        datum.host.owner = lambda: None
        for neighbour in datum.neighbours:
            neighbour.neighbours.remove(datum)
