"""The Python half of a device's worker: what happens around each body."""

from collections.abc import Callable
from typing import Any

from starloom.devices.base import KINDS, DeviceArray, Event
from starloom.runtime.offload.coherence import Coherence, Wanted
from starloom.runtime.offload.memory import Memory
from starloom.runtime.offload.replicas import Replica
from starloom.runtime.offload.steps import Launch, Step, Watcher, events_to_follow

# A worker runs ahead of its device, so that the next tasks' inputs arrive during this one. Running
# further would take tasks that another device could start sooner.
_LONG_LOAD = 1024
_MAX_LOAD = 4 * _LONG_LOAD
# Two events cost as much as a short kernel, so only a sample of those is timed.
_SHORT_S = 200e-6
_SAMPLE_EVERY = 128

# The task's name and bytes, its arguments, their replicas, what made its inputs, its start.
Staged = tuple[tuple[str, int], list[Wanted], list[Replica], list[Step], Event | None]


class DeviceWorker:
    """The extension calls `begin`, then the body, then `end`, all on the worker's own thread."""

    def __init__(
        self,
        memory: Memory,
        coherence: Coherence,
        land: Callable[[int, BaseException | None], None],
    ) -> None:
        self.device = memory.device
        self.kind_code = KINDS.index(self.device.kind)
        self.capacity = memory.capacity
        self.largest_buffer = self.device.largest_buffer
        self.busy_s = 0.0
        self._memory = memory
        self._coherence = coherence
        self._land = land
        self._watcher = Watcher(self.device, "launches", self._finished)
        self._latest: Launch | None = None
        self._entered = False
        self._load_launched = self._load_landed = 0  # each has one writer
        self._latest_s: dict[tuple[str, int], float] = {}
        self._untimed = 0

    def begin(self, name: str, wanted: list[Wanted], arrays: list[DeviceArray]) -> Staged:
        """Bring the arguments to the device, and append to `arrays` what the body gets."""
        if not self._entered:
            self.device.enter_thread()
            self._entered = True
        everything, nbytes = wanted, 0
        for _, array, _, _ in everything:
            nbytes += array.nbytes
            if not array.nbytes:
                wanted = [want for want in everything if want[1].nbytes]

        with self._coherence.lock:
            replicas = self._coherence.place(self._memory, wanted)
        footprint = name, nbytes
        needs: list[Step] = []
        try:
            blockers: list[Step] = []
            for replica, (_, _, reads, writes) in zip(replicas, wanted):  # noqa: B905
                arrays.append(replica.array)
                source = replica.source
                if reads and source is not None:
                    needs.append(source)
                if replica.blockers:
                    blockers += replica.blockers
                if writes and replica.readers:
                    blockers += replica.readers
            if blockers:
                self._follow(blockers, replicas)
            if wanted is not everything:
                self._insert_empty_arrays(everything, arrays)
            self._untimed += 1
            is_long = self._latest_s.get(footprint, _SHORT_S) >= _SHORT_S
            start = self.device.mark() if is_long or self._untimed >= _SAMPLE_EVERY else None
        except BaseException:
            with self._coherence.lock:
                for replica in replicas:
                    self._coherence.release(self._memory, replica, None, wrote=False)
            raise
        return footprint, wanted, replicas, needs, start

    def end(self, staged: Staged, token: int) -> None:
        """Record what the body enqueued. `token` is 0 if it raised, and otherwise lands later."""
        footprint, wanted, replicas, needs, start = staged
        launch = Launch(self._watcher, None, needs)
        launch.footprint, launch.start, launch.token, launch.load = footprint, None, token, 1
        if start is not None:
            self._time(launch, start)
        coherence, memory = self._coherence, self._memory
        with coherence.lock:
            for replica, (_, _, _, writes) in zip(replicas, wanted):  # noqa: B905
                # A body that raised may have changed an array, but can't have filled a new one.
                wrote = writes and (token != 0 or replica.source is not None)
                coherence.release(memory, replica, launch, wrote)
            self._load_launched += launch.load
            self._latest = launch
            self._watcher.add(launch)
        if self._load_launched - self._load_landed >= _MAX_LOAD:
            self._watcher.wait_until(lambda: self._load_launched - self._load_landed < _MAX_LOAD)

    def bring_home(self, result: object) -> Any:
        """A result as the host needs it."""
        if not self.device.is_array(result):
            return result
        values = self.device.read(result)
        with self._coherence.lock:
            self._coherence.transfers.bytes_moved += values.nbytes
        return values if values.ndim else values[()]

    def wait_until_idle(self) -> None:
        if self._latest is not None:
            self._latest.wait()

    def close(self) -> None:
        self._watcher.stop()

    def _follow(self, blockers: list[Step], replicas: list[Replica]) -> None:
        others = [step for step in blockers if step.watcher is not self._watcher]
        if events := events_to_follow(others, self.device):
            self.device.order_after(events)
        for replica in replicas:
            replica.blockers = []  # this launch covers them from now on

    def _insert_empty_arrays(self, wanted: list[Wanted], arrays: list[DeviceArray]) -> None:
        for index, (_, array, _, _) in enumerate(wanted):
            if not array.nbytes:
                arrays.insert(index, self.device.array(None, array.shape, array.dtype))

    def _time(self, launch: Launch, start: Event) -> None:
        self._untimed = 0
        if self._latest_s.get(launch.footprint, _SHORT_S) >= _SHORT_S:
            launch.load = _LONG_LOAD
        try:
            launch.start, launch.event = start, self.device.mark()
        except Exception:  # the watcher tries again, and reports it
            return

    def _finished(self, launches: list[Launch]) -> None:
        for launch in launches:
            if launch.start is not None and launch.error is None:
                self._latest_s[launch.footprint] = self._measure(launch)
            self.busy_s += self._latest_s.get(launch.footprint, 0.0)
            launch.start = None
            self._load_landed += launch.load
            if launch.token:
                self._land(launch.token, launch.error)

    def _measure(self, launch: Launch) -> float:
        if len(self._latest_s) > 10_000:
            self._latest_s.clear()
        try:
            return self.device.seconds_between(launch.start, launch.event)
        except Exception:  # a driver without profiling: treat the task as long, and go on
            return _SHORT_S
