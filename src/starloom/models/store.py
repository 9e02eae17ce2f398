"""Models, links and rates that outlive the process."""

from __future__ import annotations

import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from starloom.models.database import Damaged, Database
from starloom.models.model import Entries, Model, cheapest_by_size
from starloom.models.records import (
    GAIN,
    IMPORTED,
    MAX_AMOUNT,
    QUANTITIES,
    SERIAL,
    Footprint,
    Key,
    Link,
    Summary,
    is_array,
)

if TYPE_CHECKING:
    from pathlib import Path
    from sqlite3 import Connection

Update = tuple[Key, Footprint, Summary, bool]  # the new samples only; whether they replace the old

MAX_WEIGHT = 200  # what is stored counts for at most this many samples against new ones
MAX_BYTES = 32 << 20
MAX_FOOTPRINTS = 512  # in one model
MAX_RATES = 100  # of one name
_MAX_ROWS = 10_000  # of links, and of rates
_MAX_FOOTPRINT_TEXT = 32 << 10
_MAX_NAME = 1000
_YEAR_9999 = 253_370_764_800
_LEAST_RATE = 1e-30

_COLUMNS = "task, implementation, code, hardware, kind, quantity"
_IS_KEY = f"({_COLUMNS}) = (?, ?, ?, ?, ?, ?)"


class Listing(NamedTuple):
    key: Key
    footprints: int
    samples: int
    updated: float  # seconds since the epoch


def _default_home() -> str:
    if named := os.environ.get("STARLOOM_HOME"):
        return os.path.expanduser(named)
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return os.path.join(cache, "starloom")


