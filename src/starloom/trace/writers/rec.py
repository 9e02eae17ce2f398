"""The record files that StarPU writes beside its Paje, and that StarVZ reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import NOWHERE, Array, find_rows, pick, pick_or_null
from starloom.trace.graph import task_graph
from starloom.trace.model import Trace, matched, numbers
from starloom.trace.paje_names import escaped
from starloom.trace.writers.columns import (
    as_bytes,
    batches,
    flat,
    gather,
    hexadecimal,
    join,
    map_text,
    milliseconds,
    optional,
)
from starloom.trace.writers.dot import job_ids, node_names

_MODES = {"in": "R", "out": "W", "inout": "RW", "commute": "RWC", "reduce": "X", "scratch": "S"}


def _records(**fields: Any) -> pa.Buffer:
    lines = (optional(join(f"{name}: ", value, "\n")) for name, value in fields.items())
    return flat(join(*lines, "\n"))


def _escaped(column: pa.ChunkedArray) -> pa.Array:
    # A line that ends in a backslash would continue on the next.
    return map_text(column, lambda text: escaped(text).replace("\\\\", r"\x5c"))


def _times(column: pa.ChunkedArray, zero: int) -> pa.Array:
    return milliseconds(pc.subtract(column, zero))


def _handles(rank: Array, region: Array) -> pa.Array:
    """StarPU's handles are addresses, so they differ between ranks."""
    return join(hexadecimal(rank, 6), hexadecimal(region, 10))


def _lists(pieces: pa.Array, owners: Array, count: int) -> pa.Array:
    joined = gather(pieces, np.where(owners == NOWHERE, count, owners), count, " ")
    return pc.if_else(pc.greater(pc.binary_length(joined), 0), joined, None)


def footprints(tasks: pa.Table) -> pa.Array:
    return hexadecimal(numbers(tasks["footprint"]), 8)


def submit_order(tasks: pa.Table) -> Array:
    order = np.lexsort([numbers(tasks[name]) for name in ("id", "submitted", "rank")])
    ranks = numbers(tasks["rank"])[order]
    positions = np.empty(len(order), np.int64)
    positions[order] = 1 + np.arange(len(order)) - np.searchsorted(ranks, ranks)
    return positions


def tasks_rec(trace: Trace, zero: int) -> Iterator[Any]:
    tasks, accesses, data, workers = trace.tasks, trace.accesses, trace.data, trace.workers

    def keys(table: pa.Table, column: str) -> list[Array]:
        return [numbers(table["rank"]), numbers(table[column], NOWHERE)]

    graph = task_graph(trace)
    earlier = node_names(trace, graph).take(numbers(graph["before"]))
    owner = find_rows(keys(tasks, "id"), keys(accesses, "task"))
    sizes = pick(
        numbers(data["bytes"]), find_rows(keys(data, "region"), keys(accesses, "region")), 0
    )
    modes = optional(map_text(accesses["mode"], lambda mode: _MODES.get(mode, "RW")), "RW")
    lists = {
        "DependsOn": _lists(earlier, numbers(graph["after"]), len(tasks)),
        "Handles": _lists(_handles(*keys(accesses, "region")), owner, len(tasks)),
        "Modes": _lists(modes, owner, len(tasks)),
        "Sizes": _lists(as_bytes(sizes), owner, len(tasks)),
    }
    worker = find_rows(keys(workers, "worker"), keys(tasks, "worker"))
    memory = pick_or_null(numbers(workers["memory"]), worker)
    order = submit_order(tasks)
    for at, some in batches(tasks):
        yield _records(
            Name=_escaped(some["name"]),
            Model=_escaped(some["name"]),
            JobId=job_ids(trace, some["rank"], some["id"]),
            SubmitOrder=order[at],
            Priority=numbers(some["priority"]),
            Tag=np.zeros(len(some), np.int8),
            WorkerId=some["worker"],
            MemoryNode=memory[at],
            SubmitTime=_times(pc.coalesce(some["submitted"], some["start"]), zero),
            StartTime=_times(some["start"], zero),
            EndTime=_times(some["end"], zero),
            Footprint=footprints(some),
            GFlop=pc.divide(some["flops"], 1e9),
            **{name: column[at] for name, column in lists.items()},
            MPIRank=some["rank"],
        )


def data_rec(trace: Trace) -> Iterator[Any]:
    for _, some in batches(trace.data):
        yield _records(
            Handle=_handles(numbers(some["rank"]), numbers(some["region"])),
            HomeNode=numbers(some["home"], NOWHERE),
            MPIRank=some["rank"],
            Name=_escaped(some["name"]),
            Size=some["bytes"],
            Description=join("V", some["bytes"], "x1"),  # a vector of bytes: no shape is recorded
        )


def comms_rec(trace: Trace, zero: int) -> Iterator[Any]:
    for _, some in batches(matched(trace.messages)):
        yield _records(
            Src=some["from_rank"],
            Dst=some["to_rank"],
            Tag=some["tag"],
            SendTime=_times(some["sent"], zero),
            RecvTime=_times(some["received"], zero),
            Size=some["bytes"],
        )
