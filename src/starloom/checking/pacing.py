"""Makes tasks run one at a time, and notices when something else ran after all.

A call returns only once its task has ended. So any change while a body runs is the body's, and any
change between calls is the program's. But a task that waits for the program could then never end.
So the caller goes on after a while. The task is then *late*, and gets fewer checks.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starloom import _core
from starloom.data.arguments.origins import package_of
from starloom.errors import DeadlockError
from starloom.runtime.extension import Run
from starloom.signals import RLock

IDLE_PATIENCE_S = 1.0
BUSY_PATIENCE_S = 60.0  # a body may be spinning until the program sets a flag
POLL_S = 0.1

# Their threads serve output, debuggers and test runners, and touch no data of the program's.
_HARMLESS_THREADS = frozenset([
    "starloom", "ipykernel", "IPython", "tqdm", "rich", "debugpy", "_pydevd_bundle",
    "pytest_timeout",
])  # fmt: skip


class Turn:
    """What the thread that makes a call and the worker that runs its body know of each other."""

    def __init__(self) -> None:
        self.caller = threading.current_thread()
        self.has_started = self.is_late = self._must_wait = False
        self._lock = threading.Lock()  # for `is_late` and `_must_wait`

    def start(self, is_on_device: bool) -> None:
        self._is_on_device, self._worker = is_on_device, threading.get_native_id()
        self._clocks = _cpu_ns(self._worker), time.monotonic_ns()
        self.has_started = True

    def has_computed(self) -> bool:
        """Whether the body has used the CPU since the last call of this, or else is waiting."""
        cpu_before, before = self._clocks
        cpu, now = self._clocks = _cpu_ns(self._worker), time.monotonic_ns()
        if self._is_on_device or cpu is None or cpu_before is None:
            return self._is_on_device  # whose worker sleeps while it computes
        return cpu - cpu_before > 0.05 * (now - before)  # little, since the machine may be loaded

    def stop_waiting(self, by_force: bool = False) -> bool:
        """The caller asks to go on. Returns whether it may."""
        with self._lock:
            self.is_late |= by_force or not self._must_wait
            return self.is_late

    def keep_caller_waiting(self) -> bool:
        """The worker asks the caller to wait to the end. Returns False if that has gone on."""
        with self._lock:
            self._must_wait = not self.is_late
            return self._must_wait


class Pacer:
    def __init__(self, run: Run) -> None:
        self._session, self._has_ranks = run.session, run.is_distributed
        # Behind two tasks that wait for the program, waiting for more would be futile.
        self._most_late = min(run.cpus + len(run.devices), 2)
        self._lock = RLock()  # for all that follows
        self._late: deque[_core.Future[Any]] = deque()
        self._running = self._started = 0  # bodies

    def has_late_tasks(self) -> bool:
        with self._lock:
            with suppress(DeadlockError):
                while self._late and _ends_within(self._late[0], 0):
                    self._late.popleft()
            self._late.rotate(-1)  # or else one that never ends would keep all later ones
            return bool(self._late)

    def is_idle(self) -> bool:
        return not (self._running or self._late)

    def clear(self) -> None:
        self._late.clear()

    def finished_count(self) -> int:
        return 0 if self._session.closed else self._session.counts()[1]

    def wait_for(self, turn: Turn, future: _core.Future[Any], finished_before: int) -> bool:
        """Holds the caller until its task has ended or is late, and returns whether it ended."""
        may_wait = len(self._late) < self._most_late and not self._session.runs_this_thread
        idle_s, deadline, is_done = 0.0, time.monotonic() + BUSY_PATIENCE_S, False
        try:
            while may_wait and not (is_done := _ends_within(future, POLL_S)):
                # Before it starts, its inputs may be waiting for a slower rank.
                awaits_rank = self._has_ranks and not self._late
                is_busy = turn.has_computed() if turn.has_started else awaits_rank
                idle_s = 0 if is_busy else idle_s + POLL_S
                if idle_s >= IDLE_PATIENCE_S or time.monotonic() > deadline:
                    may_wait = not turn.stop_waiting()
        except DeadlockError:  # this thread's own acquire holds it up
            pass
        finally:
            if not is_done:
                turn.stop_waiting(by_force=True)
                with self._lock:
                    self._late.append(future)
        # A future fails before its task has finished, and the next body would not seem alone.
        deadline = time.monotonic() + IDLE_PATIENCE_S
        while is_done and not (self._has_ranks or self._session.closed):
            if self.finished_count() > finished_before or time.monotonic() > deadline:
                break
            time.sleep(1e-4)
        return is_done

    @contextmanager
    def running(self, turn: Turn) -> Iterator[Callable[[], bool]]:
        """Surrounds a body. Yields a test of whether nothing else has run since it began."""
        submitted, finished, _, _ = self._session.counts()
        # A thread that starts later is taken to be the body's own.
        threads = [t for t in threading.enumerate() if t is not turn.caller and _may_touch_data(t)]
        clocks = {thread.native_id: _cpu_ns(thread.native_id) for thread in threads}
        with self._lock:
            self._running += 1
            self._started += 1
            was_alone, started = self._running == 1, self._started

        def is_alone() -> bool:
            is_only_task = finished + 1 == submitted == self._session.counts()[0]
            return (
                was_alone
                and self._started == started
                and not turn.is_late
                # Messages between ranks are tasks too, but they write no array of the program's.
                and (is_only_task or self._has_ranks)
                and all(ns is not None and _cpu_ns(thread) == ns for thread, ns in clocks.items())
            )

        try:
            yield is_alone
        finally:
            with self._lock:
                self._running -= 1


def _ends_within(future: _core.Future[Any], seconds: float) -> bool:
    try:
        _core.wait_for(future, seconds)
    except DeadlockError:  # which may be a TimeoutError too
        raise
    except TimeoutError:
        return False
    return True


def _may_touch_data(thread: threading.Thread) -> bool:
    if type(thread).__name__ == "_DummyThread":  # a worker
        return False
    work = getattr(thread, "function" if isinstance(thread, threading.Timer) else "_target", None)
    modules = (type(thread).__module__, getattr(work, "__module__", ""))
    return _HARMLESS_THREADS.isdisjoint(map(package_of, modules))


def _cpu_ns(native_id: int | None) -> int | None:
    if native_id is None or sys.platform != "linux":
        return None
    try:
        # The kernel's number for a thread's CPU clock. pthread_getcpuclockid makes the same one,
        # but may crash if the thread has just ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None