class Store:
    """The models, links and rates on disk.

    Making one touches no file, and any thread or process may use it at any time. A store that
    cannot be read or written gives a `StoreWarning` and acts as an empty one. With `strict` it
    raises `StoreError`.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None, *, strict: bool = False) -> None:
        named = _default_home() if home is None else os.fspath(home)
        self._home = named if os.path.isabs(named) else os.path.join(os.getcwd(), named)
        self._strict = strict
        self._opened: Database | None = None

    @property
    def home(self) -> Path:
        from pathlib import Path  # like json, it would slow the opening of a runtime

        return Path(self._home)

    @property
    def path(self) -> Path:
        return self.home / "models.sqlite"

    @property
    def _database(self) -> Database:
        self._opened = self._opened or Database(self.path, self._strict)
        return self._opened

    def load(self, key: Key) -> Model:
        """A model to predict from and to learn on. Its counts are capped at 200 samples."""

        def work(db: Connection) -> Model:
            own = {f: _capped(summary) for f, summary in _entries(db, key).items()}
            imported = _imported(db, key) if key.code != IMPORTED else {}
            return Model(own, Model(imported) if imported else None)

        return self._database.read(work, Model())

    def entries(self, key: Key) -> Entries:
        """A model's entries as stored, with the count of every sample that went into each."""
        return self._database.read(lambda db: _entries(db, key), {})

    def add(self, updates: Iterable[Update]) -> None:
        """Merge new samples into what is stored: all of them, or none.

        Each update is a key, a footprint, a `Summary` of the new samples, and whether they replace
        the old ones.
        """
        by_key = defaultdict[Key, list[tuple[str, Summary, bool]]](list)
        for key, footprint, summary, replace in updates:
            is_usable = summary.usable and all(is_array(*array) for array in footprint.arrays)
            if is_usable and len(text := _encode(footprint)) <= _MAX_FOOTPRINT_TEXT:
                by_key[key].append((text, summary, replace))

        def work(db: Connection) -> None:
            for key, changes in by_key.items():
                _merge(db, key, changes)
            _shrink(db)

        if by_key:
            self._database.write(work)

    def models(self, task: str | None = None) -> list[Listing]:
        """Every model, or those of one task, the most recently updated first."""

        def work(db: Connection) -> list[Listing]:
            rows = db.execute(
                f"SELECT {_COLUMNS}, count(*), total(count), models.updated"
                " FROM models JOIN entries ON model = id"
                f" {'' if task is None else 'WHERE task = ?'}"
                " GROUP BY id ORDER BY models.updated DESC, id DESC",
                () if task is None else (_text(task),),
            ).fetchall()
            if not all(isinstance(name, str) for row in rows for name in row[:6]):
                raise Damaged("a model has no name")
            return [
                Listing(Key(*row[:6]), row[6], int(_number(row[7])), _date(row[8]))
                for row in rows
                if row[5] in QUANTITIES
            ]

        return self._database.read(work, [])

    def keys_of(self, implementations: Sequence[str]) -> list[Key]:
        """Of the models with one of these labels, the most recently updated first."""

        def work(db: Connection) -> list[Key]:
            rows = db.execute(
                f"SELECT {_COLUMNS} FROM models"
                f" WHERE implementation IN ({', '.join('?' * len(implementations))})"
                " ORDER BY updated DESC, id DESC",
                tuple(map(_text, implementations)),
            ).fetchall()
            if not all(isinstance(name, str) for row in rows for name in row):
                raise Damaged("a model has no name")
            return [Key(*row) for row in rows]

        return self._database.read(work, [])

    def delete(self, keys: Iterable[Key]) -> None:
        """Forget these models."""
        rows = [_row(key) for key in keys]
        rows += [(*row[:-1], own) for row in rows if row[-1] == "time" for own in (SERIAL, GAIN)]

        def work(db: Connection) -> None:
            query = f"SELECT id FROM models WHERE {_IS_KEY}"
            for (model,) in [found for row in rows for found in db.execute(query, row)]:
                _drop(db, model)

        if rows:
            self._database.write(work)

    def clear(self) -> None:
        """Forget all models and links. Rates stay: they are a device's record, not a cache."""

        def work(db: Connection) -> None:
            for table in ("entries", "models", "links"):
                db.execute(f"DELETE FROM {table}")

        if self.path.exists():
            self._database.write(work)

    def link(self, source: str, target: str) -> Link | None:
        """The link from one piece of hardware's memory to another's."""
        return self.links().get((_text(source), _text(target)))

    def links(self) -> dict[tuple[str, str], Link]:
        """Every stored link."""

        def work(db: Connection) -> dict[tuple[str, str], Link]:
            rows = db.execute("SELECT source, target, latency_s, bytes_per_s FROM links")
            links = {(a, b): Link(_number(latency), _number(rate)) for a, b, latency, rate in rows}
            if not all(type(end) is str for ends in links for end in ends):
                raise Damaged("a link has no name")
            if not all(map(_is_link, links.values())):
                raise Damaged("a link has an impossible latency or bandwidth")
            return links

        return self._database.read(work, {})

    def set_link(self, source: str, target: str, link: Link) -> None:
        """Store the link from one piece of hardware's memory to another's."""
        if not _is_link(link):
            raise ValueError(f"a link needs a finite latency and a positive bandwidth, not {link}")
        row = (_text(source), _text(target), float(link.latency_s), float(link.bytes_per_s))

        def work(db: Connection) -> None:
            db.execute("INSERT OR REPLACE INTO links VALUES (?, ?, ?, ?)", row)
            _keep_newest(db, "links", _MAX_ROWS)

        self._database.write(work)

    def add_rate(self, hardware: str, name: str, value: float) -> None:
        """Append to the history of a named measurement, such as "idle_watts"."""
        if not abs(value) < MAX_AMOUNT:
            raise ValueError(f"the rate {name!r} must be finite, not {value}")
        names = (_text(hardware), _text(name))

        def work(db: Connection) -> None:
            db.execute("INSERT INTO rates VALUES (?, ?, ?)", (*names, float(value)))
            _keep_newest(db, "rates", MAX_RATES, "WHERE hardware = ? AND name = ?", names)
            _keep_newest(db, "rates", _MAX_ROWS)

        self._database.write(work)

    def rates(self, hardware: str, name: str) -> list[float]:
        """The last 100 values, oldest first. One that noise has made negative is given as 0."""
        query = "SELECT value FROM rates WHERE hardware = ? AND name = ? ORDER BY rowid"
        names = (_text(hardware), _text(name))
        rates: list[float] = self._database.read(
            lambda db: [_number(v) for (v,) in db.execute(query, names)], []
        )
        return [rate if rate > _LEAST_RATE else 0.0 for rate in rates]


def _text(name: str) -> str:
    """A name of bounded length that SQLite takes: it refuses lone surrogates."""
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= _MAX_NAME:
        return encoded.decode()
    import hashlib

    start = encoded[: _MAX_NAME - 32].decode(errors="ignore")
    return start + hashlib.sha256(encoded).hexdigest()[:32]


def _row(key: Key) -> tuple[str, ...]:
    names = (key.task, key.implementation, key.code, key.hardware, key.kind, key.quantity)
    return tuple(map(_text, names))


def _number(value: object, bound: float = MAX_AMOUNT) -> float:
    if not isinstance(value, int | float):
        raise Damaged(f"{value!r:.40} stands where a number belongs")
    if not abs(value) < bound:
        raise Damaged(f"{value:g} is out of range")
    return value


def _date(value: object) -> float:
    return min(max(_number(value), 0), _YEAR_9999)


def _is_link(link: Link) -> bool:
    return 0 <= link.latency_s < MAX_AMOUNT and _LEAST_RATE < link.bytes_per_s < MAX_AMOUNT


def _summary(count: Any, mean: Any, m2: Any) -> Summary:
    summary = Summary(int(_number(count, 2**63)), _number(mean), _number(m2, math.inf))
    if not summary.usable:
        raise Damaged("an entry is empty or negative")
    return summary


