"""Parquet: a file for each table."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa

from starloom.trace.model import Trace
from starloom.trace.schemas import SCHEMAS
from starloom.trace.traffic import bandwidth, communication_matrix
from starloom.trace.writers.columns import Content, names_folder

VERSION = 1
_FACTS = ("format", "run_id", "ranks", "world_size", "unix_ns", "simulated", "scheduler")


def files(trace: Trace, path: Path) -> dict[Path, Content]:
    tables: dict[str, Callable[[], pa.Table]] = {
        **{name: partial(trace.table, name) for name in SCHEMAS},
        "bandwidth": partial(bandwidth, trace),
        "communication_matrix": partial(communication_matrix, trace),
    }
    if not names_folder(path):
        return {path: _content(trace, tables.get(path.stem, tables["tasks"]))}
    return {path / f"{name}.parquet": _content(trace, make) for name, make in tables.items()}


def _content(trace: Trace, make: Callable[[], pa.Table]) -> Iterator[pa.Buffer]:
    import pyarrow.parquet as pq  # slow to import, and the other formats need not wait for it

    about = {
        "version": VERSION,
        **{fact: getattr(trace.metadata, fact) for fact in (*_FACTS, "repair_ns")},
        "notes": [asdict(note) for note in trace.notes],
    }
    table = make().replace_schema_metadata({"starloom": json.dumps(about)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    yield sink.getvalue()
