"""Streams one rank's trace to a file. Every method may be called from any thread."""

import errno
import hashlib
import json
import os
import re
import socket
import sys
import time
import uuid
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from starloom.signals import RLock, shielded
from starloom.trace.errors import TraceWarning
from starloom.trace.recording import _native, layout
from starloom.trace.recording.layout import PROGRAM

_BUFFER_BYTES = 32 << 20  # beyond this, the buffer goes to the file without waiting for a flush
_WORTH_A_CHUNK = 4096  # bytes; smaller batches are copied together
_REMEMBERED_NAMES = 4096
_PACK = {kind: layout.packer(kind).pack for kind in layout.RECORDS}
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer:
    """Creates a new file in `folder`, and never touches one that is there.

    The ranks of one run pass the same `run_id`. Times are integer nanoseconds on one clock.
    A folder that can't be used raises `OSError` here. A full disk, now or later, gives one
    `TraceWarning`, after which records are dropped.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        rank: int = 0,
        ranks: int = 1,
        run_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.run_id = uuid.uuid4().hex if run_id is None else str(run_id)
        self.path: Path | None = None
        self._process = os.getpid()
        self._file: int | None = None
        # `_lock` guards the buffers and is never held during I/O, so a slow disk stalls no worker.
        # `_file_lock` keeps flushes in order, and is taken first. A finalizer or signal handler
        # may record something in a thread that already holds either.
        self._lock, self._file_lock = RLock(), RLock()
        self._records: dict[str, list[bytes | bytearray]] = {}
        self._declarations: list[str] = []
        self._buffered = 0
        self._names: dict[tuple[str, ...], int] = {}
        self._next_name = 0
        header = {
            "run_id": self.run_id,
            "rank": rank,
            "ranks": ranks,
            "host": socket.gethostname(),
            "pid": self._process,
            "program": sys.argv[0] if sys.argv else "",
            "created_unix_ns": time.time_ns(),
            "created_monotonic_ns": time.monotonic_ns(),
            "switch_interval_s": sys.getswitchinterval(),
            "gil_enabled": getattr(sys, "_is_gil_enabled", lambda: True)(),
            "metadata": dict(metadata or {}),
        }
        opening = _chunk(layout.HEADER, _to_json(header).encode())
        try:
            self.path, self._file = _create(Path(folder).absolute(), self.run_id, rank)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            _warn(f"no trace is written to {folder}: {error.strerror}. The run goes on.")
        self._write([layout.PREAMBLE.pack(layout.MAGIC, layout.VERSION), *opening])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def active(self) -> bool:
        """False once closed, after a failed write, and in a forked child."""
        return self._file is not None and os.getpid() == self._process

    def write_records(self, kind: str, data: Any) -> None:
        """Add packed records: "tasks", "accesses", "regions", "overlaps", "waits" or "metrics"."""
        view = memoryview(data)
        size = layout.RECORDS[kind][1].itemsize
        if view.nbytes % size:
            raise ValueError(f"{view.nbytes} bytes are not whole {kind} records of {size} bytes")
        if view.nbytes:
            self._add(kind, data if isinstance(data, bytes) else view.tobytes())

    def workers(self, workers: Iterable[tuple[str, str, int]]) -> None:
        """Each worker's name, kind and memory, in the order of their numbers."""
        for index, (name, kind, memory) in enumerate(workers):
            self.declare("worker", id=index, name=name, kind=kind, memory=memory)

    def memories(self, memories: Iterable[tuple[str, int | None]]) -> None:
        """Each memory's name and capacity in bytes. The host's comes first."""
        for index, (name, capacity) in enumerate(memories):
            self.declare("memory", id=index, name=name, capacity=capacity)

    def metric(self, id: int, name: str, unit: str = "") -> None:
        self.declare("metric", id=id, name=name, unit=unit)

    def note(self, key: str, value: Any) -> None:
        """Add to the metadata. A later value replaces an earlier one."""
        self.declare("note", key=key, value=value)

    def transfer(
        self, source: int, target: int, bytes: int, start: int, end: int, task: int | None = None
    ) -> None:
        self._pack("transfers", start, end, bytes, task or 0, source, target)

    def eviction(self, memory: int, bytes: int, time: int, written_back: bool) -> None:
        self._pack("evictions", time, bytes, memory, bool(written_back))

    def region(self, name: str, start: int, end: int, thread: int | None = None) -> None:
        """A span that the user marked, on a worker or else in the program."""
        number = self._intern("mark", name=name)
        self._pack("marks", start, end, number, PROGRAM if thread is None else thread)

    def sent(self, peer: int, tag: int, bytes: int, time: int, task: int | None = None) -> None:
        self._pack("sends", time, bytes, task or 0, tag, peer)

    def received(self, peer: int, tag: int, bytes: int, time: int, task: int | None = None) -> None:
        self._pack("receives", time, bytes, task or 0, tag, peer)

    def sync(self, index: int, time: int, reference: int | None = None) -> None:
        """When this rank left barrier number `index`, and what rank 0's clock read then."""
        self._pack("syncs", index, time, layout.UNKNOWN_TIME if reference is None else reference)

    def track(self, name: str, unit: str, time: int, value: float) -> None:
        """One sample of a curve, which holds until the next."""
        self._pack("samples", time, value, self._intern("track", name=name, unit=unit), 0)

    def memory_used(self, memory: int, time: int, bytes: int) -> None:
        """One sample of how many bytes a memory holds."""
        self._pack("samples", time, bytes, self._intern("track", memory=memory, unit="B"), 0)

    @shielded
    def flush(self) -> None:
        """Hand all that was recorded to the operating system, where it outlives the process."""
        if not self.active:
            return
        with self._file_lock:
            with self._lock:
                records, self._records = self._records, {}
                declarations, self._declarations = self._declarations, []
                self._buffered = 0
            pieces = []
            if declarations:
                pieces += _chunk(layout.DECLARATIONS, f"[{','.join(declarations)}]".encode())
            for kind in layout.RECORDS:
                for data in records.get(kind, ()):
                    pieces += _record_chunks(kind, memoryview(data))
            self._write(pieces)

    @shielded
    def close(self) -> None:
        if not self.active:
            return
        with self._file_lock:
            self.flush()
            self._write(_chunk(layout.END, b""))
            self._stop(None)

    def _pack(self, kind: str, *fields: float) -> None:
        self._add(kind, _PACK[kind](*fields))

    def _add(self, kind: str, data: bytes) -> None:
        if not self.active:
            return
        with self._lock:
            buffers = self._records.setdefault(kind, [])
            if len(data) >= _WORTH_A_CHUNK:
                buffers.append(data)
            elif buffers and isinstance(buffers[-1], bytearray):
                buffers[-1].extend(data)
            else:
                buffers.append(bytearray(data))
            self._buffered += len(data)
        if self._buffered > _BUFFER_BYTES:
            self.flush()

    def declare(self, what: str, **fields: Any) -> None:
        """Adds one of the declarations that docs/reference/trace-format.md lists."""
        if self.active:
            text = _to_json({"is": what, **fields})
            with self._lock:
                self._declarations.append(text)
                self._buffered += len(text)

    def _intern(self, what: str, **fields: Any) -> int:
        if not self.active:
            return 0
        key = (what, *fields.values())
        with self._lock:
            number = self._names.get(key)
            if number is None:
                if len(self._names) >= _REMEMBERED_NAMES:  # such as f"step {i}"
                    self._names.clear()
                number = self._next_name
                self._next_name += 1
                self.declare(what, id=number, **fields)
                self._names[key] = number  # last, so that Ctrl-C leaves no name undeclared
            return number

    def _write(self, pieces: list[memoryview | bytes]) -> None:
        """One system call as a rule, since each one gives the GIL away and waits to get it back."""
        try:
            while pieces and self._file is not None:
                written = os.writev(self._file, pieces[:512])
                while pieces and written >= len(pieces[0]):
                    written -= len(pieces.pop(0))
                if written:
                    pieces[0] = pieces[0][written:]
        except OSError as error:
            self._stop(error)

    def _stop(self, error: OSError | None) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        try:
            os.close(file)
        except OSError as late:  # network file systems report a full disk only now
            error = error or late
        if error:
            _warn(
                f"the trace {self.path} stops here: {error.strerror}. "
                "What was written so far can be read, and the run goes on."
            )


