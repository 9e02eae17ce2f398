"""`sl.Runtime`."""

import atexit
import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from starloom.devices import cpu
from starloom.runtime import _core
from starloom.runtime.errors import DeadlockError, DependencyError
from starloom.runtime.library_threads import limits
from starloom.runtime.modes import MODES, Reduction, require_mode

SCHEDULERS = ("auto", "eager", "ws")
MAX_WORKERS = 4096
DEFAULT_WINDOW = 8192

_open: dict[_core.Session, "Runtime"] = {}


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a runtime has done so far."""

    makespan_s: float  # from the first submission to the end of the last task
    tasks_by_device: dict[str, int]  # tasks that ran, by kind of device
    bytes_moved: int
    messages_sent: int


class Runtime:
    """Runs the tasks that are called while it is open. Use it in a `with` block.

    `cpus` is the number of workers; by default, the cores that this process may use. `window` is
    how many unfinished tasks the program may run ahead by. `progress` shows a bar on a terminal.
    """

    def __init__(
        self,
        cpus: int | None = None,
        cuda: int | None = None,
        opencl: int | None = None,
        scheduler: str = "auto",
        *,
        progress: bool = False,
        window: int = DEFAULT_WINDOW,
    ) -> None:
        if scheduler not in SCHEDULERS:
            choices = ", ".join(map(repr, SCHEDULERS))
            raise ValueError(f"unknown scheduler {scheduler!r}; choose from {choices}")
        if cuda or opencl:
            raise ValueError("tasks run on CPU workers only, so cuda and opencl must be 0 or None")
        self._cpus = cpu.usable_cores() if cpus is None else _count("cpus", cpus, MAX_WORKERS)
        self._window = _count("window", window, 2**30)
        self._policy = "ws" if scheduler == "auto" else scheduler
        self._progress = progress
        self._session: _core.Session | None = None
        self._cleanup = ExitStack()

    @property
    def cpus(self) -> int:
        """The number of CPU workers."""
        return self._cpus

    def open(self) -> Self:
        """Start the workers and take this program's task calls, until `close`."""
        return self._start(shared=not _core.in_task())

    def close(self) -> None:
        """Wait for all tasks, stop the workers, and raise the earliest failure not yet seen."""
        self._finish(None)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish(error)

    def wait(self, *arrays: object) -> None:
        """Wait for the tasks on these arrays, or for all, and hand the data back to the caller."""
        session = self._session_for("wait")
        if arrays:
            session.lease(arrays, MODES["Out"], "wait()", checked=False).release()
            session.wait_for_callbacks()
        else:
            session.drain()
            session.forgive()
        _raise_unseen_failure(session)

    def drain(self) -> None:
        """Wait for all tasks submitted so far, without handing any data back."""
        session = self._session_for("drain")
        session.drain()
        _raise_unseen_failure(session)

    @contextmanager
    def acquire(self, data: object, mode: object = MODES["InOut"]) -> Iterator[Any]:
        """Use `data` directly, as a task with this mode would, while other tasks go on."""
        access = require_mode(mode, "the mode of acquire()")
        if access is MODES["Commute"] or isinstance(access, Reduction):
            access = MODES["InOut"]
        lease = self._session_for("acquire").lease(data, access, "acquire()", checked=True)
        try:
            yield lease.value
        finally:
            lease.release()

    def stats(self) -> Stats:
        """What has run so far. It also works after the runtime has closed."""
        _, _, ran, makespan_s = self._session.counts() if self._session else (0, 0, 0, 0.0)
        return Stats(
            makespan_s=makespan_s, tasks_by_device={"cpu": ran}, bytes_moved=0, messages_sent=0
        )

    def _settle(self, result: object, can_fail: Iterable[_core.Future[Any]]) -> None:
        """Wait for a library routine's result, and raise only the failures that concern it."""
        session = self._session_for("wait")
        try:
            session.lease(result, MODES["InOut"], "the result", checked=False).release()
        except DependencyError:
            session.lease(result, MODES["Out"], "the result", checked=False).release()
            for future in can_fail:
                error = future.exception()
                if error is not None and not isinstance(error, DependencyError):
                    raise error from None
            raise

    def _start(self, shared: bool) -> Self:
        if self._session is not None:
            raise RuntimeError("a Runtime opens only once; make a new one")
        outer = _runtime_opened_by_this_thread()
        if outer is not None:
            outer.drain()  # the two don't see each other's tasks
        with ExitStack() as cleanup:
            limits.acquire()
            cleanup.callback(limits.release)
            session = _core.Session(self._cpus, self._policy, self._window, limits.apply)
            if self._progress and sys.stderr is not None and sys.stderr.isatty():
                from starloom.runtime.progress import ProgressBar  # Rich is slow to import

                cleanup.callback(ProgressBar(lambda: session.counts()[:2]).stop)
            self._session = session
            self._cleanup = cleanup.pop_all()
            _open[session] = self
            session.open(shared)
        return self

    def _finish(self, error: BaseException | None, at_exit: bool = False) -> None:
        session = self._session
        if session is None or session.closed:
            return
        interrupted = isinstance(error, KeyboardInterrupt)
        if interrupted and session.interrupted_twice and not at_exit:
            return  # a task is stuck, and the user wants out; exit will try again
        try:
            session.close(cancel=interrupted, revoke_all_holds=at_exit)
        except BaseException:
            # A signal ended the wait. Still, nothing may run once the block has been left.
            if not (interrupted or session.interrupted_twice):
                session.close(cancel=True, revoke_all_holds=at_exit)
            raise
        finally:
            if session.closed and _open.pop(session, None) and not session.inherited:
                self._cleanup.close()
        if not session.inherited:
            _report_unseen_failures(session, error)

    def _session_for(self, method: str) -> _core.Session:
        if self._session is None:
            raise RuntimeError(
                f"{method}() needs a runtime that was opened: use `with sl.Runtime()`"
            )
        if self._session.runs_this_thread and _core.in_task():
            raise DeadlockError(
                f"{method}() can't be used inside a task: it would wait for that task. "
                "Calls made inside a task have finished when they return."
            )
        return self._session


