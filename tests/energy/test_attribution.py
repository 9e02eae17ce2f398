"""The regression, on simulated runs whose true energy is known."""

import numpy as np
import pytest

from starloom import energy
from starloom.energy import busy_times
from starloom.energy.attribution import solve
from starloom.energy.updates import Update, UpdateDetector

WATTS, IDLE_W = {"gemm": 60.0, "copy": 25.0, "scan": 10.0}, 40.0


def schedule(rng, seconds, pause_s=0.0005, workers=2, kinds=tuple(WATTS)):
    """Tasks of about 1 ms in a random order."""
    tasks = []
    for _ in range(workers):
        count = int(seconds / (0.001 + pause_s) * 1.2)
        lengths = rng.uniform(0.0008, 0.0012, count)
        ends = 0.01 + np.cumsum(lengths + rng.exponential(pause_s, count))
        rows = zip(rng.choice(kinds, count).tolist(), ends - lengths, ends, strict=True)
        tasks += [row for row in rows if row[2] < seconds - 0.01]
    return tasks


def truth(tasks, watts=WATTS):
    """The joules used by each of some times."""
    steps = sorted(
        [(0, IDLE_W), *((t, s * watts[k]) for k, a, b in tasks for t, s in [(a, 1), (b, -1)])]
    )
    times, changes = np.transpose([*steps, (1e6, 0)])
    joules = np.append(0, np.cumsum(np.cumsum(changes)[:-1] * np.diff(times)))
    return lambda at: np.interp(at, times, joules)


def readings(tasks, seconds, every_s=0.003, watts=WATTS, noise=None):
    times = np.arange(0, seconds + every_s, every_s)
    ticks = np.floor((times + 0.037) / 0.1).astype(int)
    shown = truth(tasks, watts)(np.arange(ticks[-1] + 1) * 0.1 - 0.037)
    if noise is not None:
        shown += np.cumsum(noise.normal(0, 0.1, len(shown)))
    return np.column_stack([times, shown[ticks]])


def assert_adds_up(found):
    parts = [task.total_j or 0 for task in found.tasks.values()] + [s.joules for s in found.shared]
    assert sum(parts) + (found.idle_j or 0) + found.unexplained_j == pytest.approx(found.total_j)


@pytest.mark.parametrize("seed", range(3))
def test_1_ms_tasks_under_a_100_ms_meter(seed):
    tasks = schedule(np.random.default_rng(seed), 20)
    found = energy.attribute(readings(tasks, 20), tasks)
    for kind, watts in WATTS.items():
        assert found.tasks[kind].joules == pytest.approx(watts * 0.001, rel=0.1)
        assert found.tasks[kind].count == sum(task[0] == kind for task in tasks)
    assert found.idle_w == pytest.approx(IDLE_W, rel=0.1)
    assert abs(found.unexplained_j) < 0.02 * found.total_j
    assert_adds_up(found)


def test_the_intervals_hold_the_truth_under_noise():
    hits = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        tasks = schedule(rng, 5)
        found = energy.attribute(readings(tasks, 5, noise=rng), tasks)
        for kind, task in found.tasks.items():
            low, high = task.interval_j
            hits.append(low <= WATTS[kind] * task.seconds / task.count <= high)
            assert high - low < 0.06
    assert np.mean(hits) >= 0.9


