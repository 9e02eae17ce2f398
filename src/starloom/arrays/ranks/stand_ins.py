"""Nameless files that a rank gets in place of one that rank 0 writes."""

import ctypes
import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from starloom.data import budget

_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_EMPTYING_S = 0.2
_MOST_SINKS = 64  # each takes a descriptor, so a burst of small files must not wait for the thread

_lock = threading.Lock()
_sinks: list[IO[bytes]] = []
_is_running: list[None] = []  # not empty while a thread empties them


def copy_of(path: str | None) -> IO[bytes]:
    copy = tempfile.TemporaryFile(dir=budget.scratch_folder())  # noqa: SIM115
    if path:
        shutil.copyfile(path, _name_of(copy))
    return copy


def reopen(file: IO[bytes], flags: int) -> int:
    return os.open(_name_of(file), flags)


def open_sink(size: int, flags: int) -> int:
    """For writing only. It keeps no contents, but has positions, which the null device lacks."""
    (sink := copy_of(None)).truncate(size)
    opened = reopen(sink, flags)
    with _lock:
        if len(_sinks) >= _MOST_SINKS:
            _tidy()
        if not _is_running:
            _is_running.append(None)
            threading.Thread(target=_empty_sinks, name="starloom-files", daemon=True).start()
        _sinks.append(sink)
    return opened


def open_files(access: int) -> Iterator[tuple[int, os.stat_result]]:
    """This process's descriptors with that access mode."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == access:
                yield number, os.fstat(number)


def _name_of(file: IO[bytes]) -> str:
    return f"/proc/self/fd/{file.fileno()}"


def _empty_sinks() -> None:
    while True:
        time.sleep(_EMPTYING_S)
        with _lock:
            _tidy()
            if not _sinks:
                return _is_running.clear()


def _tidy() -> None:
    in_use = {(each.st_dev, each.st_ino) for _, each in open_files(os.O_WRONLY)}
    for sink in _sinks.copy():
        status = os.fstat(sink.fileno())
        if (status.st_dev, status.st_ino) not in in_use:
            _sinks.remove(sink)
            sink.close()
        elif status.st_blocks:
            start, length = ctypes.c_int64(0), ctypes.c_int64(status.st_size)
            ctypes.pythonapi.fallocate(sink.fileno(), _PUNCH_HOLE, start, length)
