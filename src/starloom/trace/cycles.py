"""A profiler on a schedule writes a file for each cycle. Those of one process are one rank."""

import re
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import pick
from starloom.trace.clocks import HOUR_NS
from starloom.trace.model import Note, Trace, conform, numbers
from starloom.trace.plausibility import MAX_SHIFT_NS
from starloom.trace.readers.chrome import stream_order
from starloom.trace.schemas import SCHEMAS, SUBMITTER, time_columns
from starloom.trace.text import natural_order

_CYCLE = re.compile(r"(.+)\.\d{10,}\.pt\.trace\.json(\.gz)?")  # the worker's name, and a time


def join_cycles(traces: dict[Path, Trace]) -> dict[Path, Trace]:
    """The same traces, but with the cycles of each process as one, under its first file."""
    families: dict[Any, list[Path]] = {}
    for path, trace in traces.items():
        families.setdefault(_process(path, trace), []).append(path)
    joined = dict(traces)
    for paths in families.values():
        paths.sort(key=lambda path: _window(traces[path]))
        cycles = [traces[path] for path in paths]
        if len(cycles) > 1 and all(_follows(*pair) for pair in pairwise(cycles)):
            joined[paths[0]] = _Cycles(cycles).as_one(paths)
            for path in paths[1:]:
                del joined[path]
    return joined


def _process(path: Path, trace: Trace) -> Any:
    facts = trace.metadata
    if "processes" not in facts.extra or facts.end_ns is None:
        return path
    if facts.names_rank:
        return facts.format, facts.ranks, facts.world_size
    named = _CYCLE.fullmatch(path.name)
    who = named[1] if named else tuple(facts.extra["processes"])
    return (facts.format, who) if who else path


def _window(trace: Trace) -> tuple[int, int]:
    facts = trace.metadata
    return facts.start_ns + (facts.unix_ns or 0), (facts.end_ns or 0) + (facts.unix_ns or 0)


def _follows(earlier: Trace, later: Trace) -> bool:
    (start, end), (then, last) = _window(earlier), _window(later)
    same = earlier.metadata.extra["processes"] == later.metadata.extra["processes"]
    # One job may be profiled for days. Another process, so much later, is another run.
    longest = MAX_SHIFT_NS if same else HOUR_NS
    return -min(end - start, last - then) // 10 <= then - end < longest and then > start


class _Cycles:
    def __init__(self, cycles: list[Trace]) -> None:
        self._cycles = cycles
        self._base = cycles[0].metadata.unix_ns or 0
        self._first_ids = np.cumsum([0, *(len(cycle.tasks) for cycle in cycles)])
        # A stream that ran nothing in one cycle is missing from it, so the numbers differ.
        rows = {row["name"]: row for cycle in cycles for row in cycle.workers.to_pylist()}
        names = list(rows)
        if any(row["kind"] != "cpu" for row in rows.values()):
            names.sort(key=natural_order)
        self._workers = {name: rows[name] | {"worker": at} for at, name in enumerate(names)}

    def as_one(self, paths: list[Path]) -> Trace:
        cycles = self._cycles
        starts, ends = (
            np.array([_window(c)[side] - self._base for c in cycles]) for side in (0, 1)
        )
        message = (
            f"{paths[0]} and {len(paths) - 1} more file(s) are cycles of one profiler. They are "
            "read as one rank, and the time between them does not count."
        )
        notes = [Note("cycles", message), *(note for cycle in cycles for note in cycle.notes)]
        memories = {row["memory"]: row for cycle in cycles for row in cycle.memories.to_pylist()}
        tables: dict[str, Any] = {name: cache(partial(self._table, name)) for name in SCHEMAS}
        tables["workers"] = pa.Table.from_pylist(list(self._workers.values()), SCHEMAS["workers"])
        tables["memories"] = pa.Table.from_pylist(list(memories.values()), SCHEMAS["memories"])
        tables["windows"] = {"start": starts, "end": ends}
        if any(worker["kind"] != "cpu" for worker in self._workers.values()):
            tables["dependencies"] = lambda: stream_order(numbers(tables["tasks"]()["worker"]))
        return Trace(replace(cycles[0].metadata, end_ns=int(ends[-1])), notes, **tables)

    def _table(self, name: str) -> pa.Table:
        parts = []
        for cycle, first_id in zip(self._cycles, self._first_ids, strict=False):
            table = cycle.table(name)
            columns = dict(zip(table.column_names, table.columns, strict=True))
            for column in time_columns(table.schema):
                columns[column] = pc.add(table[column], (cycle.metadata.unix_ns or 0) - self._base)
            if "id" in columns:
                columns["id"] = numbers(table["id"]) + first_id
            if "worker" in columns:
                own = [self._workers[each]["worker"] for each in cycle.workers["name"].to_pylist()]
                worker = pick(
                    np.array(own, np.int32), numbers(table["worker"], SUBMITTER), SUBMITTER
                )
                columns["worker"] = pa.array(worker, mask=numbers(table["worker"].is_null()))
            parts.append(conform(name, columns))
        return pa.concat_tables(parts).unify_dictionaries()
