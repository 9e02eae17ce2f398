"""What the writers of timelines share."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array, groups, load_curve
from starloom.trace.model import Trace, known, numbers, text_codes
from starloom.trace.schemas import SCHEMAS, time_columns

SUBMITTED = "submitted tasks"
READY = "ready tasks"


def extent(trace: Trace) -> tuple[int, int]:
    """The first and last time in the trace, zero included. Viewers need times counted from 0."""
    times = [0]
    for name, schema in SCHEMAS.items():
        for column in time_columns(schema):
            times += filter(None, pc.min_max(trace.table(name)[column]).as_py().values())
    return min(times), max(times)


def task_counts(trace: Trace) -> Iterator[tuple[int, str, Array, Array]]:
    """For each rank, how many tasks are submitted and unfinished, and how many ready to start."""
    tasks = known(trace.tasks, "start", "end")
    for name, since, until in ((SUBMITTED, "submitted", "end"), (READY, "ready", "start")):
        rank, start, end = map(numbers, tasks.select(["rank", since, until]).drop_null().columns)
        for (who,), rows in groups(rank):
            spans = start[rows], np.maximum(start[rows], end[rows])
            yield who, name, *load_curve(*spans, np.ones(len(rows), np.int64))


def series(tracks: pa.Table) -> Iterator[tuple[int, str, str, Array, Array]]:
    """Each track's rank, name, unit, times and finite values."""
    tracks = tracks.filter(pc.and_(tracks["time"].is_valid(), pc.is_finite(tracks["value"])))
    (name, names), (unit, units) = text_codes(tracks["name"]), text_codes(tracks["unit"])
    times, values = numbers(tracks["time"]), numbers(tracks["value"])
    for (rank, which, measure), rows in groups(numbers(tracks["rank"]), name, unit):
        rows = rows[np.argsort(times[rows], kind="stable")]
        yield rank, [*names, "track"][which], [*units, ""][measure], times[rows], values[rows]


def spans(table: pa.Table) -> pa.Table:
    """The rows with a start and an end, in one piece: `take` would join the pieces every time."""
    return known(table, "start", "end").combine_chunks()


def bounds(table: pa.Table) -> tuple[Array, Array]:
    starts = numbers(table["start"])
    return starts, np.maximum(starts, numbers(table["end"]))
