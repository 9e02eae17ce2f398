"""The store's SQLite file: transactions that survive contention, damage and a read-only home.

A connection lasts for one transaction, so none crosses a thread or a fork. The journal is the
rollback kind, since write-ahead logging needs shared memory that NFS does not give. Commits are
flushed to the disk, journal first, so that a power cut leaves the old contents or the new.
"""

import fcntl
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from starloom.signals import interruptible, shielded

if TYPE_CHECKING:
    from pathlib import Path
    from sqlite3 import Connection

T = TypeVar("T")
Work = Callable[["Connection"], T]

FORMAT_VERSION = 1
LOCK_TIMEOUT_S = 20.0
_SHORT_TIMEOUT_S = 0.1  # after one timeout: whoever holds the lock is stuck
_BUSY_S = 0.1  # SQLite's own wait for a lock, which Ctrl-C can't end
_APPLICATION_ID = int.from_bytes(b"SLOM")
# EXTRA also flushes the journal's removal, without which a power cut undoes the commit. On macOS
# only the second setting reaches the disk.
_DURABLE = ("synchronous = EXTRA", "fullfsync = ON")
_PRIVATE = ("synchronous = OFF", "journal_mode = MEMORY")  # for a copy that a crash discards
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
    before=shielded(lambda: _in_transaction.acquire()),
    after_in_parent=shielded(lambda: _in_transaction.release()),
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
    """The model store could not be read or written, and it was opened with `strict`."""


class Damaged(Exception):
    """The file holds something that no version of the store writes."""


class Database:
    def __init__(self, path: "Path", strict: bool) -> None:
        self.path = path
        self._journal = path.with_name(f"{path.name}-journal")
        self._strict = strict
        self._warned: set[str] = set()
        self._timeout_s = LOCK_TIMEOUT_S

    def read(self, work: Work[T], default: T) -> T:
        try:
            if not self.path.exists():
                return default
        except OSError as error:
            self._report(f"cannot be read ({error})")
            return default
        found = self._attempt(work, writing=False)
        return default if found is None else found

    def write(self, work: Work[None]) -> None:
        self._attempt(work, writing=True)

    @shielded  # an exception that is kept would keep a cursor, and with it SQLite's lock
    def _attempt(self, work: Work[T], writing: bool) -> T | None:
        try:
            import sqlite3  # a process that finds no store and saves nothing never needs it
        except ImportError:
            self._report(
                "is left untouched, and what this run learns is not kept, because this Python has "
                "no sqlite3 module. Use a Python that was built with SQLite"
            )
            return None
        from starloom.models import lockless

        cause = ""
        for _ in range(3):
            inode, has_locks = None, True
            try:
                if writing:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                with self._folder_lock(fcntl.LOCK_SH):
                    if not writing and not self.path.exists():
                        return None
                    has_locks = not lockless.is_needed(self.path)
                    inode = self._inode()
                    if has_locks:
                        return self._with_locks(work, writing)
                    return self._without_locks(work, writing)
            except StoreError as newer:
                self._report(str(newer))
                return None
            except MemoryError:  # SQLite's answer to some damage too, but a sound file must stay
                cause = "out of memory, which may mean that it is damaged"
                break
            except (Damaged, sqlite3.Error, OSError, UnicodeDecodeError) as error:
                cause = str(error)
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                # Our statements are fixed, so one that fails to compile has met a damaged schema.
                damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
                if code == sqlite3.SQLITE_BUSY or isinstance(error, TimeoutError):
                    self._timeout_s = _SHORT_TIMEOUT_S
                # NFS fails a read of a file that another host has just replaced.
                is_stale = code == sqlite3.SQLITE_IOERR and not has_locks
                if is_stale or isinstance(error, lockless.LockLost):
                    continue
                if isinstance(error, OSError) or code not in damage:
                    break
            if not self._set_aside(inode, cause, has_locks):
                break
        action = "written, so what this run learned is not kept" if writing else "read"
        self._report(f"cannot be {action} ({cause}). STARLOOM_HOME names another folder")
        return None

    def _with_locks(self, work: Work[T], writing: bool) -> T | None:
        import sqlite3

        deadline = time.monotonic() + self._timeout_s
        while True:
            try:
                return self._transact(self.path.as_uri(), _DURABLE, work, writing)
            except sqlite3.OperationalError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            interruptible(time.sleep)(0.001)

    def _without_locks(self, work: Work[T], writing: bool) -> T | None:
        from starloom.models import lockless

        if not (writing or self._journal.exists()):
            return self._transact(f"{self.path.as_uri()}?immutable=1", (), work, False)
        with lockless.locked_copy(self.path, self._timeout_s) as copy:
            itself = f"{self.path.as_uri()}?vfs=unix-none"
            if not writing:
                return self._transact(itself, _DURABLE, work, False)
            if self._journal.exists():  # of a save with locks that crashed: reading rolls it back
                self._transact(itself, _DURABLE, lambda _: None, False)
                self._journal.unlink(missing_ok=True)
            lockless.fill(copy, self.path)
            address = f"{copy.as_uri()}?vfs=unix-none&mode=rw"
            result = self._transact(address, _PRIVATE, work, True)
            lockless.commit(copy, self.path)
            return result

    def _transact(self, uri: str, pragmas: Sequence[str], work: Work[T], writing: bool) -> T | None:
        import sqlite3

        connection = sqlite3.connect(uri, timeout=_BUSY_S, isolation_level=None, uri=True)
        with closing(connection) as db:
            for pragma in pragmas:
                db.execute(f"PRAGMA {pragma}")
            db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            (application,) = db.execute("PRAGMA application_id").fetchone()
            if version == 0 and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                if not writing:
                    return None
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
                        raise TimeoutError("its folder is locked")
                    interruptible(time.sleep)(0.002)
                yield
            finally:
                os.close(folder)

    def _set_aside(self, inode: int | None, cause: str, has_locks: bool) -> bool:
        """Of several processes that find the damage, only the first moves the file."""
        from starloom.models import lockless

        aside = self.path.with_name(f"{self.path.name}.corrupt")
        lock = nullcontext() if has_locks else lockless.locked_copy(self.path, self._timeout_s)
        try:
            with self._folder_lock(fcntl.LOCK_EX), lock:
                if inode is None or self._inode() != inode:
                    return True
                self._journal.unlink(missing_ok=True)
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
