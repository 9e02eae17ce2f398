"""The `Worker State` of each worker: its tasks, and its states between them."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array, groups, lanes
from starloom.trace.model import Trace, numbers, text_codes
from starloom.trace.paje_names import WORKER_STATES, state_name
from starloom.trace.schemas import HOST, SUBMITTER
from starloom.trace.writers import rec
from starloom.trace.writers.columns import join, map_text, optional
from starloom.trace.writers.dot import job_ids
from starloom.trace.writers.paje_file import PajeFile, quoted, tabs
from starloom.trace.writers.paje_header import SET_STATE, SET_TASK
from starloom.trace.writers.timeline import bounds, spans

# StarVZ takes a state that StarPU lacks for a task, so ours map onto StarPU's.
_ALIASES = {state_name(name): alias for alias, name in WORKER_STATES.items()}
_ALIASES["waiting for a transfer"] = "Fi"
_OVERHEAD, _IDLE = "B", "I"
_RESERVED = {*WORKER_STATES, *WORKER_STATES.values()}
_NEVER = np.iinfo(np.int64).max
_BY_TIME = [("start", "ascending"), ("end", "ascending")]


def add_workers(file: PajeFile, trace: Trace) -> None:
    tasks, states = spans(trace.tasks), spans(trace.states)
    tasks = tasks.append_column("order", pa.array(rec.submit_order(tasks)))
    task_rows, state_rows = (
        dict(groups(numbers(table["rank"]), numbers(table["worker"], absent)))
        for table, absent in ((tasks, 0), (states, SUBMITTER))
    )
    start, end = bounds(tasks)
    names = _names(trace)
    nothing = np.zeros(0, np.int64)
    for rank, worker in dict.fromkeys([*names, *task_rows]):
        name, memory = names.get((rank, worker), (f"WORKER{worker}", HOST))
        thread = file.container(rank, f"t{worker}", "T", file.node(rank, memory), f"T{worker}")
        own = task_rows.get((rank, worker), nothing)
        lane = lanes(start[own], end[own])
        # A container has one state at a time, so tasks that overlap need more containers.
        for at in range(lane.max(initial=0) + 1):
            suffix = f"_{at}" if at else ""
            container = file.container(rank, f"w{worker}{suffix}", "W", thread, name + suffix)
            between = states.take(nothing if at else state_rows.get((rank, worker), nothing))
            some = tasks.take(own[lane == at])
            _timeline(file, trace, container, some.sort_by(_BY_TIME), between.sort_by(_BY_TIME))


def _names(trace: Trace) -> dict[tuple[int, ...], tuple[str, int]]:
    """Each worker's name and memory. StarVZ reads the kind and the rank out of the name."""
    names: dict[tuple[int, ...], tuple[str, int]] = {}
    counts = Counter[tuple[int, str]]()
    devices: dict[tuple[int, str], dict[int, int]] = {}
    for row in trace.workers.to_pylist():
        rank, memory = row["rank"], row["memory"] or HOST
        kind = "".join(filter(str.isalpha, row["kind"] or "")).upper() or "CPU"
        if kind in ("CUDA", "HIP"):
            known = devices.setdefault((rank, kind), {})
            kind += f"{known.setdefault(memory, len(known))}_"
        name = f"{kind.replace('OPENCL', 'OpenCL')}{counts[rank, kind]}"
        counts[rank, kind] += 1
        names[rank, row["worker"]] = name, memory
    return names


def _timeline(
    file: PajeFile, trace: Trace, container: str, tasks: pa.Table, states: pa.Table
) -> None:
    start, end = bounds(tasks)
    begins, ends = _between_tasks(*bounds(states), start, end)
    kept = ends > begins
    begins, ends = begins[kept], ends[kept]
    codes, names = text_codes(states["state"])
    aliases = pa.array([*(_ALIASES.get(name, _OVERHEAD) for name in names), _OVERHEAD])
    aliases = aliases.take(codes[kept] % len(aliases))

    # StarPU sets each task's state twice, the second time with its details. A task of no duration
    # must still end, so tasks are added before the gaps and states that begin at the same time.
    file.add(
        np.tile(np.array([SET_STATE, SET_TASK], np.int8), len(tasks)),
        np.repeat(start, 2),
        lambda rows: _task_lines(trace, container, tasks.take(rows // 2), rows % 2 == 1),
    )
    gaps = np.setdiff1d(np.concatenate([end, ends]), np.concatenate([start[end > start], begins]))
    gap = _OVERHEAD if len(states) else _IDLE  # with no states recorded, most likely idle
    file.add(SET_STATE, gaps, lambda rows: tabs(container, "WS", pa.repeat(gap, len(rows))))
    file.add(SET_STATE, begins, lambda rows: tabs(container, "WS", aliases.take(rows)))


def _between_tasks(begins: Array, ends: Array, start: Array, end: Array) -> tuple[Array, Array]:
    """Trims states so that they give way to tasks, and to later states."""
    previous_end = np.append(-_NEVER, end)[np.searchsorted(start, begins, side="right")]
    begins = np.maximum(begins, previous_end)
    next_start = np.append(start, _NEVER)[np.searchsorted(end, begins, side="right")]
    next_state = np.append(begins, _NEVER)[1:]
    return begins, np.minimum(ends, np.minimum(next_start, next_state))


def _task_name(name: str) -> str:
    """A task that is called as a state is, such as `I`, must not become that state."""
    return f'"\\x{ord(name[0]):02x}{name[1:]}"' if name in _RESERVED else quoted(name)


def _task_lines(trace: Trace, container: str, tasks: pa.Table, detailed: Array) -> pa.Array:
    details = tabs(
        numbers(tasks["bytes"]),
        '"-"',
        rec.footprints(tasks),
        "0" * 16,
        job_ids(trace, tasks["rank"], tasks["id"]),
        job_ids(trace, tasks["rank"], tasks["order"]),
        numbers(tasks["priority"]),
        numbers(tasks["flops"]) / 1e9,
        '0\t0\t-1\t-1\t"-1"',
    )
    name = optional(map_text(tasks["name"], _task_name), "unknown")
    return join(tabs(container, "WS", name), optional(pc.if_else(detailed, details, None)))
