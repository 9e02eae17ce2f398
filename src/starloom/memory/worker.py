"""The Python half of a device's worker: what happens around each body."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from starloom._core import LONG_LOAD, MAX_LOAD
from starloom.data import pool
from starloom.devices.base import Device, DeviceArray, Event
from starloom.memory.coherence import Coherence, Wanted
from starloom.memory.replicas import Memory, Replica
from starloom.memory.steps import Launch, Step, Watcher, events_to_follow, unfinished

# See native/engine/launches.hpp. A timed short launch carries the load of those up to the next.
_SAMPLE_EVERY = MAX_LOAD // 2
_LONG, _SAMPLED, _UNTIMED = range(3)  # how native code wants a task timed
# With this many tasks pending, a batch is left to grow for a moment before its end is marked.
_BUSY_QUEUE = 32
_BATCH_S = 1e-3

# Given the device, the task's id and its entry. It returns what to enter around the body, or None.
# A launch that it wraps is taken to be slowed down, and stays out of the models.
LaunchHook = Callable[[Device, int, int], AbstractContextManager[object] | None]


class Staged(NamedTuple):
    name: str
    wanted: list[Wanted]
    replicas: list[Replica]
    start: Event | None = None  # if it is timed
    load: int = 1
    wrapper: ExitStack | None = None


class DeviceWorker:
    """Native code calls `begin`, then the body, then `end`, all on the worker's own thread.

    It skips both for a task that can join the open batch; see native/python/launch_batch.hpp.
    """

    def __init__(self, memory: Memory, coherence: Coherence) -> None:
        self.device = memory.device
        self.batch = memory.batch
        self._memory = memory
        self._coherence = coherence
        self._watcher = Watcher(self.device, "launches", self._close_batch, self._finished)
        self._hook: LaunchHook | None = None
        self._entered = False
        self._load_launched = self._load_completed = 0  # each has one writer
        self._measured_s = 0.0
        self._short_batches = 0  # in a row, although tasks were plenty

    @property
    def busy_s(self) -> float:
        return self._measured_s + self.batch.estimated_s

    def wrap_launches(self, hook: LaunchHook) -> None:
        """For metering, which then sees each launch alone."""
        self._hook = hook
        self.batch.time_all = True

    def begin(
        self,
        name: str,
        everything: list[Wanted],
        arrays: list[DeviceArray],
        timing: int,
        task: int,
        entry: int,
    ) -> Staged:
        """Bring the arguments to the device, and append to `arrays` what the body gets."""
        if not self._entered:
            self.device.enter_thread(self)
            self._entered = True
        wanted = [want for want in everything if want[1].nbytes]
        wrapper = None
        with self._coherence.lock:
            self._coherence.transfers.for_task = task
            replicas = self._coherence.place(self._memory, wanted)
        try:
            self._follow_blockers(replicas, wanted)
            placed = iter(replicas)
            arrays += [
                next(placed).array
                if want[1].nbytes
                else self.device.array(None, want[1].shape, want[1].dtype)
                for want in everything
            ]
            if self._hook and (around := self._hook(self.device, task, entry)) is not None:
                wrapper = ExitStack()
                wrapper.enter_context(around)
            start = None if timing == _UNTIMED else self.device.mark()
        except BaseException:
            if wrapper:
                wrapper.close()
            with self._coherence.lock:
                for replica in replicas:
                    self._coherence.release(self._memory, replica, None, wrote=False)
            raise
        return Staged(
            name, wanted, replicas, start, LONG_LOAD if timing == _LONG else _SAMPLE_EVERY, wrapper
        )

    def begin_late(self, name: str, wanted: list[Wanted], replicas: list[Replica]) -> Staged:
        """For a task that started as part of a batch, but failed, or found the batch changed."""
        with self._coherence.lock:
            for replica in replicas:
                replica.datum.users += 1
        return Staged(name, wanted, replicas)

    def end(self, staged: Staged, token: int) -> None:
        """Record what the body enqueued. `token` is the task's handle, or 0 if it raised."""
        try:
            try:
                self.device.finish_body()
            finally:
                if staged.wrapper:
                    staged.wrapper.close()
        except BaseException:
            self._record(staged, 0)
            raise
        self._record(staged, token)
        if self._is_far_ahead():
            self._watcher.wait_until(lambda: not self._is_far_ahead())

    def _record(self, staged: Staged, token: int) -> None:
        _, wanted, replicas, start, _, _ = staged
        uses = list(zip(replicas, wanted, strict=True))
        needs = [step for replica, want in uses for step in replica.needs(want[2])]
        is_short = start is None and token != 0
        with self._coherence.lock:
            launch = self._memory.latest
            is_new = not (launch and is_short and self._join(launch, needs, token))
            if is_new or launch is None:
                launch = self._new_launch(staged, needs, token)
                if is_short:
                    self._open_batch(launch)
            for replica, want in uses:
                # A body that raised may have changed an array, but can't have filled a fresh one.
                wrote = want[3] and (token != 0 or replica.source is not None)
                self._coherence.release(self._memory, replica, launch, wrote)
            for replica, want in uses if is_short else ():
                self.batch.offer(want[1], replica.array, replica, want[3])
            if is_new:
                self._watcher.add(launch)

    def make_room(self, nbytes: int) -> bool:
        """For the running body's own allocation. Its arguments stay where they are."""
        with self._coherence.lock:
            return self._coherence.shrink(self._memory, nbytes)

    def needs_finishing(self, always: bool) -> None:
        self.batch.time_all |= always
        self.batch.forget()  # so that the running body can't join it

    def bring_home(self, result: object) -> Any:
        """Native code calls this on each part of a result, to get it in host memory."""
        if not isinstance(result, self.device.array_type):
            return result
        values = pool.call(self.device.read, result)
        self._coherence.count_bytes(values.nbytes)
        return values if values.ndim else values[()]

    def close(self) -> None:
        self._watcher.stop()

    def _is_busy(self) -> bool:
        submitted, finished, _, _ = self._coherence.session.counts()
        return submitted - finished > _BUSY_QUEUE

    def _is_far_ahead(self) -> bool:
        return self._load_launched - self._load_completed >= MAX_LOAD

    def _follow_blockers(self, replicas: list[Replica], wanted: list[Wanted]) -> None:
        blockers: list[Step] = []
        for replica, want in zip(replicas, wanted, strict=True):
            blockers += replica.blockers + replica.readers if want[3] else replica.blockers
        if not blockers:
            return
        others = [step for step in blockers if step.watcher is not self._watcher]
        if events := events_to_follow(others, self.device):
            self.device.order_after(events)
        for replica in replicas:
            replica.blockers = []  # this launch covers them from now on

    def _join(self, launch: Launch, needs: list[Step], token: int) -> bool:
        """Add a task to the open batch, unless it awaits a copy: that might await the batch."""
        pending = unfinished(needs)  # first: a step gets its error before it is done
        if any(s.error for s in needs) or any(s.watcher is not self._watcher for s in pending):
            return False
        launch.needs = [*dict.fromkeys([*launch.needs, *(s for s in pending if s is not launch)])]
        return self.batch.join(token)

    def _new_launch(self, staged: Staged, needs: list[Step], token: int) -> Launch:
        if self._memory.latest is not None:
            self.batch.close(self._memory.latest.tokens)
        launch = self._memory.latest = Launch(self._watcher, None, needs)
        launch.name, launch.tokens = staged.name, [token] if token else []
        launch.start, launch.load, launch.typical = None, 1, staged.wrapper is None
        if staged.start is not None:
            self.batch.budget = _SAMPLE_EVERY
            launch.load = staged.load
            with suppress(Exception):  # the watcher tries again, and reports it
                launch.event = self.device.mark()
                launch.start = staged.start
        self._load_launched += launch.load
        return launch

    def _open_batch(self, launch: Launch) -> None:
        self.batch.open(launch.tokens)
        # Batches stay short if bodies wait for the device, and deferring makes those wait longer.
        # So after short ones, it is tried ever more rarely.
        if self._short_batches.bit_count() <= 1 and self._is_busy():
            with suppress(Exception):  # only a hint
                self.device.defer()

    # The rest runs on the watcher's thread.

    def _close_batch(self, launch: Launch) -> None:
        if launch is self._memory.latest and launch.event is None and self._is_busy():
            time.sleep(_BATCH_S)
            self._short_batches = 0 if len(launch.tokens) > _BUSY_QUEUE else self._short_batches + 1
        self.batch.close(launch.tokens)

    def _finished(self, launches: list[Launch]) -> None:
        complete = self._coherence.session.complete
        for launch in launches:
            seconds = self._measure(launch) if launch.error is None else math.nan
            launch.start = None
            self._load_completed += launch.load
            if launch.error is None:
                complete(launch.tokens, None, seconds, launch.typical)
                continue
            for index, token in enumerate(launch.tokens):  # the first task gets the blame
                complete([token], launch.passed_on() if index else launch.error, seconds, False)

    def _measure(self, launch: Launch) -> float:
        if launch.start is not None:
            with suppress(Exception):  # a driver that can't time: the task counts as long
                seconds = self.device.seconds_between(launch.start, launch.event)
                self._measured_s += seconds
                return seconds
        return math.nan
