"""Keeps Ctrl-C from splitting bookkeeping. A shielded call defers signal handlers to its end."""

import _thread
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

from starloom._signals import interruptible as interruptible
from starloom._signals import shielded as shielded
from starloom._signals import shielded_often as shielded_often
from starloom._signals import stop_watching_for_sigterm as stop_watching_for_sigterm
from starloom._signals import watch_for_sigterm as watch_for_sigterm

T = TypeVar("T")
P = ParamSpec("P")


class ShieldedContext(Generic[T]):
    """Shields both ends of a context manager, and leaves it if a signal came while it was entered.

    The block between them is not shielded.
    """

    def __init__(self, manager: AbstractContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        entered: list[T] = []
        try:
            shielded(lambda: entered.append(self._manager.__enter__()))()
        except BaseException as error:
            if entered:
                self.__exit__(error.__class__, error, error.__traceback__)
            raise
        return entered[0]  # no handler runs between here and the block

    @shielded
    def __exit__(self, *error: Any) -> bool | None:
        return self._manager.__exit__(*error)


def shielded_contextmanager(
    generator: Callable[P, Iterator[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """Like `contextmanager`, with both ends shielded.

    Without that, a signal can skip the clean-up until the exception and its frames are dropped.
    """
    plain = contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return ShieldedContext(plain(*args, **kwargs))

    return make


class RLock(_thread.RLock):  # type: ignore[misc]
    """A lock that Ctrl-C can't leave held, for the program's thread outside a shielded call."""

    if sys.version_info >= (3, 14):
        # These versions run handlers between a C `__enter__` and its block, but not a Python one's.
        def __enter__(self) -> bool:
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                self._release_down_to(depth)
                raise

        @shielded
        def _release_down_to(self, depth: int) -> None:
            if self._recursion_count() > depth:
                self.release()


class Condition(RLock):  # type: ignore[misc]
    """Replaces `threading.Condition`, whose Python `__enter__` a signal can interrupt."""

    def __init__(self) -> None:
        self._sleepers: list[_thread.LockType] = []

    @shielded
    def wait(self, timeout: float | None = None) -> bool:
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        held = self._release_save()  # type: ignore[attr-defined]
        try:
            return interruptible(sleeper.acquire)(True, -1 if timeout is None else max(timeout, 0))
        finally:
            self._acquire_restore(held)  # type: ignore[attr-defined]
            self._sleepers.remove(sleeper)

    def notify_all(self) -> None:
        for sleeper in self._sleepers:
            if sleeper.locked():
                sleeper.release()
