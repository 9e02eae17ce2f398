"""Lines of blank-separated fields with `#` comments, and errors that say where."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starloom.models.textfile import FormatError, read_text

Field = Callable[[str], Any]


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit()) or len(text) > 20:
        raise ValueError
    return int(text)


def hexadecimal(text: str) -> int:
    if not 0 <= (value := int(text, 16)) < 2**32:
        raise ValueError
    return value


def number(text: str) -> float | None:
    value = float(text.removesuffix("(ind)"))  # how Windows prints a NaN
    return value if math.isfinite(value) else None


def amount(text: str) -> float | None:
    value = number(text)
    if value is not None and not 0 <= value < 1e110:  # room for any stored time in microseconds
        raise ValueError
    return value


_EXPECTED: dict[Field, str] = {
    count: "a whole number",
    hexadecimal: "a 32-bit hexadecimal number",
    number: "a number",
    amount: "a number that is not negative",
}


class Lines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path).split("\n")
        cut = ((at, line.partition("#")[0]) for at, line in enumerate(self._text, 1))
        self._data = [(at, line) for at, line in cut if line.strip()]
        self._next = 0
        self.line = 1  # the one last taken

    @property
    def remaining(self) -> int:
        return len(self._data) - self._next

    def peek(self, ahead: int = 0) -> list[str]:
        return self._data[self._next + ahead][1].split() if ahead < self.remaining else []

    def take(self, what: str) -> list[str]:
        if not self.remaining:
            raise self.error(f"the file ends where {what} should follow")
        self.line, text = self._data[self._next]
        self._next += 1
        return text.split()

    def values(self, what: str, **fields: Field) -> list[Any]:
        texts = self.take(what)
        if len(texts) != len(fields):
            wanted = f"{len(fields)} values: {' '.join(fields)}" if len(fields) > 1 else "1 value"
            raise self.error(f"expected {what} ({wanted}), found {len(texts)}")
        return [self.parse(t, name, f) for t, (name, f) in zip(texts, fields.items(), strict=True)]

    def count(self, what: str) -> int:
        return int(self.values(what, **{what: count})[0])

    def parse(self, text: str, name: str, field: Field) -> Any:
        try:
            return field(text)
        except ValueError:
            raise self.error(f"{name} must be {_EXPECTED[field]}, not {text[:40]!r}") from None

    def comment(self, above: int = 0) -> str:
        """The comment on the line last taken, or on one that is so many lines above it."""
        return self._text[self.line - 1 - above].partition("#")[2].strip()

    def error(self, cause: str) -> FormatError:
        return FormatError(self.path, cause, self.line)
