"""What the model store holds, validation's history included. An input is a line for each row."""

import json
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

import starloom as sl
from starloom.cli import models
from starloom.models import Link, Store, StoreWarning, cpu_hardware
from targets.case import Case, attempt, fixture
from targets.starpu_model import check_stored

MUTATE_AS_TEXT = True
_TABLES = ("models", "entries", "links", "rates")


@sl.task(flops=lambda x: x.size)
def scale(x: sl.InOut) -> None:
    pass


def check(case: Case) -> bool:
    store = Store()
    store.add_rate("", "", 0)
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        for line in case.data.split(b"\n"):
            table, _, row = line.decode(errors="replace").partition(" ")
            with suppress(ValueError, TypeError, OverflowError, RecursionError, sqlite3.Error):
                if table in _TABLES:
                    values = [_cell(value) for value in json.loads(row)]
                    db.execute(
                        f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values
                    )
    return check_store(case)


def _cell(value: object) -> object:
    """A list is a footprint, spelt unquoted so that its parts get mutated."""
    if isinstance(value, list):
        return json.dumps(value, separators=(",", ":"))
    return json.dumps(value).encode() if isinstance(value, dict) else value


def check_store(case: Case) -> bool:
    """Whether the store was kept. One that is damaged must be set aside with a warning."""
    with warnings.catch_warnings(action="ignore", category=StoreWarning):
        if not case.quick or case.one_in(2, "commands"):  # else a run meets the damage first
            attempt(models.list_, as_json=case.one_in(2, "json"))
            for task in ("scale", "axpy"):
                check_stored(case, task)
            if case.one_in(100, "plot"):
                attempt(models.plot, "scale", case.folder / "plot.svg")
            sl.Machine.local(1, 0, 0).save(case.folder / "machine.toml")
            sl.Machine.load(case.folder / "machine.toml")
        _run(8, 100)
        Store().rates("node", "validate/history")
    return not any(Store().home.glob("*.corrupt"))


def _run(*sizes: int) -> None:
    with sl.Runtime(cpus=1, cuda=0, opencl=0) as rt:
        for size in sizes:
            if prediction := rt.predict(scale, np.zeros(size)):
                assert 0 <= prediction.seconds < np.inf, prediction
            scale(np.zeros(size))


def fill(folder: Path) -> Store:
    _run(*[8, 64, 512, 4096] * 3)
    (folder / "axpy.box").write_bytes(fixture("models/samples/axpy.box"))
    models.import_([folder / "axpy.box"])
    store = Store()
    store.set_link(cpu_hardware(), "GPU (cuda)", Link(1e-5, 1e10))
    store.add_rate(cpu_hardware(), "flops/float64", 5e10)
    store.add_rate("node", "validate/history", 42.0)
    return store


def seeds(folder: Path) -> Iterator[bytes]:
    with closing(sqlite3.connect(fill(folder).path)) as db:
        rows = [
            (name, list(row)) for name in _TABLES for row in db.execute(f"SELECT * FROM {name}")
        ]
    for name, row in rows:
        if name == "entries":
            row[1] = json.loads(row[1])
    text = "\n".join(f"{name} {json.dumps(row)}" for name, row in rows).encode()
    yield text
    yield text.replace(b'"<f8"]], [], []]', b'"<f8"]], [["k", 2.0]], [["n", 8.0]]]')
