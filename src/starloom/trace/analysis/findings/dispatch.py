"""Findings on how quickly tasks were handed out: their size, the GIL, the submitter."""

from collections.abc import Iterator

import numpy as np

from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.findings.gil_advice import advice
from starloom.trace.analysis.first_calls import first_call_excess
from starloom.trace.analysis.gil import (
    MANY_TASKS,
    SMALL_NS,
    contended_tasks,
    has_several_cpus,
    serial_flags,
)
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.arrays import Flags, Ints, Reals
from starloom.trace.model import known, numbers, texts
from starloom.trace.recording import reader
from starloom.trace.schemas import SUBMITTER
from starloom.trace.text import counted, ns_text, short

_EMPTY_NS = 2000  # a Python body this short does nothing worth running in parallel


def _handling_ns(analysis: Analysis) -> Reals:
    """For each worker, the usual time from being able to start a task to starting it."""
    run = analysis.run
    usual = np.zeros(len(run.workers))
    for worker, rows in enumerate(run.rows_of_worker):
        if len(rows) >= MANY_TASKS // 5:
            rows = rows[run.start[rows].argsort(kind="stable")]
            able = np.maximum(run.end[rows[:-1]], analysis.breakdown.runnable[rows[1:]])
            gap = np.median(np.maximum(run.start[rows[1:]] - able, 0))
            usual[worker] = min(gap, analysis.parts["overhead"][worker] / len(rows))
    return usual


def small_tasks(analysis: Analysis, explained: float) -> Finding | None:
    run = analysis.run
    limit = np.maximum(SMALL_NS, 3 * _handling_ns(analysis)).astype(np.int64)[run.worker]
    small = run.duration < limit
    count = int(small.sum())
    if count < MANY_TASKS:
        return None
    # The stretches in which small tasks follow each other, less what was computed in them.
    dense = Spans.of(np.maximum(run.start - limit, 0)[small], run.end[small])
    computed = float(
        dense.within(run.start, run.start + analysis.work) @ analysis.weights[run.worker]
    )
    # They may also run in bursts, between which the program submits them or the GIL changes hands.
    call = float(np.median(np.diff(np.sort(run.submitted[small]))))
    symptoms = sum(map(analysis.cost, ("submitter", "gil", "overhead", "placement")))
    handling = min(count * min(10 * call, SMALL_NS) / len(run.ranks), symptoms)
    cost = min(max(dense.total - computed, handling), run.makespan - analysis.lower_bound)
    cost -= explained
    # Pauses of any cause dilute the cost, so less is asked of a run of nothing but tiny tasks.
    median = float(np.median(run.duration[small]))
    only_these = count >= 0.99 * len(run) and median / 5 < call < SMALL_NS
    if cost < (0.5 if only_these and not explained else 2) * NOTABLE * run.makespan:
        return None
    names, phrase = heaviest_names(run, small, np.ones(count))
    return Finding(
        "small_tasks",
        "Tasks are too small",
        f"{count:,} of {counted(len(run), 'task')} are tiny, with a median of "
        f"{ns_text(median)}: mostly {phrase}. Together they are only "
        f"{ns_text(analysis.work[small].sum())} of work, so most of their time goes to "
        "submitting and starting them.",
        "Give each task more work, with larger tiles or a loop inside the body. "
        "Aim for a millisecond or more.",
        cost / 1e9,
        {"tasks": names, "count": count, "median_s": median / 1e9},
    )


def first_calls(analysis: Analysis) -> Finding | None:
    run = analysis.run
    excess = first_call_excess(run)
    cost = min(excess.sum() / len(run.workers), run.occupied(excess > 0).total)
    if cost < NOTABLE * run.makespan:
        return None
    names, phrase = heaviest_names(run, excess > 0, excess[excess > 0])
    return Finding(
        "first_calls",
        "The first calls are slow",
        f"The first call of a task on a worker took up to {ns_text(excess.max())} longer than "
        f"the later ones: mostly {phrase}.",
        "The body may import or compile something when it first runs. Call it once on a small "
        "input beforehand. In a longer run this cost does not grow.",
        cost / 1e9,
        {"tasks": names},
    )


