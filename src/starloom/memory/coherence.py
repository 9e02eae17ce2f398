"""Keeps host memory and its replicas in agreement: many readers or one writer, written back late.

The engine has already ordered conflicting tasks by the time that they get here. What is left is to
order the steps on the devices in the same way, by events wherever possible.

The program's own thread comes in only through shielded methods, so Ctrl-C can end a wait for a
step, but can't leave a change half made.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from starloom import _core
from starloom.errors import DataLostError
from starloom.memory.memory import Memory
from starloom.memory.replicas import Datum, Replica, unfinished
from starloom.memory.steps import Launch, Step
from starloom.memory.transfers import Transfers
from starloom.signals import interruptible, shielded

# A view's key, the view, whether it is read, whether it is written, and whether it is fresh.
# A view that is not read still needs its values, since the body may leave some of them as they
# are; but their loss is no error. A fresh view has never been written, so it has none.
Wanted = tuple[object, NDArray[Any], bool, bool, bool]


class Coherence:
    def __init__(
        self, is_needed: Callable[[int], bool], evicted: Callable[[int, int], None]
    ) -> None:
        self.lock = threading.RLock()
        self.directory = _core.Directory()
        self.transfers = Transfers()
        self._is_needed = is_needed
        self._evicted = evicted
        self._by_key: dict[object, Datum] = {}
        self._by_number: dict[int, Datum] = {}
        # The data that a device has written, again. Only these concern a reader.
        self._written = _core.Directory()
        self._by_written_number: dict[int, Datum] = {}
        # With no replica, but perhaps with unfinished steps. Oldest first.
        self._lingering: OrderedDict[Datum, None] = OrderedDict()
        # An array can be freed on any thread at any moment, so that only leaves a message here.
        # Messages are read before any lookup, since the address may be in use again.
        self._freed: deque[Datum] = deque()

    # The device side. The caller holds the lock.

    def place(self, memory: Memory, wanted: list[Wanted]) -> list[Replica]:
        """A replica of each view, kept from eviction until `release`."""
        if self._freed:
            self._forget_freed()
        replicas = []
        for want in wanted:
            datum = self._by_key.get(want[0])
            replica = datum.replicas.get(memory) if datum else None
            if replica is None or replica.is_spoilt(want[2]):
                return self._place_missing(memory, wanted)
            replicas.append(replica)
        for replica in replicas:
            replica.used = True
            replica.datum.users += 1
        return replicas

    def release(self, memory: Memory, replica: Replica, launch: Launch | None, wrote: bool) -> None:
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
            self._lingering[datum] = None

    def shrink(self, memory: Memory, nbytes: int) -> bool:
        self._forget_freed()
        return memory.shrink(nbytes, self._evict)

    def _place_missing(self, memory: Memory, wanted: list[Wanted]) -> list[Replica]:
        self._forget_spent()
        data = [self._datum(want[0], want[1]) for want in wanted]
        read = {datum for datum, want in zip(data, wanted, strict=True) if want[2]}
        fresh = {datum for datum, want in zip(data, wanted, strict=True) if want[4]}
        placed: dict[Datum, Replica] = {}
        for datum in data:
            datum.users += 1
            replica = datum.replicas.get(memory)
            if replica is not None and datum not in placed and replica.is_spoilt(datum in read):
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
                    self._lingering[datum] = None
            raise
        return [placed[datum] for datum in data]

    def _new_replica(self, memory: Memory, datum: Datum) -> Replica:
        for neighbour in datum.neighbours:
            self._write_back(neighbour)
        host = datum.host
        buffer, blockers = memory.allocate(host.nbytes, self._evict)
        replica = Replica(datum, buffer, None, blockers)
        try:
            replica.array = memory.device.array(buffer, host.shape, host.dtype)
        except BaseException:
            memory.recycle(replica)
            raise
        replica.used = True
        return replica

    def _fill(self, memory: Memory, replica: Replica, reads: bool) -> None:
        datum = replica.datum
        related = (datum, *datum.neighbours)
        if reads and (loss := next(filter(None, map(Datum.loss, related)), None)):
            raise loss
        for other, source in datum.replicas.items():
            if memory.device.reaches(other.device) and not source.is_spoilt(reads):
                other.streak.forget()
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
        for datum in (replica.datum, *replica.datum.neighbours):
            for other, stale in list(datum.replicas.items()):
                if stale is not replica:
                    self._drop(other, stale)
        memory.keep(replica)
        self._forget_spent()

    def _evict(self, memory: Memory) -> bool:
        victim = memory.victim(lambda replica: self._is_needed(replica.datum.number))
        if victim is None:
            return False
        datum = victim.datum
        written_back = datum.dirty and len(datum.replicas) == 1
        if written_back:
            self._write_back(datum)
        self._drop(memory, victim)
        self._evicted(datum.number, memory.place)
        if memory.trace is not None:
            memory.trace.eviction(
                memory.place, datum.host.nbytes, time.monotonic_ns(), written_back
            )
        return True

    # The host side.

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

    @shielded
    def settle(self, arrays: list[NDArray[Any]] | None, hand_back: bool) -> DataLostError | None:
        """Wait for all steps on these arrays, or on any, and report a loss.

        After handing back, the host has the only copy, and counts as good.
        """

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
                if datum.is_spent():
                    self._forget(datum)
            self._forget_spent()
        return losses[0] if losses else None

    # Both sides.

    @shielded
    def count_bytes(self, nbytes: int) -> None:
        """For a copy that was made outside `transfers`."""
        with self.lock:
            self.transfers.bytes_moved += nbytes

    def _write_back(self, datum: Datum) -> None:
        if not datum.dirty:
            return
        for memory, replica in datum.replicas.items():
            memory.streak.forget()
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
        memory.streak.forget()
        del datum.replicas[memory]
        memory.recycle(replica)
        if not datum.replicas:
            self._lingering[datum] = None

    def _drop_all(self, datum: Datum) -> None:
        for memory, replica in list(datum.replicas.items()):
            memory.streak.forget()  # first, so that no task can start using it after the test
            if not replica.used:  # by a task that another thread submitted since
                self._drop(memory, replica)

    def _note_freed(self, datum: Datum) -> None:
        self._freed.append(datum)
        for memory in list(datum.replicas):
            memory.streak.forget()

    def _forget_freed(self) -> None:
        while self._freed:
            datum = self._freed.popleft()
            self._drop_all(datum)
            self._forget(datum)

    def _forget_spent(self) -> None:
        """Steps end roughly in order, so this stops at the first datum that has to stay."""
        while self._lingering:
            datum, _ = self._lingering.popitem(last=False)
            if datum.is_spent():
                self._forget(datum)
            elif not datum.replicas:
                self._lingering[datum] = None
                return

    def _forget(self, datum: Datum) -> None:
        self._lingering.pop(datum, None)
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
