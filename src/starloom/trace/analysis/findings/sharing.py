"""Tasks that run one at a time because of something that no mode shows."""

import numpy as np

from starloom.trace.analysis.findings.base import NOTABLE, Finding, culprits, ours
from starloom.trace.analysis.groups import number_keys
from starloom.trace.analysis.order import find_order
from starloom.trace.analysis.run import known, texts
from starloom.trace.analysis.spans import Ints
from starloom.trace.analysis.study import Study
from starloom.trace.analysis.wording import counted, lasting, short
from starloom.trace.model import numbers

_SPAWN = (
    "Give each task a generator of its own, as from `rng.spawn(n)` on a "
    "`np.random.default_rng(seed)`."
)
_OPAQUE = (
    "Return the value, or pass it as an argument with sl.Reduce or sl.Commute. If it is safe to "
    "share in any order, wrap it in sl.opaque()."
)


def shared_state(study: Study) -> list[Finding]:
    """Compares the critical path with that of the same graph without the undeclared writes."""
    run = study.run
    if not ours(run) or len(run.workers) < 2 or not study.critical_path:
        return []
    if study.critical_path - study.work_bound < NOTABLE * run.makespan:
        return []
    if not (culprit := _most_shared(study)):
        return []
    freed = find_order(run, study.work, without="undeclared")
    if isinstance(freed, str):
        return []
    shorter = int(study.work[freed.path].sum())
    cost = study.critical_path - max(shorter, study.work_bound)
    if cost < NOTABLE * run.makespan:
        return []
    name, rows = culprit
    names, phrase = culprits(run, rows, study.work[rows])
    is_random = name.startswith("random generator")
    verb = "draw from" if is_random else "change"
    evidence = (
        f"{counted(len(rows), 'task')} on the critical path {verb}"
        f" the {short(name)}, so they run one at a time: mostly {phrase}. Without that order, the "
        f"path would take {lasting(shorter)} in place of {lasting(study.critical_path)}."
    )
    title = f"A shared {'random generator' if is_random else 'variable'} serialises the run"
    facts = {"tasks": names, "length": len(rows), "shared": name}
    remedy = _SPAWN if is_random else _OPAQUE
    return [Finding("shared_state", title, evidence, remedy, cost / 1e9, facts)]


def _most_shared(study: Study) -> tuple[str, Ints] | None:
    """The named region on which the critical path spends most time, and its tasks there."""
    run = study.run
    data = known(run.trace.data, "region", "name")
    if not len(data):
        return None
    accesses = known(run.trace.accesses, "task", "region")
    codes, modes = texts(accesses, "mode")
    rows = run.row_of(numbers(accesses["rank"]), numbers(accesses["task"]))
    reads = [code for code, mode in enumerate(modes) if mode == "in"]
    wanted = np.isin(rows, study.path) & ~np.isin(codes, reads)
    accesses, rows = accesses.filter(wanted), rows[wanted]
    keys = number_keys(
        *(np.concatenate([numbers(data[c]), numbers(accesses[c])]) for c in ("rank", "region"))
    )
    named, used = keys[: len(data)], keys[len(data) :]
    totals = np.bincount(used, study.work[rows], int(keys.max()) + 1)[named]
    if not totals.any():
        return None
    best = int(totals.argmax())
    return data["name"][best].as_py(), np.unique(rows[used == named[best]])