def gil_contention(analysis: Analysis) -> Finding | None:
    """For tasks that ran one at a time. `gil` is for those that still gained from more workers."""
    run = analysis.run
    rows = contended_tasks(run, analysis.gil_inside)
    if not (rows.any() and has_several_cpus(run)) or np.median(run.duration[rows]) < _EMPTY_NS:
        return None
    count, bodies = int(rows.sum()), run.occupied(rows)
    computed = bodies.within(run.start, run.start + analysis.work) @ analysis.weights[run.worker]
    # Submitting and starting a task need the GIL too, so that time adds to the bodies'.
    between = min(run.makespan - run.occupied(run.duration > 0).total, count * SMALL_NS)
    cost = bodies.total - float(computed) + between
    cost = max(cost, analysis.cost("gil") - analysis.cost("gil_of_program"))
    cost = min(cost, run.makespan - analysis.lower_bound)
    if cost < NOTABLE * run.makespan:
        return None
    names, phrase = heaviest_names(run, rows, run.duration[rows])
    serial = int(serial_flags(run)[rows].sum())
    how = (
        "would only fight for the GIL, so the runtime ran them one at a time"
        if 2 * serial > count
        else "took turns with the GIL, and gained little or nothing from running together"
    )
    work = int(analysis.work[rows].sum())
    evidence = f"{counted(count, 'task')} {how}: mostly {phrase}. They are {ns_text(work)} of work."
    if between >= 0.05 * run.makespan:
        evidence += f" Submitting and starting them need the GIL too, and added {ns_text(between)}."
    remedy, facts = advice(analysis, _heaviest_variant(run, rows, run.duration))
    if analysis.critical_path and analysis.work.sum() < 1.5 * analysis.critical_path:
        remedy += " These tasks also form a chain, so split each step into several."
    facts |= {"tasks": names, "count": count, "serial": serial, "waited_s": _waited(analysis) / 1e9}
    return Finding("gil", "Tasks contend for the GIL", evidence, remedy, cost / 1e9, facts)


def _waited(analysis: Analysis) -> float:
    return float(analysis.parts["gil"].sum())


def _heaviest_variant(run: Run, chosen: Flags, weights: Ints | Reals) -> Ints:
    totals = np.bincount(run.variant, weights * chosen)
    return np.flatnonzero(run.variant == totals.argmax())


def gil(analysis: Analysis, explained: float) -> Finding | None:
    run = analysis.run
    cost = analysis.cost("gil") - analysis.cost("gil_of_program") - explained
    if cost < NOTABLE * run.makespan:
        return None
    python = numbers(run.tasks["interpreted"], True)
    held = analysis.gil_inside.astype(float)  # bodies that share the GIL hold each other up alike
    for rank, workers in run.workers_of_rank().items():
        rows = run.rows_of(workers)
        held[rows] += analysis.breakdown.waits_for_gil[rank].within(run.start[rows], run.end[rows])
    names, phrase = heaviest_names(run, python, held[python])
    waited = _waited(analysis)
    remedy, facts = advice(analysis, _heaviest_variant(run, python, held))
    return Finding(
        "gil",
        "Task bodies hold the GIL",
        f"Workers waited {ns_text(waited)} for the GIL, "
        f"{waited / run.makespan / len(run.workers):.0%} of their time, while others ran "
        f"{phrase}. Bodies that hold it run one at a time.",
        remedy,
        cost / 1e9,
        {"tasks": names, "waited_s": waited / 1e9, **facts},
    )


