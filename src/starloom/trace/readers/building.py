"""What the readers of text formats share."""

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
