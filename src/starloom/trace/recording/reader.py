"""Reads Starloom's own files into the table model. Each table is made when first used."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from starloom.text import encodable
from starloom.trace.arrays import find, find_rows
from starloom.trace.errors import TraceError
from starloom.trace.model import Metadata, Note, Trace, text_column
from starloom.trace.recording import layout
from starloom.trace.recording.container import Recording
from starloom.trace.recording.crowds import derive_edges
from starloom.trace.schemas import SUBMITTER
from starloom.trace.source import Source

IDLE, GIL_WAIT, TRANSFER_WAIT = "idle", "waiting for the GIL", "waiting for a transfer"
HELD_BACK, PROGRAM_WAIT, BOOKKEEPING = "held back", "waiting for tasks", "bookkeeping"
_STATES = (IDLE, GIL_WAIT, TRANSFER_WAIT, HELD_BACK, PROGRAM_WAIT, BOOKKEEPING)
_MODES = ("in", "out", "inout", "commute", "reduce")
_OUTCOMES = ("done", "failed", "skipped", "cancelled")
_BLOCK = 4096
_REMEMBERED = 1 << 19  # regions and overlaps, as in native/exec/recorder.hpp

Columns = dict[str, Any]


def recognises(source: Source) -> bool:
    return source.head.startswith(layout.MAGIC)


def read(source: Source) -> Trace:
    file = Recording(source)
    header, facts = file.header, file.metadata
    simulated = bool(facts.get("simulated"))
    clocks = header.get("created_unix_ns"), header.get("created_monotonic_ns")
    metadata = Metadata(
        format="starloom",
        run_id=str(header.get("run_id")),
        ranks=(header["rank"],),
        world_size=header["ranks"],
        start_ns=_first_time(file),
        unix_ns=None if simulated or not all(clocks) else clocks[0] - clocks[1],  # type: ignore[operator]
        simulated=simulated,
        scheduler=encodable(facts["scheduler"]) if facts.get("scheduler") else None,
        extra={
            **facts,
            "host": header.get("host"),
            "program": header.get("program"),
            "switch_interval_s": header.get("switch_interval_s"),
            "gil_enabled": header.get("gil_enabled") is not False,
        },
    )
    tables = {name: partial(make, file) for name, make in _TABLES.items()}
    return Trace(metadata, [note for note in (file.note, _forgotten(file)) if note], **tables)


def _forgotten(file: Recording) -> Note | None:
    freed = np.count_nonzero(file.records("requests")["next_and_what"] & 15 == layout.FREE)
    if len(file.records("regions")) + len(file.records("overlaps")) - freed <= _REMEMBERED:
        return None
    return Note(
        "many_regions",
        f"{file.path} has over {_REMEMBERED:,} views and overlaps. The recorder remembers no more "
        "at once, so some dependencies may be missing and the critical path too short.",
    )


def _first_time(file: Recording) -> int:
    """The first submission or mark. Without one, when the run was synchronised."""
    firsts = (("tasks", "submitted"), ("marks", "start"))
    for kinds in (firsts, (("syncs", "time"), ("samples", "time"))):
        columns = [file.records(kind)[field] for kind, field in kinds]
        if times := [int(column.min()) for column in columns if len(column)]:
            return min(times)
    return 0


def _nullable(values: NDArray[Any], absent: NDArray[np.bool_]) -> pa.Array:
    valid = pa.py_buffer(np.packbits(~absent, bitorder="little")) if absent.any() else None
    buffers = [valid, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _task_ids(records: NDArray[np.void]) -> pa.Array:
    return _nullable(records["task"].astype(np.int64), records["task"] == 0)


def _threads(records: NDArray[np.void]) -> NDArray[np.int32]:
    return np.where(records["thread"] == layout.PROGRAM, SUBMITTER, records["thread"].astype("i4"))


class _Lookup:
    """Turns a column of ids into columns of what was declared for them."""

    def __init__(self, file: Recording, what: str, ids: NDArray[Any]) -> None:
        if len(ids) and ids.max() < 1 << 20:  # as a rule, and then no sort is needed
            ids = ids.astype(np.intp)
            present = np.bincount(ids) > 0
            used, self._rows = np.flatnonzero(present), (np.cumsum(present) - 1)[ids]
        else:
            used, self._rows = np.unique(ids, return_inverse=True)
        declared = file.declared(what)
        self.items = [declared.get(id) or {"name": f"{what} {id}"} for id in used.tolist()]

    def text(self, field: str) -> pa.Array:
        return self.texts([item.get(field) for item in self.items])

    def texts(self, values: list[Any]) -> pa.Array:
        texts = [None if value is None else encodable(value) for value in values]
        return pa.array(texts, pa.string()).dictionary_encode().take(self._rows)

    def numbers(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array(values, kind).take(self._rows)


def _hashed(footprint: object) -> int:
    return int.from_bytes(hashlib.blake2b(encodable(footprint).encode(), digest_size=8).digest())


def _by_field(records: NDArray[np.void], rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """These rows as columns. A block at a time stays in the cache for all its fields."""
    columns = {name: np.empty(len(rows), records.dtype[name]) for name in records.dtype.names or ()}
    whole = records.view(f"V{records.itemsize}")  # which NumPy copies without looking inside
    for first in range(0, len(rows), _BLOCK):
        block = whole.take(rows[first : first + _BLOCK]).view(records.dtype)
        for name, column in columns.items():
            column[first : first + _BLOCK] = block[name]
    return columns


def _tasks(file: Recording) -> Columns:
    records = file.records("tasks")
    rows = records["id"].argsort(kind="stable")  # quick, as they are nearly in order
    if (internal := records["outcome"] >= layout.INTERNAL).any():
        rows = rows[~internal[rows]]
    tasks = _by_field(records, rows)
    outcome = tasks["outcome"]
    never_ran = outcome >= layout.SKIPPED
    entries = _Lookup(file, "entry", tasks["entry"])
    columns = {
        "id": tasks["id"].view(np.int64),
        "name": entries.text("name"),
        "implementation": entries.texts([e.get("implementation") or None for e in entries.items]),
        "footprint": entries.numbers(
            [_hashed(e["footprint"]) if e.get("footprint") else None for e in entries.items],
            pa.uint64(),
        ),
        "arrays": entries.texts([e.get("footprint") or None for e in entries.items]),
        "flops": entries.numbers(
            [None if e.get("flops") is None else float(e["flops"]) for e in entries.items],
            pa.float64(),
        ),
        "bytes": entries.numbers([e.get("bytes") for e in entries.items], pa.int64()),
        "cores": entries.numbers([e.get("cores") for e in entries.items], pa.int64()),
        "source": _Lookup(file, "site", tasks["site"]).text("where"),
        "worker": _nullable(tasks["worker"].astype(np.int32), never_ran),
        "submitted": tasks["submitted"],
        "priority": tasks["priority"],
        "outcome": text_column(outcome, _OUTCOMES),
        "interpreted": tasks["flags"] & layout.NEEDS_GIL != 0,
        "serial": tasks["flags"] & layout.SERIAL != 0,
    }
    for name in ("ready", "taken", "start", "end"):
        columns[name] = _nullable(tasks[name], never_ran)
    for name in ("predicted_s", "cpu_s"):
        seconds = tasks[name].astype(np.float64)
        columns[name] = _nullable(seconds, ~np.isfinite(seconds))
    sleeps = tasks["sleeps"].astype(np.int64)
    columns["sleeps"] = _nullable(sleeps - 1, sleeps == 0)
    return columns


def _accesses(file: Recording) -> Columns:
    task, value, mode = file.accesses()
    data = mode < layout.AFTER
    return {
        "task": task[data],
        "region": value[data].astype(np.int64),
        "mode": text_column(mode[data], _MODES),
    }


def _dependencies(file: Recording) -> Columns:
    task, value, mode = file.accesses()
    data, after = mode < layout.AFTER, mode == layout.AFTER
    overlaps = file.records("overlaps")
    named = [file.records(kind)["task"] for kind in ("sends", "receives")]
    last_id = max(int(ids.max(initial=0)) for ids in (task, file.records("tasks")["id"], *named))
    if last_id >> 61:  # joins take the ids that follow
        raise TraceError(f"{file.path} is damaged: a task has the id {last_id}.")
    first, second = overlaps["first"], overlaps["second"]

    def derive(rows: NDArray[np.bool_], last: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return derive_edges(task[rows], value[rows], mode[rows], first, second, last + 1)

    # Undeclared writes get edges of their own, so that the graph can be studied without them.
    marks = file.records("undeclared")
    marked = np.zeros(len(task), bool)
    if len(marks):
        marked = find_rows((marks["task"].astype(np.int64), marks["region"]), (task, value)) >= 0
    earlier, later = derive(data & ~marked, last_id)
    edges = [(earlier, later, np.zeros(len(later), np.int32))]
    edges.append((task[after] - value[after], task[after], np.ones(after.sum(), np.int32)))
    if len(marks):
        regions = marks["region"]
        near = [regions, first[np.isin(second, regions)], second[np.isin(first, regions)]]
        rows = data & np.isin(value, np.concatenate(near))
        earlier, later = derive(rows, max(last_id, int(later.max(initial=0))))
        edges.append((earlier, later, np.where(_held_up(file, earlier, later), 2, 0)))
    from_task, to_task, kinds = map(np.concatenate, zip(*edges, strict=True))
    return {
        "from_task": from_task,
        "to_task": to_task,
        "kind": text_column(kinds.astype(np.int32), ("data", "after", "undeclared")),
    }


def _held_up(file: Recording, earlier: NDArray[Any], later: NDArray[Any]) -> Any:
    """Whether each edge delayed its later task, which it can't if that was submitted late."""
    tasks, marks = file.records("tasks"), file.records("undeclared")
    if not len(tasks):
        return np.ones(len(later), bool)
    a, b = (find(tasks["id"].astype(np.int64), each) for each in (earlier, later))
    came_late = (a >= 0) & (b >= 0) & (tasks["submitted"][b] >= tasks["end"][a])
    return ~came_late | np.isin(earlier, marks["task"][marks["awaited"] != 0].astype(np.int64))


