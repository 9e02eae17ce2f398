"""Protocol buffer fields, encoded a column at a time. A null value gives no field."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array
from starloom.trace.model import numbers
from starloom.trace.writers.columns import Part, as_bytes, from_pieces, join

_VARINT, _FIXED64, _SIZED = 0, 1, 2


def _varints(values: Array) -> pa.Array:
    values = values.astype(np.int64).view(np.uint64)
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    groups = np.empty((len(values), width), np.uint8)
    used = np.ones((len(values), width), bool)
    lengths = np.ones(len(values), np.int64)
    for at in range(width):
        rest = values >> np.uint64(7)
        groups[:, at] = values.astype(np.uint8) & 0x7F | (rest > 0).view(np.uint8) << 7
        if at + 1 < width:
            used[:, at + 1] = rest > 0
            lengths += used[:, at + 1]
        values = rest
    return from_pieces(groups[used], np.append(0, np.cumsum(lengths)))


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _key(field: int, kind: int) -> bytes:
    return _varint(field << 3 | kind)


def _unless_null(encoded: pa.Array, values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) or not values.null_count:
        return encoded
    return as_bytes(pc.if_else(values.is_valid(), encoded, None))


def _plain(values: Any) -> Array:
    return values if isinstance(values, np.ndarray) else numbers(values)


def whole(field: int, values: Any) -> Any:
    if isinstance(values, int):
        return _key(field, _VARINT) + _varint(values)
    return _unless_null(join(_key(field, _VARINT), _varints(_plain(values))), values)


def fixed(field: int, values: Any, dtype: str) -> pa.Array:
    data = _plain(values).astype(dtype)
    encoded = from_pieces(data, np.arange(len(data) + 1) * 8)
    return _unless_null(join(_key(field, _FIXED64), encoded), values)


def sized(field: int, *parts: Part) -> Any:
    """A string, or a message made of `parts`. The row is null if a part is."""
    if all(isinstance(part, str | bytes) for part in parts):
        body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)  # type: ignore[misc]
        return _key(field, _SIZED) + _varint(len(body)) + body
    rows = join(*parts)
    return join(_key(field, _SIZED), _varints(numbers(pc.binary_length(rows))), rows)
