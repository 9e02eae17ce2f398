"""Which Python bodies took turns with the GIL, and how long they stood still for it.

Nothing can record a wait inside a body, so it is inferred from the thread's CPU time and from how
often it went to sleep. A thread that waits for the GIL wakes once per switch interval. One that is
preempted does not sleep at all, and one in `time.sleep` or I/O sleeps once, for any time.
"""

import numpy as np

from starloom.trace.analysis.first_calls import first_call_excess
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Rate, Spans
from starloom.trace.arrays import Flags, Ints, Reals, quantiles
from starloom.trace.model import numbers
from starloom.trace.recording import reader

SMALL_NS = 50_000  # tens of times what a task costs to submit and run
MANY_TASKS = 50
_MANY_SLEEPS = 4
_FIGHTING_SLEEP_NS = 300_000  # bodies that fight for the GIL sleep more often than this
_LEAST_GAIN = 1.4  # of bodies that count as running in parallel


def switch_interval(run: Run) -> float:
    return 1e9 * float(run.trace.metadata.extra.get("switch_interval_s") or 0.005)


def gil_inside_bodies(run: Run) -> Ints:
    blocked = np.zeros(len(run), np.int64)
    python = numbers(run.tasks["interpreted"], False) & (run.duration > 0)
    facts = run.trace.metadata
    if facts.simulated or not (python.any() and facts.extra.get("gil_enabled", True)):
        return blocked
    cpu, sleeps, fights = run.reals("cpu_s") * 1e9, run.reals("sleeps"), sleeps_often(run)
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
            np.minimum(_excess_over_quickest(run, rows, fights[rows]), overlap),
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


def _excess_over_quickest(run: Run, rows: Ints, fights: Flags) -> Reals:
    """Tiny bodies have no thread times, and those that fight spend CPU time on it. Either may take
    ten times as long to get the GIL back as to compute, so the quickest show what the work is."""
    variant, wall = run.variant[rows], run.duration[rows]
    counts = np.bincount(variant)
    quickest, median = quantiles(variant, wall, len(counts), 0.01, 0.5)
    tiny = (counts >= MANY_TASKS) & (median < SMALL_NS)
    excess = wall - 1.5 * quickest[variant]
    return np.where((tiny[variant] | fights) & ~serial_flags(run)[rows], excess, 0)


def serial_flags(run: Run) -> Flags:
    return numbers(run.tasks["serial"], False)


def sleeps_often(run: Run) -> Flags:
    """The tasks whose variant, run in parallel, kept a core busy and yet slept all the time."""
    cpu, sleeps = run.reals("cpu_s") * 1e9, run.reals("sleeps")
    known = np.isfinite(cpu + sleeps) & ~serial_flags(run)
    if not known.any():
        return known
    share = _shares_by_rank(run, numbers(run.tasks["interpreted"], False))
    calls, slept, wall, used, had = (
        _of_variant(run, np.where(known, values, 0))
        for values in (1, sleeps, run.duration, cpu, share)
    )
    return (calls >= 2) & (slept * _FIGHTING_SLEEP_NS > wall) & (used > 0.4 * had)


def contended_tasks(run: Run, inside: Ints) -> Flags:
    """The tasks whose variant in effect ran one at a time, by the runtime's choice or by fighting.

    `inside` is from `gil_inside_bodies`.
    """
    python = numbers(run.tasks["interpreted"], False) & run.kind_is("cpu")
    facts = run.trace.metadata
    if facts.simulated or not (python.any() and facts.extra.get("gil_enabled", True)):
        return serial_flags(run)
    calls = _of_variant(run, np.ones(len(run)))
    serial = 2 * _of_variant(run, serial_flags(run)) > calls
    before = _waits_before_bodies(run)
    usual = first_call_excess(run) == 0
    waited, taken = (_of_variant(run, (each + before) * usual) for each in (inside, run.duration))
    stood = 4 * waited > taken
    # One worker shows no fight, but Python bodies this short seldom gain from a second.
    limit = SMALL_NS if has_several_cpus(run) else 2 * SMALL_NS
    (median,) = quantiles(run.variant, run.duration, int(run.variant.max()) + 1, 0.5)
    short = (median[run.variant] < limit) & (calls >= MANY_TASKS)
    suspects = python & (serial | short | (stood & has_several_cpus(run)))
    work, had = (
        _of_variant(run, values)
        for values in (run.duration - inside, _shares_by_rank(run, suspects))
    )
    return np.asarray(suspects & (serial | (work < _LEAST_GAIN * had)))


def has_several_cpus(run: Run) -> bool:
    return sum(worker.kind == "cpu" for worker in run.workers) > len(run.ranks)


def shares(starts: Ints, ends: Ints, counted: Spans | None = None) -> Reals:
    """The length of each interval, with each `counted` moment divided among all that hold it."""
    held = Rate.summing(starts, ends, np.ones(len(starts)))
    values = 1 / np.maximum(held.values, 1)
    if counted is not None:
        values *= counted.within(held.edges[:-1], held.edges[1:]) / np.diff(held.edges)
    return Rate(held.edges, values).over(starts, ends)


def _shares_by_rank(run: Run, chosen: Flags) -> Reals:
    found = np.zeros(len(run))
    for workers in run.workers_of_rank().values():
        rows = run.rows_of(workers)
        rows = rows[chosen[rows]]
        found[rows] = shares(run.start[rows], run.end[rows])
    return found


def _waits_before_bodies(run: Run) -> Reals:
    waited, waits = np.zeros(len(run)), run.in_state(reader.GIL_WAIT)
    for worker, rows in zip(run.workers, run.rows_of_worker, strict=True):
        rows = rows[run.start[rows].argsort(kind="stable")]
        waited[rows[1:]] = waits.of(worker).within(run.end[rows[:-1]], run.start[rows[1:]])
    return waited


def _of_variant(run: Run, values: Reals | Flags | Ints) -> Reals:
    """For each task, the sum over all of its variant."""
    return np.asarray(np.bincount(run.variant, values)[run.variant], np.float64)
