"""StarPU's raw traces, `prof_file_<user>_<rank>`.

Loading reads what a summary and the merge need. Other tables cost another pass when asked for.
"""

import re
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import (
    NOWHERE,
    Array,
    find,
    label,
    null_if_negative,
    pair_in_order,
    pick,
    pick_or_null,
)
from starloom.trace.errors import TraceError
from starloom.trace.model import Metadata, Note, Trace, text_column
from starloom.trace.readers import fxt_codes as codes
from starloom.trace.readers import fxt_details as details
from starloom.trace.readers.fxt_events import (
    COUNT,
    TIME,
    Columns,
    Scan,
    Wanted,
    first_block_order,
    text_at,
)
from starloom.trace.schemas import HOST, MAX_RANKS
from starloom.trace.source import Source
from starloom.trace.windows import between_pauses

_LAST_PARAMETER = 255  # no event has it, so it reads as absent
_KIND_NAMES = {"opencl": "OpenCL"}


def recognises(source: Source) -> bool:
    return first_block_order(source.head) is not None


def read(source: Source) -> Trace:
    if first_block_order(source.head) != "<":
        raise TraceError(f"{source.path} comes from a big-endian machine, which is not supported.")
    layout = codes.detect(source)
    scan = Scan(source, _wanted(layout))
    events = scan.columns()
    notes = [source.truncation(scan.problem)] if scan.problem else []
    if not notes and not any(len(next(iter(each.values()))) for each in events.values()):
        raise TraceError(f"{source.path} is an FxT file, but holds no StarPU events.")

    workers, barriers = events[codes.WORKER], events[codes.BARRIER]
    sends, receives = events[codes.SEND], events[codes.RECEIVE]
    told = barriers if len(barriers["rank"]) else events[codes.MPI_START]
    if len(told["rank"]):
        rank, world_size = int(told["rank"][0]), int(told["size"][0])
    elif scan.problem:
        # A file cut off before MPI started has only its name to say which rank it is.
        named = re.search(r"_(\d{1,6})(\.gz)?$", source.path.name)
        rank, world_size = int(named[1]) if named else 0, None
    else:
        rank, world_size = 0, 1
    if not 0 <= rank < (MAX_RANKS if world_size is None else world_size) <= MAX_RANKS:
        raise TraceError(f"{source.path} is damaged: it claims to be rank {rank} of {world_size}.")

    memory = cache(lambda: details.memory_tables(source, layout))
    local_time = np.where(barriers["count"] > 4, barriers["local"], 0)
    metadata = Metadata(
        "fxt",
        run_id=str(barriers["key"][0]) if len(barriers["key"]) else None,
        ranks=(rank,),
        world_size=world_size,
        start_ns=scan.filter.first_time,
        max_drift=None,  # so that times equal those of StarPU's own tools
        extra={"layout": layout.name, "events": scan.filter.events},
    )
    texts, said = scan.texts(), events[codes.EVENT]
    switches = zip(said["time"].tolist(), said["name"].tolist(), strict=True)
    last = int(events[codes.TASK_END]["time"].max(initial=metadata.start_ns))
    windows = between_pauses(
        ((t, texts[at]) for t, at in switches if at >= 0), metadata.start_ns, last
    )
    tasks = _tasks(events, texts, source, notes)
    nodes = np.union1d(events[codes.MEMORY]["node"], workers["memory"])
    return Trace(
        metadata,
        notes,
        workers=_workers(workers, layout),
        memories={"memory": nodes, "name": [f"MEMNODE{node}" for node in nodes]},
        tasks=tasks,
        windows=windows,
        sends=_ends_of_messages(sends),
        receives=_ends_of_messages(receives),
        clock_syncs={
            "barrier": np.arange(len(local_time)),
            "time": np.where(local_time > 0, local_time, barriers["time"]),
        },
        dependencies=lambda: details.dependencies(source),
        states=lambda: details.states(source, workers),
        data=lambda: memory()["data"],
        accesses=lambda: memory()["accesses"],
        transfers=lambda: memory()["transfers"],
    )


def _wanted(layout: codes.Layout) -> Wanted:
    send = {name: layout.send + at for at, name in enumerate(("to_rank", "tag", "bytes", "task"))}
    names = {code: {"job": 0, "name": text_at(2)} for code in (codes.TASK_NAME, codes.MODEL_NAME)}
    return {
        codes.WORKER: {"kind": 0, "worker": 1, "device": 2, "memory": 3, "thread": 6},
        codes.MEMORY: {"node": 0},
        codes.SUBMITTED: {"time": TIME, "job": 0, "priority": 4},
        codes.PUSHED: {"time": TIME, "job": 0},
        codes.POPPED: {"time": TIME, "job": 0},
        codes.TASK_START: {
            "time": TIME,
            "job": 0,
            "worker": 2,
            "internal": layout.no_codelet or _LAST_PARAMETER,
            "name": text_at(layout.start_name or _LAST_PARAMETER),
        },
        codes.TASK_END: {"time": TIME, "job": 0, "bytes": 1, "footprint": 2, "worker": 3},
        codes.TASK_DETAILS: {"kflop": 3, "job": 6},
        codes.TASK_LINE: {"job": 0, "line": 1, "file": text_at(2)},
        codes.EVENT: {"time": TIME, "name": text_at(0)},
        codes.MPI_START: {"rank": 0, "size": 1},
        codes.BARRIER: {"time": TIME, "count": COUNT, "rank": 0, "size": 1, "key": 2, "local": 3},
        codes.SEND: {"time": TIME, **send},
        codes.RECEIVE: {"time": TIME, "from_rank": 0, "tag": 1, "task": layout.receive_job},
        **({} if layout.start_name else names),  # type: ignore[dict-item]
    }


