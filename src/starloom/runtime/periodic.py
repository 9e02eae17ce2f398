"""A thread that does one thing at intervals."""

import sys
import threading
from collections.abc import Callable

from starloom.runtime.daemons import start_daemon


class Periodic:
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
