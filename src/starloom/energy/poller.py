"""One thread that reads the meters for all open windows, and runs only while there are any."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starloom.energy.meter import Meter

PERIOD_S = 0.05
_SHORTEST_S = 0.005
_LONGEST_S = 1.0
_CPU_SHARE = 0.0075  # costly meters are read less often, to stay under 1% of a core
_SAVED_S = 1.0  # unused share carries over this long, which allows a burst of readings

Poll = Callable[[], float]  # returns the seconds until it wants to be called again


def period_for(meters: Iterable[Meter]) -> float:
    """The longest time between readings that is sure to see every wrap."""
    limits = [meter.range_j / meter.peak_w / 2 for meter in meters if meter.range_j]
    return max(_SHORTEST_S, min([_LONGEST_S, *limits]))


@dataclass
class _Schedule:
    limit_s: float
    wanted_at: float = 0.0
    needed_at: float = 0.0

    def set(self, delay_s: float) -> None:
        now = time.monotonic()
        self.wanted_at, self.needed_at = now + delay_s, now + self.limit_s

    def due_at(self, affordable_at: float) -> float:
        return min(max(self.wanted_at, affordable_at), self.needed_at)


class _Poller:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()  # guards the three below
        self._polls: dict[Poll, _Schedule] = {}
        self._thread: threading.Thread | None = None
        self._wake_up = threading.Lock()  # released to wake the thread; cheaper than a Condition

    def add(self, poll: Poll, at_least_every_s: float) -> None:
        schedule = _Schedule(at_least_every_s)
        schedule.set(PERIOD_S)
        with self._lock:
            self._polls[poll] = schedule
            if self._thread is None:
                self._wake_up = threading.Lock()
                self._wake_up.acquire()
                self._thread = threading.Thread(
                    target=self._run, args=(self._wake_up,), name="starloom-meter", daemon=True
                )
                self._thread.start()
            elif self._wake_up.locked():
                self._wake_up.release()

    def remove(self, poll: Poll) -> None:
        """A call of `poll` may still be under way."""
        with self._lock:
            self._polls.pop(poll, None)
            if self._polls:
                return
            thread, self._thread = self._thread, None
            if self._wake_up.locked():
                self._wake_up.release()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self, wake_up: "threading.Lock") -> None:
        me, used_s = threading.current_thread(), time.thread_time()
        affordable_at = time.monotonic() - _SAVED_S
        while True:
            with self._lock:
                if self._thread is not me:
                    return
                polls = list(self._polls.items())
            now = time.monotonic()
            for poll, schedule in polls:
                if schedule.due_at(affordable_at) <= now:
                    schedule.set(poll())
            before, used_s = used_s, time.thread_time()
            affordable_at = max(affordable_at, now - _SAVED_S) + (used_s - before) / _CPU_SHARE
            affordable_at = min(affordable_at, now + _LONGEST_S)
            due_at = min(schedule.due_at(affordable_at) for _, schedule in polls)
            wake_up.acquire(timeout=max(due_at - time.monotonic(), 0.001))


poller = _Poller()
os.register_at_fork(after_in_child=poller.reset)
