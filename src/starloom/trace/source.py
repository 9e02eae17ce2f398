"""What a reader is, and the file that it is given, gzipped or not."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from starloom.trace.errors import TraceError
from starloom.trace.model import Note, Trace

HEAD_BYTES = 1 << 16


class Source:
    """One file. `head` is at least its first 64 KiB, decompressed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_short = False  # set once `chunks` meets the end of a damaged gzip stream
        self._absolute = path.absolute()  # a table may be read after the folder has changed
        self._stamp = self._current_stamp()
        with path.open("rb") as file:
            self.gzipped = file.read(2) == b"\x1f\x8b"
        self.head = b""
        for chunk in self.chunks(HEAD_BYTES):
            self.head += chunk
            if len(self.head) >= HEAD_BYTES:
                break

    def chunks(self, size: int = 1 << 18) -> Iterator[bytes]:
        """The content from its start, in pieces of at most `size` bytes."""
        with gzip.open(self._absolute) if self.gzipped else self._absolute.open("rb") as file:
            try:
                while chunk := file.read1(size):
                    yield chunk
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.cut_short = True

    @property
    def _encoding(self) -> str:
        wide = self.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return "utf-16" if wide else "utf-8-sig"

    @property
    def head_text(self) -> str:
        return self.head.decode(self._encoding, "replace")

    def text(self) -> Iterator[str]:
        """`chunks`, decoded."""
        return codecs.iterdecode(self.chunks(), self._encoding, "replace")

    def require_unchanged(self) -> None:
        """A reader calls this before it reads the file again, for a table that loads late."""
        if self._current_stamp() != self._stamp:
            raise TraceError(f"{self.path} changed after it was loaded. Load it again.")

    def truncation(self, how: str = "is truncated") -> Note:
        return Note("truncated", f"{self.path} {how}. Only what comes before was read.")

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self._absolute.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


class Reader(Protocol):
    """A module or object that reads one format."""

    def recognises(self, source: Source) -> bool:
        """Whether `source.head` begins a file of this format."""

    def read(self, source: Source) -> Trace:
        """The file's tables, on its own clock. Raises `TraceError` if it can't be read."""
