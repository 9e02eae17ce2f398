"""Simulations of tasks that take turns with the GIL."""

import numpy as np
import pytest
from outside import needs_gil
from planted_traces import Plan

import starloom as sl
from starloom.models import Store
from starloom.replay.simulate import replay
from starloom.trace.recording import layout

SERIAL = layout.NEEDS_GIL | layout.SERIAL


def declare_ways(plan, count=1):
    call = {"arrays": [], "scalars": [], "terms": []}
    for entry in range(count):
        way = {
            "profile": entry,
            "kind": "cpu",
            "hardware": 0,
            "seconds": None,
            "implementation": "",
        }
        plan.writer.declare("way", id=entry, **way, **call)


def seconds(folder, **options):
    return replay(folder, **options).stats.makespan_s


@pytest.mark.parametrize("cpus", [1, 2, 16])
def test_serial_tasks_and_the_program_add_up(tmp_path, cpus):
    with Plan(tmp_path) as plan:
        for _ in range(20):
            for _ in range(5):
                plan.clock += 0.1
                plan.free[0] = max(plan.free[0], plan.clock + 0.4)  # they start after the batch
                plan.task("body", 0.2, worker=0, delay=0, flags=SERIAL)
            plan.clock = plan.free[0]  # the program has run them itself, and records no wait
        declare_ways(plan)
    assert seconds(tmp_path, cpus=cpus) == pytest.approx(20 * 5 * 0.3e-3, rel=0.02)


@pytest.mark.parametrize(("cpu_s", "gain"), [(0.05, 1), (0.1, 4)], ids=["fighting", "parallel"])
def test_more_workers_help_only_bodies_that_ran_in_parallel(tmp_path, cpu_s, gain):
    with Plan(tmp_path) as plan:
        for _ in range(8):
            plan.task("body", 100, cpu_s=cpu_s, sleeps=11, flags=layout.NEEDS_GIL)
        declare_ways(plan)
    assert seconds(tmp_path) == pytest.approx(0.4, rel=0.01)
    assert seconds(tmp_path, cpus=8) == pytest.approx(0.4 / gain, rel=0.01)
    notes = replay(tmp_path, scheduler="ws").notes
    assert any("would fight" in note for note in notes) == (gain == 1)


def test_other_tasks_overlap_serial_ones_also_in_a_replay_of_the_replay(tmp_path):
    run, again = tmp_path / "run", tmp_path / "again"
    with Plan(run) as plan:
        for _ in range(4):
            plan.task("sort", 10, worker=1, cpu_s=0.01, sleeps=1, flags=layout.NEEDS_GIL)
        for _ in range(20):
            plan.task("body", 1, worker=0, flags=SERIAL)
        declare_ways(plan, 2)
    predicted = seconds(run, cpus=8, trace=again)
    assert predicted == pytest.approx(0.02, rel=0.02)
    assert seconds(again) == pytest.approx(predicted, rel=1e-3)
    assert sl.trace.explain(again).findings[0].kind == "gil"


@needs_gil
def test_the_local_machine_knows_which_calls_were_serial(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))

    @sl.task
    def bump(x: sl.InOut):
        x += 1

    def makespan(cpus, **options):
        with sl.Runtime(cpus, 0, 0, **options) as rt:
            for row in np.zeros((2000, 8)):
                bump(row)
        return rt.stats().makespan_s

    makespan(2)
    machine = sl.Machine.local(2, 0, 0)
    assert makespan(8, simulate=machine) == makespan(1, simulate=machine)
    other = {"simulate": machine, "scheduler": "ws"}
    assert makespan(8, **other) == pytest.approx(makespan(1, **other) / 8)

    store = Store()
    ((key, *_),) = store.models()
    store.delete([key])
    assert not store.entries(type(key)(**vars(key) | {"quantity": "serial"}))
