"""The FxT container: blocks, and in one of them a stream of events."""

import struct
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from starloom.trace.arrays import Array
from starloom.trace.errors import TraceError
from starloom.trace.readers._fxt import EventFilter, Field
from starloom.trace.readers.building import NarrowColumn
from starloom.trace.source import Source

# A number stands for the parameter at that position. An event too short to have it gives -1.
Wanted: TypeAlias = Mapping[int, Mapping[str, int | tuple[Field, int]]]
Columns: TypeAlias = dict[str, Array]

TIME = (Field.TIME, 0)
COUNT = (Field.COUNT, 0)

_ARCHITECTURE_BYTES = 4
_BLOCK = struct.Struct("<QQ")  # size, type
_MACHINE_FACTS = 1  # also holds the process list, which is private, and is skipped unread
_EVENTS = 0x201
_BATCH_BYTES = 1 << 23


def text_at(position: int) -> tuple[Field, int]:
    return Field.TEXT, position


def first_block_order(head: bytes) -> str | None:
    """The byte order of an FxT file. The format has no magic number."""
    for order in "<>":
        if len(head) >= _ARCHITECTURE_BYTES + _BLOCK.size and head[0] == 0 and head[1] <= 1:
            size, kind = struct.unpack_from(f"{order}QQ", head, _ARCHITECTURE_BYTES)
            if kind == _MACHINE_FACTS and _BLOCK.size <= size < 1 << 32:
                return order
    return None


class Scan:
    """One pass over a file, which keeps the wanted fields of the wanted events."""

    def __init__(self, source: Source, wanted: Wanted) -> None:
        source.require_unchanged()
        self._source = source
        self._wanted = wanted
        self._chunks = source.chunks()
        self._buffer = b""
        self.problem: str | None = None  # why the pass ended early
        self.filter = EventFilter(
            [
                (code, [(Field.NUMBER, at) if isinstance(at, int) else at for at in picks.values()])
                for code, picks in wanted.items()
            ]
        )

    def batches(self) -> Iterator[dict[int, Columns]]:
        fed = 0
        rest = b""
        for chunk in self._event_bytes():
            rest += chunk
            rest = rest[self.filter.feed(rest) :]
            if self.filter.damaged:
                break
            fed += len(chunk)
            if fed >= _BATCH_BYTES:
                fed = 0
                yield self._take()
        if rest and not self.problem:
            self.problem = f"is damaged after event {self.filter.events}"
        yield self._take()

    def columns(self) -> dict[int, Columns]:
        kept = {
            code: {name: NarrowColumn() for name in picks} for code, picks in self._wanted.items()
        }
        for batch in self.batches():
            for code, columns in batch.items():
                for name, values in columns.items():
                    kept[code][name].extend(values)
        return {
            code: {name: column.values(wide=name == "time") for name, column in columns.items()}
            for code, columns in kept.items()
        }

    def texts(self) -> list[str]:
        return [text.decode(errors="replace") for text in self.filter.texts()]

    def _take(self) -> dict[int, Columns]:
        return {
            code: dict(
                zip(picks, np.frombuffer(rows, np.int64).reshape(-1, len(picks)).T, strict=True)
            )
            for (code, picks), rows in zip(self._wanted.items(), self.filter.take(), strict=True)
        }

    def _event_bytes(self) -> Iterator[bytes]:
        self._skip(_ARCHITECTURE_BYTES)
        while len(header := b"".join(self._next(_BLOCK.size))) == _BLOCK.size:
            size, kind = _BLOCK.unpack(header)
            if kind == _EVENTS:
                # The size is filled in at exit, so a killed program leaves none.
                yield from self._next(size - _BLOCK.size if size >= _BLOCK.size else 1 << 64)
                for _ in self._chunks:  # gzip compares its checksum at the very end
                    pass
                if self._source.cut_short and not self.problem:
                    self.problem = "is truncated or damaged, by its gzip checksum"
                return
            if size < _BLOCK.size:
                raise TraceError(f"{self._source.path} is an FxT file with a damaged header.")
            if kind == _EVENTS - 1:
                raise TraceError(f"{self._source.path} has 32-bit events, which are not supported.")
            self._skip(size - _BLOCK.size)

    def _next(self, count: int) -> Iterator[bytes]:
        while count:
            self._buffer = self._buffer or next(self._chunks, b"")
            if not self._buffer:
                self.problem = "is truncated"
                return
            piece, self._buffer = self._buffer[:count], self._buffer[count:]
            count -= len(piece)
            yield piece

    def _skip(self, count: int) -> None:
        for _ in self._next(count):
            pass