def submitter(analysis: Analysis, explained: float, explained_waits: float) -> Iterator[Finding]:
    run = analysis.run
    held, waits = analysis.cost("held_back"), analysis.cost("program_waits")
    slow = analysis.cost("submitter") - held - waits + analysis.cost("gil_of_program")
    waits -= explained_waits
    if (cost := slow - explained) >= NOTABLE * run.makespan:
        yield _slow_submitter(analysis, cost)
    if waits >= NOTABLE * run.makespan:
        count, total = _stops(run, reader.PROGRAM_WAIT)
        names, phrase = _late_tasks(run)
        yield Finding(
            "early_wait",
            "The program waits before it submits more",
            f"The program stopped {counted(count, 'time')} in result(), wait(), drain() or "
            f"acquire(), for {ns_text(total)}, while workers were idle and later tasks could "
            f"have run. The longest pauses came before {phrase}.",
            "Submit all the tasks first and collect results afterwards. "
            "Pass a future to the next task in place of its result().",
            waits / 1e9,
            {"tasks": names, "waits": count, "waited_s": total / 1e9},
        )
    if held - explained >= NOTABLE * run.makespan:
        count, total = _stops(run, reader.HELD_BACK)
        yield Finding(
            "window",
            "The program could not run far enough ahead",
            f"The bound on pending tasks or their memory held the program back "
            f"{counted(count, 'time')}, for {ns_text(total)}, while workers were idle and "
            "later tasks could have run.",
            "Raise Runtime(window=), or interleave independent tasks in the program.",
            (held - explained) / 1e9,
            {"waits": count, "waited_s": total / 1e9},
        )


def _stops(run: Run, state: str) -> tuple[int, int]:
    """How often and how long the program was in a state before its last submission."""
    submitting = Spans.of([0], [run.submitted.max()])
    stops = [s & submitting for (_, who), s in run.in_state(state).items() if who == SUBMITTER]
    return sum(map(len, stops)), sum(spans.total for spans in stops)


def _late_tasks(run: Run) -> tuple[list[str], str]:
    order = np.lexsort((run.submitted, run.rank))
    pauses = np.maximum(np.diff(run.submitted[order]), 0)
    return heaviest_names(run, order[1:], pauses)


def _slow_submitter(analysis: Analysis, cost: float) -> Finding:
    run = analysis.run
    names, phrase = _late_tasks(run)
    interval = int(run.submitted.max()) * len(run.ranks) / max(len(run) - len(run.ranks), 1)
    service = float(analysis.work.mean()) * len(run.ranks) / len(run.workers)
    evidence = (
        f"A task was submitted every {ns_text(interval)} on average, and the workers can finish "
        f"one every {ns_text(service)}. The longest pauses came before {phrase}."
    )
    region = _region_of_pauses(run)
    if region is not None:
        evidence += f" Most of the idle time is in the region {short(region)}."
    if analysis.cost("gil_of_program") >= 0.05 * run.makespan:
        evidence += " The program also held the GIL while tasks waited to start."
    remedy = "Move the work between the calls into tasks, or do it before the first call."
    facts = {"tasks": names, "interval_s": interval / 1e9, "region": region}
    return Finding(
        "slow_submitter", "The submitter is too slow", evidence, remedy, cost / 1e9, facts
    )


def _region_of_pauses(run: Run) -> str | None:
    """The narrowest marked region that holds most of the time in which no task ran."""
    marks = known(run.trace.marks, "start", "end")
    idle = Spans.of([0], [run.makespan]) - Spans.of(run.start, run.end)
    if not (len(marks) and idle):
        return None
    codes, names = texts(marks, "name")
    starts, ends = run.spans(marks)
    inside = np.bincount(codes, idle.within(starts, ends), len(names))
    chosen = []
    for code in np.flatnonzero(inside >= 0.5 * idle.total):
        spans = Spans.of(starts[codes == code], ends[codes == code])  # they may nest
        around_everything = len(spans) == 1 and spans.total >= 0.98 * run.makespan
        if (spans & idle).total >= 0.5 * idle.total and not around_everything:
            chosen.append((spans.total, names[code]))
    return min(chosen)[1] if chosen else None


def overhead(analysis: Analysis, explained: float) -> Finding | None:
    run = analysis.run
    cost = analysis.cost("overhead") - explained
    if cost < 2 * NOTABLE * run.makespan or len(run) < MANY_TASKS // 5:
        return None
    each = analysis.parts["overhead"].sum() / len(run)
    remedy = (
        "Check that each worker has a core to itself and that nothing else is running. "
        + ("The first use of a device also compiles its kernels. " if run.is_native else "")
        + "Larger tasks make the delay matter less."
    )
    return Finding(
        "overhead",
        "Ready tasks were slow to start",
        f"Workers spent {ns_text(each)} per task between being able to start it and starting "
        f"it, and a task takes {ns_text(analysis.work.mean())} on average.",
        remedy,
        cost / 1e9,
        {"per_task_s": each / 1e9},
    )
