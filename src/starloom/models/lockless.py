"""Sharing the store's file where the file system has no locks, or none that other hosts see.

The file is then never changed in place. A writer changes a copy and renames it over the file, so
readers need no lock, and a crash leaves either the old file or the new one.

The writers' lock is a folder that holds the copy. A writer takes it by renaming its own folder onto
it, which fails unless it is empty. Another breaks an abandoned lock by deleting the copy, whose
name is unique. That is safe even if the holder is only slow: with no copy it can't commit.
"""

import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from starloom.signals import interruptible

ABANDONED_S = 3.0  # of a copy that has not changed
_MOUNTS = "/proc/self/mountinfo"
# With these options of NFS, SMB and Lustre, a lock succeeds and holds on this host alone.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix", "nobrl", "localflock"}


class LockLost(OSError):
    """Another writer took this one for dead, and broke its lock."""


def is_needed(path: Path) -> bool:
    """Once one host has needed it, all use it, since they would not see each other's locks."""
    return _marker(path).exists() or _refuses_locks(path) or _has_local_locks(path.parent)


def _marker(path: Path) -> Path:
    return path.with_name(f"{path.name}.no-locks")


def _refuses_locks(path: Path) -> bool:
    """SQLite would take ENOLCK for another process's lock, and wait."""
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        file = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)  # an empty file is an empty store
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)  # a byte that SQLite never locks
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    finally:
        os.close(file)
    return False


def _has_local_locks(folder: Path) -> bool:
    device = folder.stat().st_dev
    ours = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* (\S+)$"
    with suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        if found := re.search(ours, mounts.read(), re.MULTILINE):
            return not _LOCAL_LOCKS.isdisjoint(found[1].split(","))
    return False


@contextmanager
def locked_copy(path: Path, timeout_s: float) -> Iterator[Path]:
    """Takes the lock, and gives an empty file, which `commit` can put in place of `path`."""
    _marker(path).touch()
    lock, name = path.with_name(f"{path.name}.lock"), os.urandom(8).hex()
    own = path.with_name(f"{lock.name}-{name}")
    own.mkdir()
    try:
        (own / name).touch()
        _take(own, lock, timeout_s)
        try:
            yield lock / name
        except Exception as error:
            if (lock / name).exists():
                raise
            raise LockLost("another process took this one's save for abandoned") from error
    finally:
        shutil.rmtree(own, ignore_errors=True)
        (lock / name).unlink(missing_ok=True)
        with suppress(OSError):  # the next writer has it
            lock.rmdir()


def _take(own: Path, lock: Path, timeout_s: float) -> None:
    # Hosts' clocks differ, so a copy's age is how long this process has seen it unchanged.
    seen: dict[tuple[Path, int, int], float] = {}
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            own.rename(lock)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError("it is locked")
        with suppress(FileNotFoundError):
            for copy in lock.iterdir():
                status = copy.stat()
                since = seen.setdefault((copy, status.st_size, status.st_mtime_ns), now)
                if now - since > ABANDONED_S:
                    copy.unlink()
            with suppress(OSError):  # some file systems rename nothing onto a folder
                lock.rmdir()
        interruptible(time.sleep)(0.005)


def fill(copy: Path, path: Path) -> None:
    with copy.open("r+b") as target, suppress(FileNotFoundError), path.open("rb") as source:
        shutil.copyfileobj(source, target)
        with suppress(PermissionError):  # not every file system has modes
            shutil.copymode(path, copy)


def commit(copy: Path, path: Path) -> None:
    _flush(copy)
    copy.replace(path)
    with suppress(OSError):  # not every file system can flush a folder
        _flush(path.parent)


def _flush(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)