@contextmanager
def borrowed_runtime() -> Iterator[Runtime | None]:
    """The active runtime, or else one for this thread and block alone. None inside a task."""
    if _core.in_task():
        yield None
    elif (session := _core.active_session()) is not None:
        yield _open[session]
    else:
        # Not shared: another thread's calls expect to run inline, and would never be waited for.
        runtime = Runtime()._start(shared=False)
        with ExitStack() as stack:
            stack.push(runtime)
            yield runtime


def _runtime_opened_by_this_thread() -> Runtime | None:
    mine = [runtime for session, runtime in list(_open.items()) if session.opened_by_this_thread]
    return mine[-1] if mine and not _core.in_task() else None


def _count(name: str, value: int, most: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not 1 <= count <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {count}")
    return count


def _raise_unseen_failure(session: _core.Session) -> None:
    if (failure := session.take_failure()) is not None:
        raise failure


def _report_unseen_failures(session: _core.Session, leaving_with: BaseException | None) -> None:
    """Raise the earliest, unless that would hide the exception that is leaving the block."""
    first = session.take_failure()
    if first is None:
        return
    others = session.failure_count()
    while session.take_failure() is not None:
        pass
    if leaving_with is None:
        if others:
            first.add_note(f"{others} later task(s) failed too")
        raise first
    notes = "; ".join(getattr(first, "__notes__", ()))
    leaving_with.add_note(f"{others + 1} task(s) failed too, the first with {first!r} ({notes})")


@atexit.register
def _close_forgotten_runtimes() -> None:
    ended_by = getattr(sys, "last_value", None)
    interrupt = ended_by if isinstance(ended_by, KeyboardInterrupt) else None
    with ExitStack() as stack:
        for runtime in list(_open.values()):
            stack.callback(runtime._finish, interrupt, at_exit=True)
