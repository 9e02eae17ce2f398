"""Starloom's own background threads."""

import contextvars
import sys
import threading
from collections.abc import Callable


def start_daemon(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"starloom-{name}", daemon=True)
    # On free-threaded Python it would otherwise keep the caller's context variables alive.
    contextvars.Context().run(thread.start)
    return thread


class Periodic:
    """A thread that does one thing at intervals."""

    def __init__(self, name: str, period_s: float, action: Callable[[], None]) -> None:
        self._period_s = period_s
        self._action = action
        self._stopping = threading.Event()
        self._thread = start_daemon(name, self._run)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(self._period_s):
            try:
                self._action()
            except Exception:  # work would pile up without end if this thread died
                sys.excepthook(*sys.exc_info())