@pytest.mark.parametrize("stated_s", [0.001, 0.1, 0.5])
def test_a_slow_meters_updates_are_dated_with_few_readings(stated_s):
    rng, updates, now, errors, reads = (
        np.random.default_rng(0),
        UpdateDetector(stated_s),
        0.0,
        [],
        0,
    )
    while now < 20:
        reads += 1
        if (update := updates.see(now, now, now // 0.1)) and now > 2:
            errors.append(update.time_s - update.joules * 0.1)
        now += updates.delay_s(now) + rng.exponential(0.0003)
    assert len(errors) >= 178
    assert np.percentile(np.abs(errors), 95) < 0.005
    assert reads / 20 < 50


def test_a_fast_meter_is_read_twenty_times_a_second():
    updates, now = UpdateDetector(0.1), 0.0
    for _ in range(50):
        update = updates.see(now, now, now)
        now += updates.delay_s(now)
    assert updates.delay_s(now) == 0.05
    assert update.uncertainty_s < 0.04


def test_tasks_that_always_run_together_are_reported_so():
    alone = schedule(np.random.default_rng(0), 10, kinds=("gemm", "scan"))
    tasks = alone + [("copy", a, b) for kind, a, b in alone if kind == "scan"]
    found = energy.attribute(readings(tasks, 10), tasks)
    (group,) = found.shared
    assert (sorted(group.kinds), group.with_idle) == (["copy", "scan"], False)
    assert group.joules == pytest.approx(35 * found.tasks["scan"].seconds, rel=0.1)
    assert found.tasks["scan"].joules is None
    assert "told apart from copy" in found.tasks["scan"].why
    assert found.tasks["gemm"].joules == pytest.approx(0.06, rel=0.1)
    assert_adds_up(found)


def test_a_device_that_is_never_idle_needs_its_idle_power():
    tasks = schedule(np.random.default_rng(0), 10, pause_s=1e-6)
    found = energy.attribute(readings(tasks, 10), tasks)
    assert (found.idle_w, [s.with_idle for s in found.shared]) == (None, [True])
    assert [task.joules for task in found.tasks.values()] == [None] * 3
    assert_adds_up(found)
    helped = energy.attribute(readings(tasks, 10), tasks, idle_w=IDLE_W)
    assert helped.tasks["copy"].joules == pytest.approx(0.025, rel=0.1)
    assert_adds_up(helped)


@pytest.mark.parametrize("seconds", [0.05, 0.5])
def test_a_short_run_explains_nothing(seconds):
    tasks = schedule(np.random.default_rng(0), seconds)
    found = energy.attribute(readings(tasks, seconds), tasks)
    assert {task.why for task in found.tasks.values()} == {"the run was too short for the meter"}
    assert found.unexplained_j == found.total_j


@pytest.mark.thorough
def test_a_long_run_is_kept_in_bounded_memory_and_late_tasks_are_placed():
    rng, busy = np.random.default_rng(0), busy_times.BusyTimes()
    edges = np.arange(10_000) * 0.1
    short = [("copy", t, t + rng.uniform(0, 0.1)) for t in edges[:-1]]
    used = truth([*short, ("gemm", 100, 700)])(edges)
    for time_s, joules, (kind, start, end) in zip(edges, used, short, strict=False):
        busy.add_update(Update(time_s, 0.001, joules))
        busy.add_tasks([kind], np.array([0]), np.array([start]), np.array([end]))
        if round(time_s * 10) % 50 == 0:
            busy.settle(time_s)
        assert len(busy.edges) <= busy_times.MAX_WINDOWS
    busy.add_tasks(["gemm"], np.array([0]), np.array([100.0]), np.array([700.0]))
    found = solve(busy, edges[-1], used[-1], None)
    assert found.tasks["gemm"].joules == pytest.approx(600 * 60)
    assert found.tasks["copy"].total_j == pytest.approx(25 * sum(b - a for _, a, b in short))


def test_kinds_beyond_the_limit_are_pooled():
    tasks = [(i, i * 0.01, i * 0.01 + 0.005) for i in range(500)]
    found = energy.attribute(readings(tasks, 6, watts=[30] * 500), tasks)
    assert len(found.tasks) == busy_times.MAX_KINDS + 1
    assert found.tasks[busy_times.OTHERS].count == 500 - busy_times.MAX_KINDS
    assert_adds_up(found)


@pytest.mark.parametrize(
    ("table", "tasks", "message"),
    [
        ([], [], "two or more rows"),
        ([(0, 0), (1, np.nan)], [], "finite"),
        ([(0, 5), (1, 4)], [], "reading 1 goes back"),
        ([(0, 0), (1, 4)], [("a", 0, 1), ("a", 0.5, 0.4)], "task 1"),
        ([(0, 0), (1, 4)], [("a", 5e8, 6e8)], "outside the readings"),
    ],
)
def test_bad_input(table, tasks, message):
    with pytest.raises(ValueError, match=message):
        energy.attribute(table, tasks)
