"""Paje in StarPU's vocabulary. Lines are in time order, with no empty field, as `pj_dump` needs."""

from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from starloom.trace.arrays import Array, groups, lanes
from starloom.trace.errors import TraceError
from starloom.trace.model import Trace, known, matched, numbers, text_codes
from starloom.trace.paje_names import COPY_LINKS, WORKER_STATES, state_name
from starloom.trace.schemas import COMMUNICATOR, HOST, SUBMITTER
from starloom.trace.timeline import READY, bounds, series, spans, task_counts
from starloom.trace.traffic import INCOMING, bandwidth, rate_curves
from starloom.trace.writers import dot, rec
from starloom.trace.writers import paje_header as ids
from starloom.trace.writers.columns import Content, join, map_text, names_folder, optional
from starloom.trace.writers.paje_file import PajeFile, each_container, quoted, tabs

_LINK_TYPES = {kind: alias for alias, kind in COPY_LINKS.items()}
_MEGA = 1e6
# StarVZ takes a state that StarPU lacks for a task, so ours map onto StarPU's.
_ALIASES = {state_name(name): alias for alias, name in WORKER_STATES.items()}
_ALIASES["waiting for a transfer"] = "Fi"
_OVERHEAD, _IDLE = "B", "I"
_RESERVED = {*WORKER_STATES, *WORKER_STATES.values()}
_NEVER = np.iinfo(np.int64).max
_BY_TIME = [("start", "ascending"), ("end", "ascending")]


def files(trace: Trace, path: Path) -> dict[Path, Content]:
    main = path / "paje.trace" if names_folder(path) else path
    file = PajeFile(trace)
    paje: dict[Path, Content] = {main: _content(file, trace)}
    if main.exists() and not main.is_file():
        return paje
    companions = {
        main.with_name("tasks.rec"): rec.tasks_rec(trace, file.zero),
        main.with_name("data.rec"): rec.data_rec(trace),
        main.with_name("comms.rec"): rec.comms_rec(trace, file.zero),
        main.with_name("dag.dot"): dot.content(trace),
    }
    if main in companions:
        raise TraceError(f"{main.name} is the name of a companion file. Use paje.trace.")
    if (taken := [each for each in companions if each.exists()]) and not _ours(main.parent):
        raise TraceError(f"{taken[0]} is not Starloom's, and would be lost. Use another folder.")
    return {**paje, **companions}


def _ours(folder: Path) -> bool:
    try:
        with (folder / "dag.dot").open("rb") as graph:
            return graph.read(len(dot.FIRST_LINE)) == dot.FIRST_LINE
    except FileNotFoundError:
        return False


def _content(file: PajeFile, trace: Trace) -> Content:
    for rank in trace.metadata.ranks:
        file.program(rank)
    for add in (_add_workers, _add_threads, _add_marks, _add_copies, _add_messages, _add_variables):
        add(file, trace)
    yield from file.content()


