"""`rt.executor()`."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from starloom.runtime import _core
from starloom.runtime.errors import DeadlockError
from starloom.runtime.plain_calls import describe, disown, session_of, task_named, unwrap

if TYPE_CHECKING:
    from starloom.runtime.runtime import Runtime

R = TypeVar("R")
Arguments = tuple[Any, ...]


class _Call:
    __slots__ = ("future", "task", "unclaimed", "work")

    def __init__(self, function: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]):
        self.future: Future[Any] = Future()
        self.task = task_named(*describe(function))
        self.work = partial(contextvars.copy_context().run, function, *args, **kwargs)
        self.unclaimed = threading.Lock()  # whoever takes it decides the future's fate

    def run(self) -> None:
        future = self.future
        if not (self.unclaimed.acquire(blocking=False) and future.set_running_or_notify_cancel()):
            return
        try:
            result = self.work()
            disown(result)
        except BaseException as error:
            future.set_exception(error)
            del self, future  # the traceback refers to this frame
        else:
            future.set_result(result)

    def drop(self) -> None:
        """For a call that will never run. `cancel` alone would not wake `wait`."""
        if self.unclaimed.acquire(blocking=False):
            self.future.cancel()
            self.future.set_running_or_notify_cancel()


class _TaskFuture(Future[Any]):
    """Follows the future of a call to an `sl.Task`."""

    def __init__(self, inner: _core.Future[Any]) -> None:
        super().__init__()
        self._inner = inner

    def cancel(self) -> bool:
        return self._inner.cancel() and super().cancel()

    def follow(self, inner: _core.Future[Any]) -> None:
        if inner.cancelled():
            super().cancel()
        if self.set_running_or_notify_cancel():
            if (error := inner.exception()) is None:
                self.set_result(inner.result())
            else:
                self.set_exception(error)


class RuntimeExecutor(Executor):
    """`submit` must not block, so calls that would fill the runtime's window queue here."""

    def __init__(self, runtime: "Runtime") -> None:
        self._session = session_of(runtime, "executor()")
        self._has_ranks = runtime._cluster is not None
        self._max_workers = runtime.cpus  # Dask and others look for this name
        self._room = max(runtime._options.window // 2, 1)
        self._changed = threading.Condition()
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
        with self._changed:
            self._require_running()
            self._unfinished.add(call.future)
            if not self._room:
                self._queued.append(call)
                return call.future
            self._room -= 1
        self._start(call)
        return call.future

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
            self._changed.wait_for(lambda: all(f.cancelled() for f in self._unfinished))

    def _require_running(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _start(self, call: _Call | None) -> None:
        while call is not None:
            try:
                inner = self._session.submit_here(call.task, (call,))
            except BaseException:  # the runtime has just closed, or Ctrl-C ended a wait for room
                self._successor(call, stopped=True)
                raise
            if not inner.done():  # or else callbacks could nest as deep as the queue is long
                inner.add_done_callback(partial(self._go_on, call))
                return
            call = self._successor(call, inner.cancelled())

    def _go_on(self, call: _Call, inner: _core.Future[Any]) -> None:
        self._start(self._successor(call, inner.cancelled()))

    def _successor(self, call: _Call, stopped: bool) -> _Call | None:
        """The call that takes this one's room. Ctrl-C stops all that have not started."""
        if stopped:
            call.drop()
            self._drop_queued()
        with self._changed:
            self._forget(call.future)
            if self._queued:
                return self._queued.popleft()
            self._room += 1
            return None

    def _drop_queued(self) -> None:
        with self._changed:
            dropped, self._queued = self._queued, deque()
        for call in dropped:
            call.drop()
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
        future = _TaskFuture(inner)
        with self._changed:
            self._unfinished.add(future)
        inner.add_done_callback(future.follow)
        inner.add_done_callback(lambda _: self._forget(future))
        return future
