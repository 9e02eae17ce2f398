"""How long Python bodies stood still for the GIL after they had started.

Nothing can record that directly, so it is inferred from the thread's CPU time and from how often
it went to sleep. A thread that waits for the GIL wakes once per switch interval. One that is
preempted does not sleep at all, and one in `time.sleep` or I/O sleeps once, for any time.
"""

import numpy as np

from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Rate
from starloom.trace.arrays import Ints, Reals, quantiles
from starloom.trace.model import numbers

SMALL_NS = 50_000  # tens of times what a task costs to submit and run
MANY_TASKS = 50
_MANY_SLEEPS = 4


def switch_interval(run: Run) -> float:
    return 1e9 * float(run.trace.metadata.extra.get("switch_interval_s") or 0.005)


def gil_inside_bodies(run: Run) -> Ints:
    blocked = np.zeros(len(run), np.int64)
    python = numbers(run.tasks["interpreted"], False) & (run.duration > 0)
    facts = run.trace.metadata
    if facts.simulated or not (python.any() and facts.extra.get("gil_enabled", True)):
        return blocked
    cpu, sleeps = run.reals("cpu_s") * 1e9, run.reals("sleeps")
    for members in run.workers_of_rank().values():
        workers = [w for w in members if run.workers[w].kind == "cpu"]
        if len(workers) < 2:
            continue
        rows = run.rows_of(workers)
        if not len(rows := rows[python[rows]]):
            continue
        starts, ends = run.start[rows], run.end[rows]
        overlap = (
            Rate.summing(starts, ends, np.ones(len(rows))).over(starts, ends) - run.duration[rows]
        )
        blocked[rows] = np.maximum(
            _by_thread_times(run, rows, overlap, cpu[rows], sleeps[rows]),
            np.minimum(_excess_of_tiny_bodies(run, rows), overlap),
        ).clip(0)
    return blocked


def _by_thread_times(run: Run, rows: Ints, overlap: Reals, cpu: Reals, sleeps: Reals) -> Reals:
    """`overlap` is how long other Python bodies were under way during each, in all."""
    starts, ends, wall = run.start[rows], run.end[rows], run.duration[rows]
    cpu, switch = np.fmin(cpu, wall), switch_interval(run)
    stopped = wall - cpu
    if not stopped.any():
        return stopped
    others_cpu = Rate.summing(starts, ends, cpu / wall).over(starts, ends) - cpu
    # That is too low a bound when the holder itself was preempted.
    others = np.where(sleeps >= _MANY_SLEEPS, overlap, others_cpu)
    waited = np.fmin(np.minimum(stopped, others), sleeps * 1.25 * switch)
    had_turns = cpu * (wall + overlap) >= 0.05 * wall * wall
    polled = (sleeps >= 2) & (np.abs(stopped - sleeps * switch) <= 0.5 * stopped)
    return np.where(had_turns | polled, waited, 0)


def _excess_of_tiny_bodies(run: Run, rows: Ints) -> Reals:
    """Tiny bodies have no thread times. One that lets the GIL go may take ten times as long to
    get it back as to compute, so the quickest of its kind show what the work is."""
    variant, wall = run.variant[rows], run.duration[rows]
    counts = np.bincount(variant)
    quickest, median = quantiles(variant, wall, len(counts), 0.01, 0.5)
    tiny = (counts >= MANY_TASKS) & (median < SMALL_NS)
    return np.where(tiny[variant], wall - 1.5 * quickest[variant], 0)
