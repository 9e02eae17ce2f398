"""Keeps what is costly to make, such as workers, for a call that may soon follow."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from starloom.signals import shielded
from starloom.threads import start_daemon

_KEPT_S = 10.0


class _Item(NamedTuple):
    value: Any
    discard: Callable[[Any], object]
    expires: float


class _KeepAliveCache:
    """One item for each name. A thread discards those that expire, and ends when none is left."""

    def __init__(self) -> None:
        self._items: dict[str, _Item] = {}
        self._lock = threading.RLock()  # a finalizer or a signal handler may come back here
        self._has_thread = False

    def take(self, name: str) -> Any:
        """Remove and return what is kept under a name. None if nothing is."""
        item = self._items.pop(name, None)
        return None if item is None else item.value

    @shielded
    def keep(self, name: str, value: Any, discard: Callable[[Any], object]) -> None:
        """Keep a value for a while. It is discarded at once if the name is taken."""
        item = _Item(value, discard, time.monotonic() + _KEPT_S)
        with self._lock:
            if self._start_thread() and self._items.setdefault(name, item) is item:
                return
        discard(value)

    @shielded
    def clear(self, due_by: float = float("inf")) -> None:
        """Discard the items that expire by a time, or else all."""
        with self._lock:  # held throughout, so that exit waits for the thread
            for name, seen in self._items.copy().items():
                if seen.expires <= due_by and (item := self._items.pop(name, None)):
                    item.discard(item.value)

    def _start_thread(self) -> bool:
        """Whether there is now a thread to discard what expires."""
        if not threading.main_thread().is_alive():  # nothing would clear it before exit
            return False
        if not self._has_thread:
            try:
                start_daemon("keep-alive", self._expire)
            except RuntimeError:  # out of threads
                return False
            self._has_thread = True
        return True

    def _expire(self) -> None:
        try:
            while self._sleep_until_due():
                self.clear(time.monotonic())
        except BaseException:
            self._has_thread = False
            raise

    def _sleep_until_due(self) -> bool:
        with self._lock:
            due = min((item.expires for item in self._items.copy().values()), default=None)
            if due is None:
                self._has_thread = False
                return False
        time.sleep(max(due - time.monotonic(), 0))
        return True

    def _after_fork(self) -> None:
        self._lock, self._has_thread = threading.RLock(), False
        self.clear()


cache = _KeepAliveCache()
atexit.register(cache.clear)
os.register_at_fork(after_in_child=cache._after_fork)