def _push_and_pop(file: PajeFile, container: str, kind: str, table: pa.Table, name: str) -> None:
    table = table.sort_by(_BY_TIME)

    def render(rows: Array) -> pa.Array:
        value = tabs(optional(map_text(table[name].take(rows // 2), quoted), "unknown"))
        return join(f"\t{container}\t{kind}", optional(pc.if_else(rows % 2 == 0, value, None)))

    times = np.stack(bounds(table), axis=1).ravel()
    file.add(np.tile([ids.PUSH_STATE, ids.POP_STATE], len(table)), times, render)


def _add_threads(file: PajeFile, trace: Trace) -> None:
    states = spans(trace.states)
    states = states.filter(pc.less(states["worker"].fill_null(SUBMITTER), 0))
    start, end = bounds(states)
    for (rank, who), rows in groups(numbers(states["rank"]), numbers(states["worker"])):
        for (lane,), some in groups(lanes(start[rows], end[rows])):
            if who == COMMUNICATOR and not lane:
                place = file.communicator(rank), "CtS"
            else:
                place = file.user_thread(rank, f"{-who}_{lane}"), "US"
            _push_and_pop(file, *place, states.take(rows[some]), "state")


def _add_marks(file: PajeFile, trace: Trace) -> None:
    marks = spans(trace.marks)
    start, end = bounds(marks)
    thread = numbers(marks["worker"], SUBMITTER), text_codes(marks["thread"])[0]
    for number, ((rank, *_), rows) in enumerate(groups(numbers(marks["rank"]), *thread)):
        for (lane,), some in groups(lanes(start[rows], end[rows])):
            container = file.user_thread(rank, f"Marks{number}_{lane}")
            _push_and_pop(file, container, "Mk", marks.take(rows[some]), "name")


def _add_copies(file: PajeFile, trace: Trace) -> None:
    copies = spans(known(trace.transfers, "from_memory", "to_memory"))
    rank, sizes = numbers(copies["rank"]), numbers(copies["bytes"])
    source, target = numbers(copies["from_memory"]), numbers(copies["to_memory"])
    start, end = bounds(copies)
    kind = optional(map_text(copies["kind"], lambda kind: _LINK_TYPES.get(kind, "F")), "F")
    link = tabs(kind, each_container(file.program, rank), optional(copies["bytes"], "-"))
    key = join("com_", np.arange(len(copies)) + 1)
    leaves = tabs(each_container(file.manager, rank, source), key, '0\t"-"\t0\t0')
    arrives = tabs(each_container(file.manager, rank, target), key)
    file.add(ids.START_COPY, start, join(link, leaves).take)
    file.add(ids.END_LINK, end, join(link, arrives).take)
    for (who,), rows in groups(rank):
        for variable, memories in (("bwo_mm", source), ("bwi_mm", target)):
            curves = rate_curves(memories[rows], start[rows], end[rows], sizes[rows])
            for memory, times, rates in curves:
                file.variable(file.manager(who, memory), variable, times, rates / _MEGA)

    evictions = trace.evictions
    where = each_container(file.manager, numbers(evictions["rank"]), numbers(evictions["memory"]))
    lines = tabs("Ev", where, numbers(evictions["bytes"]))
    file.add(ids.EVENT, numbers(evictions["time"]), lines.take)


def _add_messages(file: PajeFile, trace: Trace) -> None:
    messages = matched(trace.messages)  # pj_dump refuses half a link
    source, target = (
        each_container(file.communicator, numbers(messages[end]))
        for end in ("from_rank", "to_rank")
    )
    link = tabs("MPIL\tMPIroot", optional(messages["bytes"], "-"))
    key = join("mpicom_", np.arange(len(messages)))
    leaves = tabs(source, key, numbers(messages["tag"]), 'PointToPoint\t0\t0\t"-"\t0\t0')
    file.add(ids.START_MESSAGE, numbers(messages["sent"]), join(link, leaves).take)
    file.add(ids.END_LINK, numbers(messages["received"]), join(link, tabs(target, key)).take)


def _add_variables(file: PajeFile, trace: Trace) -> None:
    for rank in trace.metadata.ranks if file.has_ranks else ():
        for kind in ("bwi_mpi", "bwo_mpi"):
            file.variable(file.communicator(rank), kind, np.array([file.zero]), np.zeros(1))
    for rank, name, _, times, rates in series(bandwidth(trace)):
        kind = "bwi_mpi" if name == INCOMING else "bwo_mpi"
        file.variable(file.communicator(rank), kind, times, rates / _MEGA)
    for rank, name, _, times, counts in task_counts(trace):
        kind = "nready" if name == READY else "nsubmitted"
        file.variable(file.scheduler(rank), kind, times, counts)
    kinds: dict[str, str] = {}
    for rank, name, unit, times, values in series(trace.tracks):
        title = f"{name} ({unit})"  # the brackets also keep it apart from every alias
        if title not in kinds:
            kinds[title] = f"track{len(kinds)}"
            file.definitions.append(f"4\t{kinds[title]}\tP\t{quoted(title)}")
        file.variable(file.program(rank), kinds[title], times, values)


def _add_workers(file: PajeFile, trace: Trace) -> None:
    """The `Worker State` of each worker: its tasks, and its states between them."""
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
        np.tile(np.array([ids.SET_STATE, ids.SET_TASK], np.int8), len(tasks)),
        np.repeat(start, 2),
        lambda rows: _task_lines(trace, container, tasks.take(rows // 2), rows % 2 == 1),
    )
    gaps = np.setdiff1d(np.concatenate([end, ends]), np.concatenate([start[end > start], begins]))
    gap = _OVERHEAD if len(states) else _IDLE  # with no states recorded, most likely idle
    file.add(ids.SET_STATE, gaps, lambda rows: tabs(container, "WS", pa.repeat(gap, len(rows))))
    file.add(ids.SET_STATE, begins, lambda rows: tabs(container, "WS", aliases.take(rows)))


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
        dot.job_ids(trace, tasks["rank"], tasks["id"]),
        dot.job_ids(trace, tasks["rank"], tasks["order"]),
        numbers(tasks["priority"]),
        numbers(tasks["flops"]) / 1e9,
        '0\t0\t-1\t-1\t"-1"',
    )
    name = optional(map_text(tasks["name"], _task_name), "unknown")
    return join(tabs(container, "WS", name), optional(pc.if_else(detailed, details, None)))
