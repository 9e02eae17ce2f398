"""Has rank 0 alone change the program's files, as one process would.

The C library's functions call `_on_call` for Python and for all compiled code. The other ranks get
a sink for a file that they only write, and a private copy of one that they may read back.
Names appear and vanish only while all ranks meet, so in between all see the same ones.
"""

import _imp
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import IO, Any

from starloom._core import arrays as native
from starloom.arrays.ranks import stand_ins
from starloom.arrays.ranks.job import is_same_on_all, job, meet, on_each, on_first
from starloom.arrays.ranks.naming import is_programs, path_of

# These look before they change, or change many names, so rank 0 alone runs all of them.
_ROUTINES = {
    os: ("makedirs",),
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree"),
}
_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_written: set[str] = set()  # rank 0 may still be writing these
_updated: dict[str, os.stat_result] = {}  # the program has these open for reading and writing
_copies: dict[str, IO[bytes]] = {}  # of those, on the other ranks
_changing: list[None] = []  # not empty while a change is under way


@contextmanager
def leaving_new_libraries_alone() -> Iterator[None]:
    """For loading MPI, whose own files must never lead to a meeting of the ranks."""
    native.watch_new_libraries(True)
    try:
        yield
    finally:
        native.watch_new_libraries(False)


def install() -> None:
    for module, names in _ROUTINES.items():
        for name in names:
            setattr(module, name, _once(getattr(module, name)))
    _imp.create_dynamic = _watching_after(_imp.create_dynamic)
    ctypes.CDLL.__init__ = _watching_after(ctypes.CDLL.__init__)  # type: ignore[method-assign]
    native.set_file_handler(_on_call, False)


def uninstall() -> None:
    native.set_file_handler(None, False)


def is_shared(what: str, *paths: object) -> bool:
    """Whether all ranks name the same files. If so, all have finished with what those held."""
    if not (native.splits_here() and not _changing and is_same_on_all(what, paths)):
        return False
    if what != "open":
        for path in paths:
            _forget(path)
    return True


@contextmanager
def changing() -> Iterator[None]:
    """In the block, this rank's calls reach the files themselves."""
    _changing.append(None)
    try:
        yield
    finally:
        _changing.pop()


def _watching_after(load: Callable[..., Any]) -> Any:
    @wraps(load)
    def call(*args: Any, **options: Any) -> Any:
        loaded = load(*args, **options)
        native.watch_new_libraries(True)
        return loaded

    return call


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        paths = [*map(path_of, args[:2])] or [None]
        if not (paths[0] and is_programs(paths[0], sys._getframe(1)) and is_shared(name, *paths)):
            return function(*args, **options)
        with changing():
            return on_first(name, lambda: function(*args, **options))

    return call


def _on_call(name: str, given: bytes, other: bytes | None, flags: int, mode: int) -> int | None:
    """Gives the call's result, or the negative of its error's number. None lets it go ahead."""
    try:
        path, caller = str(path_of(given)), sys._getframe().f_back
        if not native.splits_here():
            return _refuse_if_unsafe(path, flags, caller)
        if _changing or not given:
            return None
        if name == "stat" or (name == "open" and not flags & _CHANGES):
            return _look_at(path, name == "open") if path in _written else None
        second = path_of(other) if name == "rename" else None
        if not any(p and (p in _written or is_programs(p, caller)) for p in (path, second)):
            return None
        if not is_shared(name, path, second):
            return None
        if name == "open":
            return _open(path, flags, mode)
        arguments = {"mkdir": (given, mode), "rename": (given, other)}.get(name)
        on_first(name, partial(getattr(os, name), *arguments or filter(None, (other, given))))
        if second and path in _written:
            _written.add(second)
        return 0
    except OSError as error:
        return -(error.errno or errno.EIO)


def _open(path: str, flags: int, mode: int) -> int:
    opened: list[int] = []
    _forget_closed()
    try:
        own = (
            partial(_open_stand_in, path, flags)
            if job.rank
            else partial(os.open, path, flags, mode)
        )
        on_each("open", lambda: opened.append(own()))
    except BaseException:
        for file in opened:
            os.close(file)
        if path not in _updated:
            _forget(path)
        raise
    os.set_inheritable(opened[0], not flags & os.O_CLOEXEC)
    _written.add(path)
    if flags & os.O_RDWR:
        _updated[path] = os.fstat(opened[0])
    native.watch_new_libraries(True)  # libraries load plug-ins by themselves
    native.set_file_handler(_on_call, True)
    return opened[0]


def _open_stand_in(path: str, flags: int) -> int:
    """Rank 0 opens the file meanwhile, but writes nothing until all ranks have returned."""
    flags &= os.O_ACCMODE | os.O_TRUNC | os.O_APPEND
    keeps = not flags & os.O_TRUNC and os.path.isfile(path)
    if path not in _copies and not flags & os.O_RDWR:
        return stand_ins.open_sink(os.path.getsize(path) if keeps else 0, flags)
    if path not in _copies:
        with changing():
            _copies[path] = stand_ins.copy_of(path if keeps else None)
    return stand_ins.reopen(_copies[path], flags)


def _look_at(path: str, opens: bool) -> int | None:
    """While the program updates a file, each rank sees its own. Afterwards all wait for rank 0."""
    _forget_closed()
    if path not in _updated:
        meet("reading a file")
    if not (copy := _copies.get(path)):
        return None
    return stand_ins.reopen(copy, os.O_RDONLY) if opens else copy.fileno()


def _forget_closed() -> None:
    if not _updated:
        return
    ours = {copy.fileno() for copy in _copies.values()}
    open_files = [each for number, each in stand_ins.open_files(os.O_RDWR) if number not in ours]
    for path, status in [*_updated.items()]:
        if not any(os.path.samestat(status, each) for each in open_files):
            _forget(path)


def _forget(path: object) -> None:
    _updated.pop(str(path), None)
    if copy := _copies.pop(str(path), None):
        copy.close()


def _refuse_if_unsafe(path: str, flags: int, caller: FrameType | None) -> int | None:
    """Only the main thread can meet the other ranks. Elsewhere, every rank opens the file itself.

    Writing it whole then gives the same bytes several times, but updates would get mixed.
    """
    if not flags & (os.O_RDWR | os.O_APPEND) or flags & os.O_EXCL or not is_programs(path, caller):
        return None
    print(
        f"Starloom: all {job.size} ranks would update {path} at once, since it is opened by a "
        "task, another thread or a forked child. Open it on the program's main thread. To run each "
        "rank as a program of its own, set STARLOOM_SPLIT=0.",
        file=sys.stderr,
    )
    return -errno.EPERM