def _workers(events: Columns, layout: codes.Layout) -> dict[str, Any]:
    ids, rows = np.unique(events["worker"], return_index=True)
    kinds = [layout.worker_kinds.get(kind, "unknown") for kind in events["kind"][rows].tolist()]
    names: list[str] = []
    streams: dict[int, int] = {}
    for kind, device in zip(kinds, events["device"][rows].tolist(), strict=True):
        names.append(f"{_KIND_NAMES.get(kind, kind.upper())}{device}")
        if kind == "cuda":
            streams[device] = streams.get(device, -1) + 1
            names[-1] += f"_{streams[device]}"
    memory = np.maximum(events["memory"][rows], HOST)
    return {"worker": ids, "name": names, "kind": kinds, "memory": memory}


def _ends_of_messages(events: Columns) -> dict[str, Any]:
    return {**events, "task": null_if_negative(events["task"])}


def _tasks(
    events: dict[int, Columns], texts: list[str], source: Source, notes: list[Note]
) -> dict[str, Any]:
    """Joins the events of each task. It pops them as it goes, to keep the peak of memory low."""
    starts, ends = events.pop(codes.TASK_START), events.pop(codes.TASK_END)
    real = (starts.pop("internal") != 1) & (starts["worker"] >= 0)
    starts = {name: column[real] for name, column in starts.items()}
    end_rows = pair_in_order(
        *([each["job"], each["worker"], each["time"]] for each in (starts, ends))
    )
    end = pick(ends.pop("time"), end_rows)
    whole = end >= starts["time"]
    if unfinished := int((~whole).sum()):
        message = f"{source.path} has {unfinished} task(s) that never end. They are left out."
        notes.append(Note("unfinished", message))
        starts = {name: column[whole] for name, column in starts.items()}
        end, end_rows = end[whole], end_rows[whole]
    jobs = starts["job"]

    table: dict[str, Any] = {
        "worker": starts["worker"],
        "start": starts["time"],
        "end": end,
        "bytes": ends.pop("bytes")[end_rows],
        "footprint": ends.pop("footprint")[end_rows].astype(np.int64).view(np.uint64),
        "name": _names(starts["name"], jobs, events, texts),
    }
    for code, columns in (
        (codes.SUBMITTED, {"submitted": "time", "priority": "priority"}),
        (codes.PUSHED, {"ready": "time"}),
        (codes.POPPED, {"taken": "time"}),
        (codes.TASK_DETAILS, {"flops": "kflop"}),
    ):
        found = events.pop(code)
        rows = find(found.pop("job"), jobs)
        table |= {name: pick_or_null(found.pop(field), rows) for name, field in columns.items()}
    kflop = table["flops"].cast(pa.float64(), safe=False)
    table["flops"] = pc.if_else(pc.greater(kflop, 0), pc.multiply(kflop, 1e3), None)
    table["source"] = _sources(events.pop(codes.TASK_LINE), jobs, texts)
    table["id"] = _unique_ids(jobs)
    return table


def _names(names: Array, jobs: Array, events: dict[int, Columns], texts: list[str]) -> pa.Array:
    """A task's own name, or else its model's."""
    texts = [*texts, "unknown"]  # what StarPU itself writes for a task with no name
    unknown = texts.index("unknown")
    for code in (codes.TASK_NAME, codes.MODEL_NAME):
        if found := events.pop(code, None):
            offered = pick(found["name"], find(found["job"], jobs))
            names = np.where((names == NOWHERE) | (names == unknown), offered, names)
    names = np.where(names == NOWHERE, np.int32(unknown), names)
    used, renumbered = np.unique(names, return_inverse=True)
    return text_column(renumbered, [texts[at] for at in used])


def _sources(lines: Columns, jobs: Array, texts: list[str]) -> pa.Array:
    lines = {name: column[lines["file"] >= 0] for name, column in lines.items()}
    places = label(lines["file"], lines["line"])
    first = np.unique(places, return_index=True)[1]
    names = [f"{texts[lines['file'][row]]}:{lines['line'][row]}" for row in first]
    return text_column(pick(places, find(lines["job"], jobs)), names)


def _unique_ids(jobs: Array) -> Array:
    """A job that runs again, or on several workers at once, gets a negative id after the first."""
    ids = jobs.astype(np.int64)
    again = np.flatnonzero(find(jobs, jobs) != np.arange(len(jobs)))
    ids[again] = -2 - np.arange(len(again))
    return ids
