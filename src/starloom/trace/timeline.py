"""A trace's spans, curves and metrics as arrays, for the writers and the analyses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array, Ints, Reals, find_rows, groups, load_curve
from starloom.trace.model import Trace, known, numbers, texts
from starloom.trace.schemas import SCHEMAS, time_columns

SUBMITTED = "submitted tasks"
READY = "ready tasks"


class Track(NamedTuple):
    """Each value holds until the next time."""

    rank: int
    name: str
    unit: str
    times: Ints
    values: Reals


def extent(trace: Trace) -> tuple[int, int]:
    """The first and last time in the trace, zero included. Viewers need times counted from 0."""
    times = [0]
    for name, schema in SCHEMAS.items():
        for column in time_columns(schema):
            times += filter(None, pc.min_max(trace.table(name)[column]).as_py().values())
    return min(times), max(times)


def task_counts(trace: Trace) -> Iterator[Track]:
    """For each rank, how many tasks are submitted and unfinished, and how many ready to start."""
    tasks = known(trace.tasks, "start", "end")
    for name, since, until in ((SUBMITTED, "submitted", "end"), (READY, "ready", "start")):
        rank, start, end = map(numbers, tasks.select(["rank", since, until]).drop_null().columns)
        for (who,), rows in groups(rank):
            spans = start[rows], np.maximum(start[rows], end[rows])
            yield Track(who, name, "tasks", *load_curve(*spans, np.ones(len(rows), np.int64)))


def series(tracks: pa.Table) -> Iterator[Track]:
    """The finite values of each track."""
    tracks = tracks.filter(pc.and_(tracks["time"].is_valid(), pc.is_finite(tracks["value"])))
    (name, names), (unit, units) = texts(tracks, "name", "unnamed"), texts(tracks, "unit")
    times, values = numbers(tracks["time"]), numbers(tracks["value"])
    for (rank, which, measure), rows in groups(numbers(tracks["rank"]), name, unit):
        rows = rows[np.argsort(times[rows], kind="stable")]
        yield Track(rank, names[which], units[measure], times[rows], values[rows])


def task_metrics(trace: Trace, tasks: pa.Table) -> Iterator[tuple[tuple[str, str], Reals]]:
    """The name and unit of each metric, and its value or NaN for each of `tasks`."""
    if not len(table := known(trace.metrics, "task", "value")):
        return
    ids = numbers(tasks["rank"]), numbers(tasks["id"])
    task = find_rows(ids, (numbers(table["rank"]), numbers(table["task"])))
    (name, names), (unit, units) = texts(table, "name", "unnamed"), texts(table, "unit")
    for (code,), rows in groups(name):
        if len(rows := rows[task[rows] >= 0]):
            by_task = np.full(len(tasks), np.nan)
            by_task[task[rows]] = numbers(table["value"])[rows]
            yield (names[code], units[unit[rows[0]]]), by_task


def spans(table: pa.Table) -> pa.Table:
    """The rows with a start and an end, in one piece: `take` would join the pieces every time."""
    return known(table, "start", "end").combine_chunks()


def bounds(table: pa.Table) -> tuple[Array, Array]:
    starts = numbers(table["start"])
    return starts, np.maximum(starts, numbers(table["end"]))
