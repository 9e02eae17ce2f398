"""Any bytes as the model store's file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from targets.case import Case
from targets.store_rows import check_store, fill

MUTATE_AS_TEXT = False


def check(case: Case) -> bool:
    case.write("home/models.sqlite")
    return check_store(case)


def seeds(folder: Path) -> Iterator[bytes]:
    path = fill(folder).path
    with closing(sqlite3.connect(path)) as db:  # small pages leave few unused bytes
        db.executescript("PRAGMA page_size = 512; VACUUM")
    yield path.read_bytes()
