"""A TOML table whose values are checked as they are taken, with errors that name the key."""

import difflib
from pathlib import Path
from typing import Any

from starloom.models import Link
from starloom.models.textfile import FormatError


class Table:
    def __init__(self, values: dict[str, Any], path: Path, where: str = "") -> None:
        self.values = values
        self._path = path
        self._where = where

    def error(self, key: str, cause: str) -> FormatError:
        place = self._name(key)
        return FormatError(self._path, f"{place}: {cause}" if place else cause)

    def _name(self, key: str) -> str:
        shown = key if key.isprintable() else repr(key)
        return ".".join(filter(None, [self._where, shown]))

    def allow(self, *keys: str) -> "Table":
        for key in self.values:
            if key not in keys:
                close = difflib.get_close_matches(key, keys, 1)
                hint = f"Is it {close[0]}?" if close else f"The keys here are {', '.join(keys)}"
                raise self.error(key, f"unknown key. {hint}")
        return self

    def require(self, *keys: str) -> "Table":
        for key in keys:
            if key not in self.values:
                raise self.error(key, "this key is missing")
        return self

    def get(self, key: str, types: tuple[type, ...], what: str) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) not in types:
            raise self.error(key, f"expected {what}, found {value!r:.60}")
        return value

    def text(self, key: str) -> Any:
        return self.get(key, (str,), "text in quotes")

    def number(self, key: str, least: float = 0.0) -> Any:
        value = self.get(key, (int, float), "a number")
        if value is not None and not least <= value < 1e100:
            cause = f"expected a finite number, {least:g} or more, found {value!r:.60}"
            raise self.error(key, cause)
        return None if value is None else float(value)

    def count(self, key: str, least: int, most: int = 2**63 - 1) -> Any:
        """Such as 16e9 is a whole number too."""
        value = self.get(key, (int, float), "a whole number")
        if value is not None and not (least <= value <= most and value == int(value)):
            bound = f"from {least} to {most}" if most < 2**62 else f"of {least} or more"
            raise self.error(key, f"expected a whole number {bound}, found {value!r:.60}")
        return None if value is None else int(value)

    def table(self, key: str) -> "Table":
        return Table(self.get(key, (dict,), "a table") or {}, self._path, self._name(key))

    def tables(self, key: str) -> list["Table"]:
        what = f"a list of tables, written [[{key}]] or [{{...}}]"
        items = self.get(key, (list,), what) or []
        if not all(type(item) is dict for item in items):
            raise self.error(key, f"expected {what}")
        return [Table(v, self._path, f"{self._name(key)}[{i}]") for i, v in enumerate(items, 1)]

    def link(self, key: str) -> Link | None:
        if key not in self.values:
            return None
        return self.table(key).allow("latency_s", "bytes_per_s").as_link()

    def as_link(self) -> Link:
        rate = self.require("bytes_per_s").number("bytes_per_s")
        if rate < 1:
            raise self.error("bytes_per_s", "a bandwidth must be 1 or more")
        return Link(self.number("latency_s") or 0.0, rate)
