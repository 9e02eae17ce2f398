"""What the readers share."""

import mmap
from array import array
from collections.abc import Hashable
from decimal import Decimal
from typing import TypeVar

import numpy as np
import pyarrow as pa

from starloom.text import encodable
from starloom.trace.arrays import Array
from starloom.trace.model import text_column

Key = TypeVar("Key", bound=Hashable)
_MAPPED = 1 << 18
_BATCH = 1 << 16
_LIMIT = 1 << 62  # two such times still add up in an int64


class Numbering(dict[Key, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number

    def column(self, codes: Array) -> pa.Array:
        return text_column(codes, map(encodable, self))


class Rows:
    """Rows of whole numbers, at eight bytes a number."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._values = array("q")

    def add(self, *row: int) -> None:
        self._values.fromlist([*row])  # adds nothing if a number is too large

    def columns(self) -> dict[str, Array]:
        rows = np.frombuffer(self._values, np.int64).reshape(-1, len(self._names))
        return dict(zip(self._names, rows.T, strict=True))


class NarrowColumn:
    """Grows in the smallest signed type that will do, which halves a large file's memory."""

    def __init__(self) -> None:
        self._store: Array = np.zeros(0, np.int8)
        self._length = 0

    def extend(self, values: Array) -> None:
        largest = max(int(values.max(initial=0)), -1 - int(values.min(initial=0)))
        kind = np.promote_types(np.min_scalar_type(-1 - largest), self._store.dtype)
        length = self._length + len(values)
        if length > len(self._store) or kind != self._store.dtype:
            # Unlike the heap, a mapping returns to the system as soon as it is dropped.
            size = 2 * length * kind.itemsize
            space = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > _MAPPED else bytearray(size)
            store = np.frombuffer(space, kind)
            store[: self._length] = self.values()
            self._store = store
        self._store[self._length : length] = values
        self._length = length

    def values(self, wide: bool = False) -> Array:
        values = self._store[: self._length]
        return values.astype(np.int64, copy=False) if wide else values


class NarrowRows(Rows):
    """For very many rows. Each column comes back in the smallest type that holds it."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self._columns = {name: NarrowColumn() for name in names}

    def add(self, *row: int) -> None:
        self._values.fromlist([*row])
        if len(self._values) >= _BATCH:
            self._narrow()

    def columns(self) -> dict[str, Array]:
        """They are handed over, so each is freed when its user drops it."""
        self._narrow()
        return {name: self._columns.pop(name).values() for name in self._names}

    def _narrow(self) -> None:
        for name, values in super().columns().items():
            self._columns[name].extend(values)
        self._values = array("q")


def scaled(number: object, digits: int) -> int:
    """`number` times 10**digits, exactly. Raises ValueError if it is no number or far too large."""
    if type(number) is int:
        value: int = number * 10**digits
    elif not isinstance(number, str):
        raise ValueError(f"{number!r} is not a number")
    else:
        whole, _, fraction = number.partition(".")
        if len(fraction) <= digits and fraction.isdigit():
            value = int(whole + fraction.ljust(digits, "0"))
        elif abs(float(number)) < _LIMIT:
            value = round(Decimal(number).scaleb(digits))
        else:
            value = _LIMIT
    if not -_LIMIT < value < _LIMIT:
        raise ValueError(f"{number} is out of range")
    return value
