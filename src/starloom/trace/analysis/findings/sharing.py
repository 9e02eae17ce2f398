"""Tasks that run one at a time because of something that no mode shows."""

import numpy as np

from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.order import find_order
from starloom.trace.arrays import Ints, number_keys
from starloom.trace.model import known, numbers, texts
from starloom.trace.text import counted, ns_text, short

_SPAWN = (
    "Give each task a generator of its own, as from `rng.spawn(n)` on a "
    "`np.random.default_rng(seed)`."
)
_OPAQUE = (
    "Return the value, or pass it as an argument with sl.Reduce or sl.Commute. If it is safe to "
    "share in any order, wrap it in sl.opaque()."
)


def shared_state(analysis: Analysis) -> list[Finding]:
    """Compares the critical path with that of the same graph without the undeclared writes."""
    run = analysis.run
    if not run.is_native or len(run.workers) < 2 or not analysis.critical_path:
        return []
    if analysis.critical_path - analysis.work_bound < NOTABLE * run.makespan:
        return []
    if not (shared := _most_shared(analysis)):
        return []
    freed = find_order(run, analysis.work, without="undeclared")
    if isinstance(freed, str):
        return []
    shorter = int(analysis.work[freed.path].sum())
    cost = analysis.critical_path - max(shorter, analysis.work_bound)
    if cost < NOTABLE * run.makespan:
        return []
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
    return [Finding("shared_state", title, evidence, remedy, cost / 1e9, facts)]


def _most_shared(analysis: Analysis) -> tuple[str, Ints] | None:
    """The named region on which the critical path spends most time, and its tasks there."""
    run = analysis.run
    data = known(run.trace.data, "region", "name")
    if not len(data):
        return None
    accesses = known(run.trace.accesses, "task", "region")
    codes, modes = texts(accesses, "mode")
    rows = run.row_of(numbers(accesses["rank"]), numbers(accesses["task"]))
    reads = [code for code, mode in enumerate(modes) if mode == "in"]
    wanted = np.isin(rows, analysis.path) & ~np.isin(codes, reads)
    accesses, rows = accesses.filter(wanted), rows[wanted]
    keys = number_keys(
        *(np.concatenate([numbers(data[c]), numbers(accesses[c])]) for c in ("rank", "region"))
    )
    named, used = keys[: len(data)], keys[len(data) :]
    totals = np.bincount(used, analysis.work[rows], int(keys.max()) + 1)[named]
    if not totals.any():
        return None
    best = int(totals.argmax())
    return data["name"][best].as_py(), np.unique(rows[used == named[best]])
