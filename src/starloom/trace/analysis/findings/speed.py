"""Findings on tasks that took longer than their peers, or than predicted."""

from dataclasses import dataclass

import numpy as np

from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.findings.remedies import remedy
from starloom.trace.analysis.gil import switch_interval
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.arrays import Ints, number_keys, quantiles
from starloom.trace.text import counted, ns_text, seconds, short

_SLOWER = 1.75  # cores of a healthy machine differ by half when their neighbours are busy
_WRONG = 2.0
_ENOUGH_TASKS = 4


@dataclass(frozen=True)
class _Straggler:
    unit: int
    slowdown: float
    rows: Ints
    excess: float  # nanoseconds, beyond what its peers would have taken


def _slowest(analysis: Analysis, unit: Ints, eligible: Ints) -> _Straggler | None:
    """The worker or rank that lost most time by running the same tasks more slowly than others."""
    run, units = analysis.run, int(unit.max()) + 1
    rows = eligible[analysis.work[eligible] > 0]
    if units < 2 or not len(rows):
        return None
    variant, unit, work = run.variant[rows], unit[rows], analysis.work[rows]
    cell = number_keys(variant, unit)
    cells, variants = int(cell.max()) + 1, int(variant.max()) + 1
    variant_of_cell = np.zeros(cells, np.int64)
    variant_of_cell[cell] = variant
    (medians,) = quantiles(cell, work, cells, 0.5)
    (usual,) = quantiles(variant_of_cell, medians, variants, 0.5)
    shared = np.bincount(variant_of_cell)[variant] > 1
    rows, variant, unit, work = rows[shared], variant[shared], unit[shared], work[shared]
    ratio = work / usual[variant]
    lower, middle = quantiles(unit, ratio, units, 0.25, 0.5)
    excess = np.bincount(unit, work - usual[variant], units)
    suspects = (middle >= _SLOWER) & (np.bincount(unit, minlength=units) >= _ENOUGH_TASKS)
    for suspect in sorted(np.flatnonzero(suspects), key=lambda u: -excess[u])[:8]:
        mine = unit == suspect
        peers = ratio[~mine & np.isin(variant, variant[mine])]
        # Tasks whose time depends on their data vary on every worker, so the ranges overlap.
        if len(peers) >= _ENOUGH_TASKS and lower[suspect] > 1.1 * np.quantile(peers, 0.8):
            return _Straggler(int(suspect), float(middle[suspect]), rows[mine], excess[suspect])
    return None


def slowdown_of(analysis: Analysis, worker: int) -> float | None:
    """How many times as long this worker took for the same tasks, if it stands out."""
    slow = _slowest(analysis, analysis.run.worker, np.arange(len(analysis.run)))
    return slow.slowdown if slow and slow.unit == worker else None


def _comparison(analysis: Analysis, slow: _Straggler, peers: str) -> str:
    _, phrase = heaviest_names(analysis.run, slow.rows, analysis.work[slow.rows])
    return (
        f"It took {slow.slowdown:.1f} times as long as other {peers} for the same tasks, at the "
        f"median of {counted(len(slow.rows), 'task')}: mostly {phrase}."
    )


def straggling_rank(analysis: Analysis) -> Finding | None:
    run = analysis.run
    if len(run.ranks) < 2:
        return None
    of_worker = np.searchsorted(run.ranks, [worker.rank for worker in run.workers])
    power = np.bincount(of_worker, analysis.weights)
    load = np.bincount(of_worker, analysis.weights * analysis.parts["computing"]) / power
    unit, level = of_worker[run.worker], float(load @ power)
    slow = _slowest(analysis, unit, np.arange(len(run)))
    if slow:
        own = slow.excess / max(analysis.work[unit == slow.unit].sum(), 1) * load[slow.unit]
        if own >= NOTABLE * run.makespan:
            rank = run.ranks[slow.unit]
            return Finding(
                "straggling_rank",
                f"Rank {rank} is a straggler",
                _comparison(analysis, slow, "ranks"),
                "Check its node for other jobs, throttling, or ranks bound to the same cores. "
                "If it is simply slower, give it less of the data.",
                own / 1e9,
                {"rank": rank, "slowdown": slow.slowdown},
            )
    worst = int(load.argmax())
    if load[worst] - level < NOTABLE * run.makespan:
        return None
    rank = run.ranks[worst]
    return Finding(
        "straggling_rank",
        f"Rank {rank} straggles with more than its share of the work",
        f"Its workers computed for {ns_text(load[worst])} each, and the average is "
        f"{ns_text(level)}. It ran {int((unit == worst).sum()):,} of "
        f"{counted(len(run), 'task')}.",
        remedy(run, "uneven_ranks"),
        (load[worst] - level) / 1e9,
        {"rank": rank, "load": load[worst] / level},
    )