def _chunk(tag: bytes, payload: bytes | memoryview) -> list[memoryview | bytes]:
    return [layout.CHUNK.pack(tag, len(payload), zlib.crc32(payload)), payload]


def _record_chunks(kind: str, data: memoryview) -> list[memoryview | bytes]:
    tag, record = layout.RECORDS[kind]
    step, pieces = layout.MAX_CHUNK_BYTES // record.itemsize * record.itemsize, []
    for offset in range(0, len(data), step):
        part = data[offset : offset + step]
        room = np.empty(len(part) // 4 * 5, np.uint8)
        pieces += _chunk(tag, room.data[: _native.pack_into(part, record.itemsize, room)])
    return pieces


def _to_json(value: object) -> str:
    return json.dumps(
        value,
        separators=(",", ":"),
        default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other),
    )


def _warn(message: str) -> None:
    try:
        warnings.warn(message, TraceWarning, stacklevel=2)
    except TraceWarning:  # under `-W error`; losing the trace must not lose the run
        print(f"TraceWarning: {message}", file=sys.stderr)


def _create(folder: Path, run_id: str, rank: int) -> tuple[Path, int]:
    """Runs are numbered for people, and told apart by a token, so ranks need not agree first."""
    folder.mkdir(parents=True, exist_ok=True)
    token = hashlib.sha256(run_id.encode()).hexdigest()[:8]
    earlier = [found for name in os.listdir(folder) if (found := re.match(layout.FILE_NAME, name))]
    fresh = max((int(found["number"]) for found in earlier), default=0) + 1
    number = max((int(f["number"]) for f in earlier if f["token"] == token), default=fresh)
    while True:
        path = folder / f"run{number:03}-{token}-rank{rank}.sltrace"
        try:
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            number = max(number + 1, fresh)
