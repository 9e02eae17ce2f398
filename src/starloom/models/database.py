"""The store's SQLite file: transactions that survive contention, damage and a read-only home.

A connection lasts for one transaction, so none crosses a thread or a fork. The journal is the
rollback kind, since write-ahead logging needs shared memory that NFS does not give. Commits are
not flushed to the disk: that is safe when a process dies, and saves milliseconds at each close.
"""

import fcntl
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pathlib import Path
    from sqlite3 import Connection

T = TypeVar("T")

FORMAT_VERSION = 1
LOCK_TIMEOUT_S = 20.0
_IMPATIENT_S = 0.1  # after one timeout: whoever holds the lock is stuck
_APPLICATION_ID = int.from_bytes(b"SLOM")
_SCHEMA = (
    """CREATE TABLE models (
        id INTEGER PRIMARY KEY, task TEXT, hardware TEXT, kind TEXT, quantity TEXT, code TEXT,
        implementation TEXT, updated REAL,
        UNIQUE (task, hardware, kind, quantity, code, implementation))""",
    """CREATE TABLE entries (
        model INTEGER, footprint TEXT, count INTEGER, mean REAL, m2 REAL, updated REAL,
        PRIMARY KEY (model, footprint)) WITHOUT ROWID""",
    """CREATE TABLE links (
        source TEXT, target TEXT, latency_s REAL, bytes_per_s REAL, UNIQUE (source, target))""",
    "CREATE TABLE rates (hardware TEXT, name TEXT, value REAL)",
    "CREATE INDEX rates_by_name ON rates (hardware, name)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# SQLite notes in memory which locks the process holds. A child forked in mid-transaction would
# wait for ever on a lock that nobody has, so a fork waits for the transaction instead.
_in_transaction = threading.RLock()


def _after_fork() -> None:
    global _in_transaction
    _in_transaction = threading.RLock()


os.register_at_fork(
    before=lambda: _in_transaction.acquire(),
    after_in_parent=lambda: _in_transaction.release(),
    after_in_child=_after_fork,
)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:  # any other cause means a file system without such locks
        return not isinstance(error, BlockingIOError)
    return True


class StoreWarning(UserWarning):
    """The model store could not be read or written, and the program goes on without it."""


class StoreError(OSError):
    """The same, from a strict store."""


class Damaged(Exception):
    """The file holds something that no version of the store writes."""


class Database:
    def __init__(self, path: "Path", strict: bool) -> None:
        self.path = path
        self._strict = strict
        self._warned: set[str] = set()
        self._timeout_s = LOCK_TIMEOUT_S

    def read(self, work: Callable[["Connection"], T], default: T) -> T:
        try:
            if not self.path.exists():
                return default
        except OSError as error:
            self._report(f"cannot be read ({error})")
            return default
        return self._attempt(work, default, writing=False)

    def write(self, work: Callable[["Connection"], T], default: T) -> T:
        return self._attempt(work, default, writing=True)

    def _attempt(self, work: Callable[["Connection"], T], default: T, writing: bool) -> T:
        import sqlite3  # a process that finds no store and saves nothing never needs it

        cause = ""
        for _ in range(3):
            inode = None
            try:
                if writing:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                with self._folder_lock(fcntl.LOCK_SH):
                    inode = self._inode()
                    return self._transact(work, default, writing)
            except StoreError as newer:
                self._report(str(newer))
                return default
            except MemoryError:  # SQLite's answer to some damage too, but a sound file must stay
                cause = "out of memory, which may mean that it is damaged"
                break
            except (Damaged, sqlite3.Error, OSError, UnicodeDecodeError) as error:
                cause = str(error)
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                # Our statements are fixed, so one that fails to compile has met a damaged schema.
                damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
                if code == sqlite3.SQLITE_BUSY:
                    self._timeout_s = _IMPATIENT_S
                if isinstance(error, OSError) or code not in damage:
                    break
            if not self._set_aside(inode, cause):
                break
        action = "written, so what this run learned is not kept" if writing else "read"
        self._report(f"cannot be {action} ({cause}). STARLOOM_HOME names another folder")
        return default

    def _transact(self, work: Callable[["Connection"], T], default: T, writing: bool) -> T:
        import sqlite3

        if not writing and not self.path.exists():
            return default
        connection = sqlite3.connect(self.path, timeout=self._timeout_s, isolation_level=None)
        with closing(connection) as db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            (application,) = db.execute("PRAGMA application_id").fetchone()
            if version == 0 and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                if not writing:
                    return default
                for statement in _SCHEMA:
                    db.execute(statement)
            elif version > FORMAT_VERSION:
                raise StoreError(
                    f"has format version {version}, and this Starloom reads {FORMAT_VERSION}. "
                    "It is left untouched: upgrade, or set STARLOOM_HOME to another folder"
                )
            elif (application, version) != (_APPLICATION_ID, FORMAT_VERSION):
                raise Damaged("it is some other database")
            result = work(db)
            db.execute("COMMIT")  # on any error, closing rolls back
            return result

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    @contextmanager
    def _folder_lock(self, mode: int) -> Iterator[None]:
        """Shared by transactions, and exclusive while the file is moved.

        A connection to the moved file would take the new file's journal for its own.
        """
        with _in_transaction:
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                deadline = time.monotonic() + self._timeout_s
                while not _try_lock(folder, mode):
                    if time.monotonic() > deadline:
                        self._timeout_s = _IMPATIENT_S
                        raise TimeoutError("its folder is locked")
                    time.sleep(0.002)
                yield
            finally:
                os.close(folder)

    def _set_aside(self, inode: int | None, cause: str) -> bool:
        """Of several processes that find the damage, one moves the file; none moves its heir."""
        aside = self.path.with_name(f"{self.path.name}.corrupt")
        try:
            with self._folder_lock(fcntl.LOCK_EX):
                if inode is None or self._inode() != inode:
                    return True
                self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
                self.path.replace(aside)
        except OSError:
            return False
        self._warn(f"is corrupt ({cause}). It is set aside as {aside.name}, and learning restarts")
        return True

    def _report(self, problem: str) -> None:
        if self._strict:
            raise StoreError(f"the model store {self.path} {problem}")
        self._warn(problem)

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"The model store {self.path} {problem}.", StoreWarning, stacklevel=1)
