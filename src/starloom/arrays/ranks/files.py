"""Has rank 0 alone change the files that the program names, as one process would.

A library's own files, such as caches, are left to each rank, since not all may come to them.
"""

import builtins
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import FrameType
from typing import Any

from starloom._core import arrays as native
from starloom.arrays.ranks.job import is_same_on_all, job, meet, on_each, on_first
from starloom.data.arguments.origins import is_own_frame

_CHANGERS = {
    os: ("mkdir", "makedirs", "remove", "unlink", "rename", "replace", "rmdir", "symlink"),
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree"),
}

_open = io.open
_written: set[str] = set()  # rank 0 may still be writing these
_changing: list[None] = []  # not empty while a change is under way


def install() -> None:
    builtins.open = io.open = _open_once
    os.fsync = _sync_unless_unused(os.fsync)
    for module, names in _CHANGERS.items():
        for name in names:
            setattr(module, name, _once(getattr(module, name)))


def path_of(file: object) -> str | None:
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    return os.path.abspath(os.fsdecode(file))


def is_shared(what: str, *paths: object) -> bool:
    """Whether all ranks name the same files. If so, all have finished with what those held."""
    return native.splits_here() and not _changing and is_same_on_all(what, paths)


@contextmanager
def changing() -> Iterator[None]:
    """In the block, this rank's calls reach the files themselves."""
    _changing.append(None)
    try:
        yield
    finally:
        _changing.pop()


def _is_named(path: str, caller: FrameType) -> bool:
    """Whether the program gave this path to the library that now uses it."""
    frame: FrameType | None = caller
    called = None
    while frame and not is_own_frame(frame):
        if frame.f_code.co_name == "<module>":
            return False
        frame, called = frame.f_back, frame
    if called is None or frame is None:
        return frame is not None
    given: list[object] = []
    for value in called.f_locals.values():
        kind = type(value)
        given += value[:8] if kind is tuple else [*value.values()][:8] if kind is dict else [value]
    names = (path_of(each) for each in given if type(each) is str or _is_path_object(each))
    return any(path == name or path.startswith(f"{name}.") for name in names)


def _is_path_object(value: object) -> bool:
    return hasattr(type(value), "__fspath__")


def _is_programs(path: str | None, caller: FrameType) -> bool:
    if not path or _changing or not native.splits_here() or path.startswith("/dev/"):
        return False
    return _is_named(path, caller)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        paths = [*map(path_of, args[:2])] or [None]
        if not _is_programs(paths[0], sys._getframe(1)) or not is_shared(name, *paths):
            return function(*args, **options)
        with changing():
            return on_first(name, lambda: function(*args, **options))

    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if function in supported:
            supported.add(call)
    return call


class _Opener:
    """Like the built-in function, it does not become a method when a class keeps it."""

    __name__ = __qualname__ = "open"
    __wrapped__ = staticmethod(_open)

    def __call__(self, file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
        if not isinstance(mode, str) or "r" in mode:
            return _open(file, mode, *args, **options)
        path, caller = path_of(file), sys._getframe(1)
        may_read_back = "+" in mode and not is_own_frame(caller)
        if may_read_back or not _is_programs(path, caller) or not is_shared("open", path):
            return _open(file, mode, *args, **options)
        if job.rank:
            file, mode = os.devnull, mode.replace("x", "w")
        with changing():
            opened = on_each("open", lambda: _open(file, mode, *args, **options))
        _watch_readers()
        _written.add(str(path))
        return opened

    def __reduce__(self) -> str:
        return "open"


_open_once = _Opener()
_open_once.__module__ = "builtins"


@cache
def _watch_readers() -> None:
    def wait_for_writer(event: str, args: tuple[Any, ...]) -> None:
        is_ours = event == "open" and not _changing and native.splits_here()
        if is_ours and path_of(args[0]) in _written:
            meet("reading a file")

    sys.addaudithook(wait_for_writer)


def _sync_unless_unused(usual: Callable[..., None]) -> Callable[..., None]:
    @wraps(usual)
    def fsync(fd: Any) -> None:
        number = fd if isinstance(fd, int) else fd.fileno()
        if not (job.rank and stat.S_ISCHR(os.fstat(number).st_mode)):  # it has the null device
            usual(fd)

    return fsync
