"""Builds the bytes of a file a column at a time, so that no Python runs for each event."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array
from starloom.trace.model import text_codes

Part: TypeAlias = "str | bytes | Array | pa.Array | pa.ChunkedArray"
Content: TypeAlias = "Iterable[bytes | pa.Buffer]"
BYTES = pa.large_binary()
BATCH_ROWS = 1 << 16


def as_bytes(part: Part) -> Any:
    """Numbers become their decimal digits."""
    if isinstance(part, str | bytes):
        return pa.scalar(part.encode() if isinstance(part, str) else part, BYTES)
    column = part.combine_chunks() if isinstance(part, pa.ChunkedArray) else part
    column = column if isinstance(column, pa.Array) else pa.array(column)
    return column if column.type == BYTES else column.cast(pa.large_string()).cast(BYTES)


def join(*parts: Part) -> pa.Array:
    """Concatenates the parts of each row. A null in any part makes the row null."""
    return pc.binary_join_element_wise(*map(as_bytes, parts), as_bytes(""))


def optional(part: Part, default: str = "") -> pa.Array:
    return as_bytes(part).fill_null(as_bytes(default))


def map_text(column: pa.ChunkedArray, encode: Callable[[str], str | bytes]) -> pa.Array:
    """A text column with `encode` applied, once for each distinct text."""
    codes, names = text_codes(column)
    used, rows = np.unique(codes, return_inverse=True)
    return pa.array([None if at < 0 else encode(names[at]) for at in used], BYTES).take(rows)


def _offsets(rows: pa.Array) -> Array:
    return np.frombuffer(rows.buffers()[1], np.int64)[rows.offset : rows.offset + len(rows) + 1]


def flat(rows: pa.Array) -> pa.Buffer:
    """All rows, end to end."""
    rows = rows.drop_null()
    if not len(rows):
        return pa.py_buffer(b"")
    offsets = _offsets(rows)
    return rows.buffers()[2][int(offsets[0]) : int(offsets[-1])]


def from_pieces(data: Array | pa.Buffer, offsets: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(BYTES, len(offsets) - 1, buffers)


def gather(pieces: pa.Array, owners: Array, count: int, separator: str = "") -> pa.Array:
    """For each of `count` rows, the pieces that it owns, joined in their order."""
    order = np.argsort(owners, kind="stable")
    offsets = np.searchsorted(owners[order], np.arange(count + 1))
    lists = pa.LargeListArray.from_arrays(offsets, pieces.take(order))
    return pc.binary_join(lists, as_bytes(separator))


def milliseconds(ns: Array | pa.ChunkedArray) -> pa.Array:
    """Times as text, with all six decimals, so that nothing is rounded."""
    ns = pa.array(ns) if isinstance(ns, np.ndarray) else ns.combine_chunks()
    return as_bytes(pc.multiply(ns.cast(pa.decimal128(19, 0)), _MILLIONTH).cast(pa.string()))


_MILLIONTH = pa.scalar("0.000001").cast(pa.decimal128(6, 6))


def hexadecimal(values: Array, digits: int) -> pa.Array:
    shifts = np.arange(4 * digits - 4, -1, -4, dtype=np.uint64)
    nibbles = values.astype(np.uint64)[:, None] >> shifts & np.uint64(15)
    characters = np.frombuffer(b"0123456789abcdef", np.uint8)[nibbles]
    return from_pieces(characters.ravel(), np.arange(len(values) + 1) * digits)


def batches(table: pa.Table) -> Iterator[tuple[slice, pa.Table]]:
    for first in range(0, len(table), BATCH_ROWS):
        yield slice(first, first + BATCH_ROWS), table.slice(first, BATCH_ROWS)


def names_folder(path: Path) -> bool:
    """For formats of several files: whether `path` is the folder for them, or the main one."""
    return path.is_dir() or (not path.suffix and not path.exists())