def _data(file: Recording) -> Columns:
    regions, declared = file.records("regions"), file.declared("region")
    ids, first = np.unique(regions["region"], return_index=True)
    named = find(np.array(list(declared)), ids)
    return {
        "region": ids.astype(np.int64),
        "bytes": regions["bytes"][first],
        "name": text_column(named, [encodable(region["name"]) for region in declared.values()]),
    }


def _workers(file: Recording) -> Columns:
    workers = sorted(file.declared("worker").items())
    return {
        "worker": [id for id, _ in workers],
        "name": [encodable(worker["name"]) for _, worker in workers],
        "kind": [encodable(worker["kind"]) for _, worker in workers],
        "memory": [worker["memory"] for _, worker in workers],
    }


def _memories(file: Recording) -> Columns:
    memories = sorted(file.declared("memory").items())
    return {
        "memory": [id for id, _ in memories],
        "name": [encodable(memory["name"]) for _, memory in memories],
        "capacity": [memory.get("capacity") or None for _, memory in memories],
    }


def _states(file: Recording) -> Columns:
    waits, tasks = file.records("waits"), file.records("tasks")
    waits = waits[waits["what"] <= layout.PROGRAM_WAIT]
    if file.header.get("gil_enabled") is False:  # then these are waits for the runtime's own lock
        waits["what"][waits["what"] == layout.GIL_WAIT] = _STATES.index(BOOKKEEPING)
    jobs = tasks[tasks["outcome"] == layout.INTERNAL]
    jobs = jobs[(jobs["end"] > jobs["start"]) & np.isin(jobs["worker"], [*file.declared("worker")])]
    codes = np.concatenate([waits["what"], np.full(len(jobs), _STATES.index(BOOKKEEPING))])
    return {
        "worker": np.concatenate([_threads(waits), jobs["worker"].astype(np.int32)]),
        "state": text_column(codes, _STATES),
        "start": np.concatenate([waits["start"], jobs["start"]]),
        "end": np.concatenate([waits["end"], jobs["end"]]),
    }


