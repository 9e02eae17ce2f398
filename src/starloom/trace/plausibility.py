"""Limits on every loaded trace, whichever reader made it, so that no later sum overflows."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.errors import TraceError
from starloom.trace.model import Metadata
from starloom.trace.schemas import time_columns

MAX_CLOCK_NS = 1 << 62
MAX_SPAN_NS = 1 << 61  # 73 years, which leaves room for Unix times in a run that starts at zero
MAX_SHIFT_NS = 1 << 55  # 14 months: before a file's start, or between the clocks of ranks
_MAX_TOTAL = 1 << 62  # of a table's nanoseconds, or of its bytes
_MAX_REAL = 1e30


def check_metadata(path: Path, metadata: Metadata) -> None:
    for time in (metadata.start_ns, metadata.end_ns, metadata.unix_ns):
        if abs(time or 0) >= MAX_CLOCK_NS:
            raise TraceError(f"{path} is damaged: its clock reads {time!s:.30} ns.")


def checked_table(path: Path, name: str, table: pa.Table, start_ns: int) -> pa.Table:
    """A negative size or an absurd number becomes unknown, and a reversed span empty."""
    if not len(table):
        return table

    def refuse(what: str) -> TraceError:
        return TraceError(f"{path} is damaged: its {name} {what}.")

    ranges = {}
    for column in ["time"] if name == "clock_syncs" else time_columns(table.schema):
        ranges[column] = extremes = _extremes(table[column])
        if any(time - start_ns >= MAX_SPAN_NS for time in extremes):
            raise refuse("have a time that is over 73 years after its start")
        if any(start_ns - time >= MAX_SHIFT_NS for time in extremes):
            raise refuse("have a time that is over a year before its start")
    if name == "clock_syncs" and any(abs(t) >= MAX_CLOCK_NS for t in _extremes(table["reference"])):
        raise refuse("have a time that no clock reads")
    if ranges.get("start") and ranges.get("end"):
        lengths = pc.subtract(table["end"], table["start"])
        if min(_extremes(lengths), default=0) < 0:
            ends = pc.if_else(pc.less(lengths, 0).fill_null(False), table["start"], table["end"])
            table = _with(table, "end", ends)
        if _overflows(lengths):
            raise refuse("take over 146 years in all")
    for field in table.schema:
        values = table[field.name]
        if field.name in ("bytes", "capacity"):
            if min(_extremes(values), default=0) < 0:
                table = _with(table, field.name, pc.if_else(pc.less(values, 0), None, values))
            if field.name == "bytes" and _overflows(values):
                raise refuse("have over 4 EiB in all")
        elif field.type == pa.float64() and max(map(abs, _extremes(values)), default=0) > _MAX_REAL:
            absurd = pc.greater(pc.abs(values), _MAX_REAL)
            table = _with(table, field.name, pc.if_else(absurd, None, values))
    return table


def _extremes(values: pa.ChunkedArray) -> list[float]:
    return list(pc.min_max(values).as_py().values()) if values.null_count < len(values) else []


def _overflows(values: pa.ChunkedArray) -> bool:
    if max(_extremes(values), default=0) * len(values) < _MAX_TOTAL:
        return False
    reals = pc.max_element_wise(values, 0).cast(pa.float64(), safe=False)
    return bool(pc.sum(reals).as_py() >= _MAX_TOTAL)


def _with(table: pa.Table, column: str, values: pa.ChunkedArray) -> pa.Table:
    at = table.schema.get_field_index(column)
    return table.set_column(at, table.schema.field(at), values)
