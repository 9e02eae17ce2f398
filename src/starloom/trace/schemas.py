"""The columns of a trace's tables. A value that the source does not know is null."""

from typing import Any

import pyarrow as pa

MAX_RANKS = 1 << 24
HOST = 0  # the memory that CPU workers use

# Threads that run no tasks. They appear as `worker` in `states` and `marks`, and not in `workers`.
SUBMITTER = -1
COMMUNICATOR = -2

TEXT = pa.dictionary(pa.int32(), pa.string())
_SMALL = pa.int32()
_WHOLE = pa.int64()
_REAL = pa.float64()
_FLAG = pa.bool_()
_TIME = "time"  # int64 nanoseconds, which the merge moves onto the common clock


def _schema(**columns: Any) -> pa.Schema:
    return pa.schema(
        pa.field(name, _WHOLE, metadata={"time": "ns"}) if kind is _TIME else pa.field(name, kind)
        for name, kind in columns.items()
    )


def time_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.metadata]


SCHEMAS: dict[str, pa.Schema] = {
    # kind: cpu, cuda, opencl, hip...
    "workers": _schema(rank=_SMALL, worker=_SMALL, name=TEXT, kind=TEXT, memory=_SMALL),
    "memories": _schema(rank=_SMALL, memory=_SMALL, name=TEXT, capacity=_WHOLE),
    # (rank, id) is unique. A task that never ran has no worker, start or end.
    # outcome: done, failed, skipped, cancelled. interpreted: the body is Python.
    "tasks": _schema(
        rank=_SMALL,
        id=_WHOLE,
        name=TEXT,
        worker=_SMALL,
        submitted=_TIME,
        ready=_TIME,
        taken=_TIME,
        start=_TIME,
        end=_TIME,
        predicted_s=_REAL,
        cpu_s=_REAL,
        priority=_WHOLE,
        source=TEXT,
        implementation=TEXT,
        footprint=pa.uint64(),
        flops=_REAL,
        bytes=_WHOLE,
        outcome=TEXT,
        interpreted=_FLAG,
        sleeps=_WHOLE,  # voluntary context switches in the body
        cores=_WHOLE,  # that it reserved, or was lent and used
        serial=_FLAG,  # it ran with no other such task beside it, so as not to fight for the GIL
        arrays=TEXT,  # the footprint in words, such as "float64[32,32], n=3"
        collective=TEXT,  # what a kernel does among which ranks, such as "allreduce [0, 1]"
    ),
    # An end that has no row in `tasks` is bookkeeping that takes no time, such as a receive.
    # kind: data, after, message, undeclared (a random generator, or a variable that a body changes
    # with no mode, held the later task up). `message` is the row in `messages`, for that kind.
    "dependencies": _schema(
        from_rank=_SMALL,
        from_task=_WHOLE,
        to_rank=_SMALL,
        to_task=_WHOLE,
        kind=TEXT,
        message=_WHOLE,
    ),
    # In argument order. mode: in, out, inout, commute, reduce.
    "accesses": _schema(rank=_SMALL, task=_WHOLE, region=_WHOLE, mode=TEXT),
    "data": _schema(rank=_SMALL, region=_WHOLE, bytes=_WHOLE, name=TEXT, home=_SMALL),
    # Copies between the memories of one rank. kind: fetch, prefetch, write back...
    "transfers": _schema(
        rank=_SMALL,
        start=_TIME,
        end=_TIME,
        from_memory=_SMALL,
        to_memory=_SMALL,
        bytes=_WHOLE,
        region=_WHOLE,
        task=_WHOLE,
        kind=TEXT,
    ),
    "evictions": _schema(
        rank=_SMALL, time=_TIME, memory=_SMALL, region=_WHOLE, bytes=_WHOLE, written_back=_FLAG
    ),
    # What a thread did other than run a task: idle, waiting for the GIL, fetching input...
    "states": _schema(rank=_SMALL, worker=_SMALL, state=TEXT, start=_TIME, end=_TIME),
    # Spans that the program marked. `thread` tells apart threads that have no `worker`.
    "marks": _schema(
        rank=_SMALL, name=TEXT, start=_TIME, end=_TIME, worker=_SMALL, thread=TEXT, category=TEXT
    ),
    # A send's `task` is what it waited for, and a receive's `task` is what it released.
    "sends": _schema(
        rank=_SMALL, time=_TIME, to_rank=_SMALL, tag=_WHOLE, bytes=_WHOLE, task=_WHOLE
    ),
    "receives": _schema(
        rank=_SMALL, time=_TIME, from_rank=_SMALL, tag=_WHOLE, bytes=_WHOLE, task=_WHOLE
    ),
    # The merge pairs sends with receives. An unmatched message lacks `sent` or `received`.
    "messages": _schema(
        from_rank=_SMALL,
        to_rank=_SMALL,
        tag=_WHOLE,
        bytes=_WHOLE,
        sent=_TIME,
        received=_TIME,
        from_task=_WHOLE,
        to_task=_WHOLE,
    ),
    # `time` is the rank's own clock at its barrier number `barrier`. `reference` is the common
    # clock at that instant, where it was measured. The merge moves neither.
    "clock_syncs": _schema(rank=_SMALL, barrier=_SMALL, time=_WHOLE, reference=_WHOLE),
    # Step functions: a value holds until the next row of its (rank, name).
    "tracks": _schema(rank=_SMALL, name=TEXT, unit=TEXT, time=_TIME, value=_REAL),
    "metrics": _schema(rank=_SMALL, task=_WHOLE, name=TEXT, unit=TEXT, value=_REAL),
    # When recording was on, where the trace says so. The time between windows counts for nothing.
    "windows": _schema(rank=_SMALL, start=_TIME, end=_TIME),
}