def _transfers(file: Recording) -> Columns:
    copies = file.records("transfers")
    return {
        **{name: copies[name] for name in ("start", "end", "bytes")},
        "from_memory": copies["source"],
        "to_memory": copies["target"],
        "task": _task_ids(copies),
    }


def _evictions(file: Recording) -> Columns:
    evictions = file.records("evictions")
    return {
        **{name: evictions[name] for name in ("time", "memory", "bytes")},
        "written_back": evictions["written_back"] != 0,
    }


def _marks(file: Recording) -> Columns:
    marks = file.records("marks")
    return {
        "name": _Lookup(file, "mark", marks["name"]).text("name"),
        "start": marks["start"],
        "end": marks["end"],
        "worker": _threads(marks),
    }


def _message_ends(kind: str, peer: str, file: Recording) -> Columns:
    ends = file.records(kind)
    ends = ends[ends["time"].argsort(kind="stable")]
    return {
        **{name: ends[name] for name in ("time", "tag", "bytes")},
        peer: ends["peer"],
        "task": _task_ids(ends),
    }


def _clock_syncs(file: Recording) -> Columns:
    syncs = file.records("syncs")
    return {
        "barrier": syncs["index"],
        "time": syncs["time"],
        "reference": _nullable(syncs["reference"], syncs["reference"] == layout.UNKNOWN_TIME),
    }


def _tracks(file: Recording) -> Columns:
    samples = file.records("samples")
    samples = samples[samples["time"].argsort(kind="stable")]
    tracks = _Lookup(file, "track", samples["track"])
    memories = {id: memory["name"] for id, memory in file.declared("memory").items()}
    names = [
        f"{memories.get(track['memory'], track['memory'])} memory"
        if "memory" in track
        else track.get("name")
        for track in tracks.items
    ]
    return {
        "name": tracks.texts(names),
        "unit": tracks.text("unit"),
        "time": samples["time"],
        "value": samples["value"],
    }


def _metrics(file: Recording) -> Columns:
    values = file.records("metrics")
    metrics = _Lookup(file, "metric", values["metric"])
    return {
        "task": _task_ids(values),
        "name": metrics.text("name"),
        "unit": metrics.text("unit"),
        "value": _nullable(values["value"], ~np.isfinite(values["value"])),
    }


_TABLES: dict[str, Callable[[Recording], Columns]] = {
    "workers": _workers,
    "memories": _memories,
    "tasks": _tasks,
    "dependencies": _dependencies,
    "accesses": _accesses,
    "data": _data,
    "transfers": _transfers,
    "evictions": _evictions,
    "states": _states,
    "marks": _marks,
    "sends": partial(_message_ends, "sends", "to_rank"),
    "receives": partial(_message_ends, "receives", "from_rank"),
    "clock_syncs": _clock_syncs,
    "tracks": _tracks,
    "metrics": _metrics,
}