def straggling_worker(analysis: Analysis, slow_rank: Finding | None) -> Finding | None:
    run = analysis.run
    blamed = [slow_rank.facts["rank"]] if slow_rank and "slowdown" in slow_rank.facts else []
    slow = _slowest(analysis, run.worker, np.flatnonzero(~np.isin(run.rank, blamed)))
    if not slow or slow.excess < 1.5 * NOTABLE * run.makespan:
        return None
    name = run.workers[slow.unit].name
    on_path = analysis.work[np.intersect1d(analysis.path, slow.rows)].sum() * (
        1 - 1 / slow.slowdown
    )
    # Its own share of the machine is lost, and more if the others had to wait for it.
    cost = max(slow.excess * analysis.weights[slow.unit], min(on_path, analysis.cost("serial")))
    return Finding(
        "straggling_worker",
        f"Worker {short(name)} is a straggler",
        _comparison(analysis, slow, "workers"),
        "Check whether it shares a core, is throttled, or is far from its memory. "
        "If it is simply slower, leave it out.",
        cost / 1e9,
        {"worker": name, "slowdown": slow.slowdown},
    )


def slow_device(analysis: Analysis) -> Finding | None:
    """A slow worker's help is welcome, unless faster ones end up waiting for it."""
    run, path = analysis.run, analysis.path
    if len(run.kinds) < 2 or not len(path):
        return None
    means = analysis.jobs_by_kind[1][run.job[path]]
    usual = means[np.arange(len(path)), run.kind[path]]
    means = np.where(means > 0, means, np.inf)
    saving = np.where(usual > _WRONG * means.min(axis=1), usual - means.min(axis=1), 0)
    cost = min(saving.sum(), analysis.cost("serial"))
    if cost < 1.5 * NOTABLE * run.makespan:
        return None
    worst, misplaced = int(saving.argmax()), int(np.count_nonzero(saving))
    here, there = run.kinds[run.kind[path[worst]]], run.kinds[means[worst].argmin()]
    name = run.names[run.name[path[worst]]]
    return Finding(
        "slow_device",
        "Fast workers wait for tasks on slow ones",
        f"On the critical path, {counted(misplaced, 'task')} ran on a slower "
        f"kind of worker than need be. {short(name)} takes {ns_text(usual[worst])} on "
        f"{short(here)}, and {ns_text(means[worst].min())} on {short(there)}.",
        "Use a scheduler that goes by the models, such as dmdas, once they are calibrated. "
        "Or allow that task only on the faster kind.",
        cost / 1e9,
        {"task": name, "device": here, "faster_device": there},
    )


def wrong_model(analysis: Analysis) -> Finding | None:
    run = analysis.run
    predicted = run.reals("predicted_s") * 1e9
    rows = np.flatnonzero(predicted > 0)
    if not len(rows):
        return None
    predicted, variant = predicted[rows], run.variant[rows]
    # Time lost to the GIL or to other processes says nothing about the model.
    preempted = run.reals("sleeps")[rows] == 0
    own = np.where(preempted, np.fmin(run.reals("cpu_s")[rows] * 1e9, analysis.work[rows]), np.inf)
    least, most = np.minimum(analysis.work[rows], own), run.duration[rows]
    if analysis.cost("gil") >= 0.05 * run.makespan:  # then each sleep may end in a wait for it
        least = least - np.nan_to_num(run.reals("sleeps")[rows]) * switch_interval(run)
    totals = np.bincount(variant)
    wrong = np.zeros(len(rows), bool)
    for off in (least > _WRONG * predicted, most * _WRONG < predicted):
        misses = np.bincount(variant, off)
        wrong |= off & ((misses >= _ENOUGH_TASKS - 1) & (3 * misses >= totals))[variant]
    error = np.abs(most - predicted) * wrong
    if error.sum() < max(0.25 * analysis.work.sum(), NOTABLE * run.makespan):
        return None
    # With one kind of worker no task was misplaced, so none cost more than it took.
    loss = error if len(run.kinds) > 1 else np.minimum(error, most)
    worst = wrong & (variant == np.bincount(variant, error).argmax())
    example = rows[worst][0]
    name, kind = run.names[run.name[example]], run.kinds[run.kind[example]]
    expected, measured = np.median(predicted[worst]) / 1e9, np.median(most[worst]) / 1e9
    others = len(np.unique(variant[wrong])) - 1
    again = remedy(run, "calibrate")
    return Finding(
        "wrong_model",
        f"The model of {short(name)} is wrong",
        f"On {short(kind)} it was predicted to take {seconds(expected)} and took "
        f"{seconds(measured)}, at the median of {counted(int(worst.sum()), 'task')}."
        + (f" So are {counted(others, 'other model')}." if others > 1 else "")
        + (" So is one other model." if others == 1 else ""),
        f"{again} If its time depends on more than the size of its data, give the different "
        "cases different task names.",
        min(loss @ analysis.weights[run.worker[rows]], run.makespan - analysis.work_bound) / 1e9,
        {"task": name, "device": kind, "predicted_s": expected, "measured_s": measured},
    )
