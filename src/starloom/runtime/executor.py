"""`rt.executor()`."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from starloom import _core
from starloom.errors import DeadlockError
from starloom.runtime.extension import Run
from starloom.runtime.plain_calls import PlainCall, describe, session_of, task_named, unwrap
from starloom.signals import Condition, shielded

R = TypeVar("R")
Arguments = tuple[Any, ...]


class _Future(Future[Any]):
    """`concurrent.futures.wait` sees it as done as soon as it is cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = Condition()  # type: ignore[assignment]
        self._unclaimed = threading.Lock()  # whoever takes it tells the waiters of a cancellation

    def start(self) -> bool:
        """True once, unless it is cancelled."""
        return self._unclaimed.acquire(blocking=False) and self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        return self.cancelled() if self.done() else self._cancel()

    @shielded
    def _cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.start()
        return is_cancelled


class _Call(PlainCall):
    __slots__ = ("future", "task", "work")

    def __init__(self, function: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]):
        self.future = _Future()
        self.task = task_named(*describe(function))
        self.work = partial(contextvars.copy_context().run, function, *args, **kwargs)

    def run(self) -> None:
        future = self.future
        if not future.start():
            return
        try:
            result = self.work()
            _core.disown(result)
        except BaseException as error:
            future.set_exception(error)
            del self, future  # the traceback refers to this frame
        else:
            future.set_result(result)


class _TaskFuture(_Future):
    """Follows the future of a call to an `sl.Task`."""

    def __init__(self, inner: _core.Future[Any], session: _core.Session) -> None:
        super().__init__()
        self._inner, self._session = inner, session

    @shielded
    def cancel(self) -> bool:
        return self._inner.cancel() and super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        self._follow_here(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._follow_here(timeout)
        return super().exception(timeout)

    def follow(self, inner: _core.Future[Any]) -> None:
        if inner.cancelled():
            super().cancel()
        elif self.start():
            try:
                result = inner.result() if (error := inner.exception()) is None else None
            except BaseException as refusal:  # such as for a result that is on another rank
                error = refusal
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)

    def _follow_here(self, timeout: float | None) -> None:
        """Callbacks run one at a time, so one that waits for this future can't count on another."""
        if self._session.runs_this_thread and not self.done():
            _core.wait_for(self._inner, timeout)
            self.follow(self._inner)


class RuntimeExecutor(Executor):
    """`submit` must not block, so calls that would fill the runtime's window queue here."""

    def __init__(self, run: Run) -> None:
        self._session = session_of(run, "executor()")
        self._has_ranks = run.is_distributed
        self._max_workers = run.cpus  # Dask and others look for this name
        self._room = max(run.options.window // 2, 1)
        self._changed = Condition()  # guards the rest
        self._started: set[_Call] = set()  # those that are in the runtime
        self._queued: deque[_Call] = deque()
        self._unfinished: set[Future[Any]] = set()
        self._is_shut_down = False

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        if self._session.inherited:
            raise RuntimeError("this executor belongs to the parent process")
        if self._session.closed:
            raise RuntimeError("cannot schedule new futures after the runtime has closed")
        if isinstance(unwrap(fn), _core.Callable):
            return self._submit_task(fn, args, kwargs)
        call = _Call(fn, args, kwargs)
        try:  # cheaper than a shield
            with self._changed:
                self._require_running()
                self._unfinished.add(call.future)
                if len(self._started) >= self._room:
                    self._queued.append(call)
                    return call.future
                self._started.add(call)
            inner = self._session.submit_here(call.task, (call,))
            inner.add_done_callback(partial(self._go_on, call))
        except BaseException:
            self._give_up(call)
            raise
        return call.future

    @shielded
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._session.inherited:
            return
        with self._changed:
            self._is_shut_down = True
            unfinished = list(self._unfinished)
        if cancel_futures:
            self._drop_queued()
            for future in unfinished:
                future.cancel()
        if not (wait and unfinished):
            return
        if self._session.runs_this_thread:
            raise DeadlockError("a task or callback can't wait for its executor: use wait=False")
        with self._changed:
            # A cancelled call may stay in the runtime, behind other work, and needs no waiting.
            while not all(future.cancelled() for future in self._unfinished):
                self._changed.wait()

    def _require_running(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _start(self, call: _Call | None) -> None:
        while call is not None:
            try:
                inner = self._session.submit_here(call.task, (call,))
            except BaseException:
                self._give_up(call)
                raise
            if not inner.done():  # or else callbacks could nest as deep as the queue is long
                inner.add_done_callback(partial(self._go_on, call))
                return
            call = self._successor(call, inner.cancelled())

    @shielded
    def _go_on(self, call: _Call, inner: _core.Future[Any]) -> None:
        self._start(self._successor(call, inner.cancelled()))

    @shielded
    def _give_up(self, call: _Call) -> None:
        """After Ctrl-C, or if the runtime has just closed."""
        if call.future in self._unfinished:
            self._start(self._successor(call, stopped=True))

    def _successor(self, call: _Call, stopped: bool) -> _Call | None:
        """The call that takes this one's room. Ctrl-C stops all that have not started."""
        if stopped:
            call.future.cancel()
            self._drop_queued()
        with self._changed:
            self._forget(call.future)
            self._started.discard(call)
            if not self._queued or len(self._started) >= self._room:
                return None
            self._started.add(successor := self._queued.popleft())
            return successor

    def _drop_queued(self) -> None:
        with self._changed:
            dropped, self._queued = self._queued, deque()
        for call in dropped:
            call.future.cancel()
            self._forget(call.future)

    def _forget(self, future: Future[Any]) -> None:
        with self._changed:
            self._unfinished.discard(future)
            if self._is_shut_down:
                self._changed.notify_all()

    def _submit_task(self, task: Any, args: Arguments, kwargs: dict[str, Any]) -> Future[Any]:
        self._require_running()
        while not isinstance(task, _core.Callable):
            if isinstance(task, partial):
                task, args, kwargs = task.func, (*task.args, *args), {**task.keywords, **kwargs}
            else:
                task, args = task.__func__, (task.__self__, *args)
        try:
            if self._has_ranks or _core.in_task():
                inner = task(*args, **kwargs)
            else:
                inner = (self._session.router or self._session.submit_here)(task, args, kwargs)
        except Exception as error:  # such as wrong arguments, which executors report this way
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        future = _TaskFuture(inner, self._session)
        self._watch(future, inner)
        return future

    @shielded
    def _watch(self, future: _TaskFuture, inner: _core.Future[Any]) -> None:
        with self._changed:
            self._unfinished.add(future)
        inner.add_done_callback(future.follow)
        inner.add_done_callback(lambda _: self._forget(future))
