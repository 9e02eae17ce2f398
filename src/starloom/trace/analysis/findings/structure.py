"""Findings on what made tasks run one at a time, or left workers idle."""

import numpy as np

from starloom.trace.analysis.findings import remedies
from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.order import find_order
from starloom.trace.arrays import Ints, find_rows, number_keys
from starloom.trace.model import known, matching, numbers
from starloom.trace.text import counted, ns_text, short

_SPAWN = (
    "Give each task a generator of its own, as from `rng.spawn(n)` on a "
    "`np.random.default_rng(seed)`."
)
_OPAQUE = (
    "Return the value, or pass it as an argument with sl.Reduce or sl.Commute. If it is safe to "
    "share in any order, wrap it in sl.opaque()."
)


def serial(analysis: Analysis, explained: float) -> Finding | None:
    run = analysis.run
    cost = analysis.cost("serial") - explained
    if len(run.workers) < 2:
        return None
    updates = _longest_commuting(analysis)
    if analysis.work[updates].sum() > analysis.lower_bound + NOTABLE * run.makespan:
        return _commuting(analysis, updates)
    # Workers always wait a little at the start and at the end of a graph.
    if cost < 1.5 * NOTABLE * run.makespan or not (analysis.order and analysis.critical_path):
        return None
    path, length = analysis.path, analysis.critical_path
    names, phrase = heaviest_names(run, path, analysis.work[path])
    parallelism = float(analysis.parts["computing"].sum()) / max(length, 1)
    crossings = np.flatnonzero(np.diff(run.rank[path]))
    arrivals = analysis.order.arrived[path[crossings + 1]]
    transit = int(np.maximum(arrivals - run.end[path[crossings]], 0).sum())
    crossing = f"It changes rank {counted(len(crossings), 'time')}, which adds {ns_text(transit)}. "
    evidence = (
        f"The critical path takes {ns_text(length)}, {length / run.makespan:.0%} of the run, "
        f"through {counted(len(path), 'task')}: mostly {phrase}. "
        + (crossing if len(crossings) else "")
        + f"On average the graph has work for {parallelism:.1f} workers, of {len(run.workers)}."
    )
    remedy = "Split the tasks on the critical path into smaller ones, or make them faster."
    if run.is_native:
        remedy += (
            " If they all update one array, give each a part of it, or use sl.Reduce for a sum."
        )
    if transit >= NOTABLE * run.makespan:
        remedy += " Give tasks that follow each other on it the same owner."
    if length + transit < 0.75 * run.makespan:
        remedy += " A higher priority would start them sooner."
    facts = {"tasks": names, "length": len(path), "parallelism": parallelism}
    title = "A serial chain keeps workers waiting"
    return Finding("serial_chain", title, evidence, remedy, cost / 1e9, facts)


def _longest_commuting(analysis: Analysis) -> Ints:
    """Commuting updates of one region have no edges, and still run one at a time."""
    run, accesses = analysis.run, analysis.run.trace.accesses
    accesses = known(accesses.filter(matching(accesses, "mode", "commute")), "task", "region")
    ranks = numbers(accesses["rank"])
    rows = run.row_of(ranks, numbers(accesses["task"]))
    regions = number_keys(ranks, numbers(accesses["region"]))[rows >= 0]
    rows = rows[rows >= 0]
    if len(rows):
        rows = np.unique(rows[regions == np.bincount(regions, analysis.work[rows]).argmax()])
    return rows


def _commuting(analysis: Analysis, rows: Ints) -> Finding:
    total = int(analysis.work[rows].sum())
    names, phrase = heaviest_names(analysis.run, rows, analysis.work[rows])
    return Finding(
        "serial_chain",
        "Commuting updates form a serial chain",
        f"{counted(len(rows), 'task')} take turns to update the same data, for "
        f"{ns_text(total)} in all: mostly {phrase}.",
        remedies.remedy(analysis.run, "commuting"),
        (total - analysis.lower_bound) / 1e9,
        {"tasks": names, "length": len(rows)},
    )


def idle_workers(analysis: Analysis, explained: float) -> Finding | None:
    """Among unlike workers, leaving a slow one idle may be right, so only like ones count."""
    run = analysis.run
    cost = analysis.cost("placement") - explained
    if len(run.kinds) > 1 or cost < 1.5 * NOTABLE * run.makespan:
        return None
    idle = analysis.parts["placement"]
    worst = int(idle.argmax())
    choice = remedies.remedy(run, "stealing")
    return Finding(
        "idle_workers",
        "Workers stood idle while tasks were ready",
        f"Ready tasks waited for a busy worker while others had nothing to do: "
        f"{run.workers[worst].name} for {ns_text(idle[worst])}.",
        f"Try {choice}, which lets idle workers take them, and check that each has a core.",
        cost / 1e9,
        {"worker": run.workers[worst].name, "idle_s": idle[worst] / 1e9},
    )


def shared_state(analysis: Analysis) -> Finding | None:
    """Compares the critical path with that of the same graph without writes that no mode shows."""
    run = analysis.run
    if not run.is_native or len(run.workers) < 2 or not analysis.critical_path:
        return None
    if analysis.critical_path - analysis.work_bound < NOTABLE * run.makespan:
        return None
    if not (shared := _most_shared(analysis)):
        return None
    freed = find_order(run, analysis.work, without="undeclared")
    if isinstance(freed, str):
        return None
    shorter = int(analysis.work[freed.path].sum())
    cost = analysis.critical_path - max(shorter, analysis.work_bound)
    if cost < NOTABLE * run.makespan:
        return None
    name, rows = shared
    names, phrase = heaviest_names(run, rows, analysis.work[rows])
    is_random = name.startswith("random generator")
    verb = "draw from" if is_random else "change"
    evidence = (
        f"{counted(len(rows), 'task')} on the critical path {verb}"
        f" the {short(name)}, so they run one at a time: mostly {phrase}. Without that order, the "
        f"path would take {ns_text(shorter)} in place of {ns_text(analysis.critical_path)}."
    )
    title = f"A shared {'random generator' if is_random else 'variable'} serialises the run"
    facts = {"tasks": names, "length": len(rows), "shared": name}
    remedy = _SPAWN if is_random else _OPAQUE
    return Finding("shared_state", title, evidence, remedy, cost / 1e9, facts)


def _most_shared(analysis: Analysis) -> tuple[str, Ints] | None:
    """The named region on which the critical path spends most time, and its tasks there."""
    run = analysis.run
    data = known(run.trace.data, "region", "name")
    if not len(data):
        return None
    accesses = known(run.trace.accesses, "task", "region")
    ranks, regions = numbers(accesses["rank"]), numbers(accesses["region"])
    rows = run.row_of(ranks, numbers(accesses["task"]))
    writes = np.isin(rows, analysis.path) & ~matching(accesses, "mode", "in")
    named = numbers(data["rank"]), numbers(data["region"])
    used, rows = find_rows(named, (ranks[writes], regions[writes])), rows[writes]
    totals = np.bincount(used[used >= 0], analysis.work[rows[used >= 0]])
    if not totals.any():
        return None
    best = int(totals.argmax())
    return data["name"][best].as_py(), np.unique(rows[used == best])