def _capped(summary: Summary) -> Summary:
    return summary.with_count(min(summary.count, MAX_WEIGHT))


def _encode(footprint: Footprint) -> str:
    """Equal footprints give equal text, whichever types of number they hold."""
    import json

    arrays = [([int(length) for length in shape], dtype) for shape, dtype in footprint.arrays]
    scalars = [(name, float(value) + 0.0) for name, value in footprint.scalars]
    terms = [(name, float(value) + 0.0) for name, value in footprint.terms]
    return json.dumps([arrays, scalars, terms], separators=(",", ":"))


def _decode(text: str) -> Footprint:
    import json

    try:
        arrays, scalars, terms = json.loads(text)
        footprint = Footprint(
            tuple([(tuple(map(int, shape)), dtype) for shape, dtype in arrays]),
            tuple([(str(name), float(value)) for name, value in scalars]),
            tuple([(str(name), float(value)) for name, value in terms]),
        )
        if not all(
            type(dtype) is str and is_array(shape, dtype) for shape, dtype in footprint.arrays
        ):
            raise ValueError
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise Damaged("a footprint is unreadable") from error
    return footprint


def _entries(db: Connection, key: Key) -> Entries:
    rows = db.execute(
        f"SELECT footprint, count, mean, m2 FROM models JOIN entries ON model = id WHERE {_IS_KEY}",
        _row(key),
    )
    return {_decode(text): _summary(*values) for text, *values in rows}


def _imported(db: Connection, key: Key) -> Entries:
    labels = db.execute(
        "SELECT implementation FROM models"
        " WHERE (task, hardware, kind, quantity, code) = (?, ?, ?, ?, ?)",
        tuple(map(_text, (key.task, key.hardware, key.kind, key.quantity, IMPORTED))),
    ).fetchall()
    return cheapest_by_size(
        _entries(db, Key(key.task, str(label), IMPORTED, key.hardware, key.kind, key.quantity))
        for (label,) in labels
    )


def _merge(db: Connection, key: Key, changes: list[tuple[str, Summary, bool]]) -> None:
    now, row = time.time(), _row(key)
    db.execute(f"INSERT OR IGNORE INTO models ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", row)
    found = db.execute(f"SELECT id FROM models WHERE {_IS_KEY}", row).fetchone()
    if found is None:
        raise Damaged("the index of models is wrong")
    (model,) = found
    db.execute("UPDATE models SET updated = ? WHERE id = ?", (now, model))
    rows = db.execute("SELECT footprint, count, mean, m2 FROM entries WHERE model = ?", (model,))
    stored = {text: values for text, *values in rows}
    changed: dict[str, Summary] = {}
    for text, summary, replace in changes:
        old = changed.get(text) or (_summary(*stored[text]) if text in stored else None)
        if old is not None and not replace:
            summary = _capped(old).merge(summary).with_count(min(old.count + summary.count, 2**62))
        changed[text] = summary
    # Among equals the order of the texts' checksums decides, which thins all sizes evenly.
    kept = list(changed)
    if len(kept) > MAX_FOOTPRINTS:
        from zlib import crc32

        kept.sort(key=lambda text: (-changed[text].count, crc32(text.encode())))
    new = [
        (model, text, min(int(s.count), 2**62), float(s.mean), max(float(s.m2), 0.0), now)
        for text in kept[:MAX_FOOTPRINTS]
        if (s := changed[text]).usable
    ]
    db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)", new)
    if len(stored) + len(changed) > MAX_FOOTPRINTS:
        db.execute(
            "DELETE FROM entries WHERE model = :model AND footprint IN (SELECT footprint FROM"
            " entries WHERE model = :model ORDER BY updated DESC, count DESC LIMIT -1 OFFSET :n)",
            {"model": model, "n": MAX_FOOTPRINTS},
        )


def _drop(db: Connection, model: int) -> None:
    db.execute("DELETE FROM entries WHERE model = ?", (model,))
    db.execute("DELETE FROM models WHERE id = ?", (model,))


def _shrink(db: Connection) -> None:
    """Drop the models that were updated longest ago. Their pages are used again."""

    def used_bytes() -> int:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, size = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        return int((pages - free) * size)

    if used_bytes() > MAX_BYTES:
        for (model,) in db.execute("SELECT id FROM models ORDER BY updated, id").fetchall():
            _drop(db, model)
            if used_bytes() < 0.8 * MAX_BYTES:
                break


def _keep_newest(
    db: Connection, table: str, count: int, where: str = "", values: tuple[str, ...] = ()
) -> None:
    older = f"SELECT rowid FROM {table} {where} ORDER BY rowid DESC LIMIT -1 OFFSET {count}"
    db.execute(f"DELETE FROM {table} WHERE rowid IN ({older})", values)
