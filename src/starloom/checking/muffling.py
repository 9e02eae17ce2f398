"""Keeps an extra run of a body from being noticed outside the process."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

# Calling their functions again repeats no effect that matters. They compile and cache.
COMPILERS = frozenset({"numba", "pyopencl", "cupy", "pytools", "triton", "jax", "jaxlib"})
_OUTWARD = (
    *("os.chmod", "os.exec", "os.fork", "os.kill", "os.link", "os.mkdir", "os.posix_spawn"),
    *("os.putenv", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.system", "os.truncate"),
    *("shutil.", "socket.", "sqlite3.connect", "subprocess.", "tempfile.", "builtins.input"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MAY_WRITE_CACHES = COMPILERS | {"importlib", "_frozen_importlib", "_frozen_importlib_external"}

_muffled: set[int] = set()  # threads
_streams = threading.Lock()  # they belong to the process, and so to all its runtimes
os.register_at_fork(after_in_child=_streams._at_fork_reinit)  # type: ignore[attr-defined]


class OutwardEffect(BaseException):
    """Ends an extra run just before it would write a file, start a program or use a socket."""


class _Stream:
    def __init__(self, real: Any) -> None:
        self._real = real

    def write(self, text: str) -> int:
        if threading.get_ident() in _muffled or self._real is None:
            return len(text)
        return int(self._real.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def muffled() -> Iterator[None]:
    """For this thread: no printing, no logging, and `OutwardEffect` for what can't be undone."""
    _listen()
    with _streams, redirect_stdout(_Stream(sys.stdout)), redirect_stderr(_Stream(sys.stderr)):
        disabled = logging.root.manager.disable
        logging.disable()
        _muffled.add(threading.get_ident())
        try:
            yield
        finally:
            _muffled.discard(threading.get_ident())
            logging.disable(disabled)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # Python has no way to remove it


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _muffled or threading.get_ident() not in _muffled:
        return
    if not (arguments[2] & _WRITING if event == "open" else event.startswith(_OUTWARD)):
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _MAY_WRITE_CACHES:
            return
        frame = frame.f_back
    raise OutwardEffect(event)
