"""Generators and variables that serialise a run. The simulator keeps the times exact."""

import time

import numpy as np
import pytest

import starloom as sl


@sl.task(cost=0.01)
def draw(rng, x: sl.InOut = None):
    return rng.random()


def findings(folder, program):
    with sl.Runtime(simulate=sl.Machine(cpus=4), trace=folder):
        program()
    return {finding.kind: finding for finding in sl.trace.explain(folder).findings}


def test_a_shared_generator(tmp_path):
    rng = np.random.default_rng(0)
    found = findings(tmp_path, lambda: [draw(rng, np.zeros(1)) for _ in range(20)])
    assert list(found) == ["shared_state"]
    finding = found["shared_state"]
    assert finding.facts == {"tasks": ["draw"], "length": 20, "shared": "random generator `rng`"}
    assert "rng.spawn(n)" in finding.remedy
    assert finding.cost_s == pytest.approx(0.15, rel=0.05)
    kinds = sl.trace.load(tmp_path).dependencies["kind"].to_pylist()
    assert kinds == ["undeclared"] * 19


def test_the_global_generator(tmp_path):
    noise = sl.task(lambda: np.random.rand(), cost=0.01, name="noise")  # noqa: NPY002
    finding = findings(tmp_path, lambda: [noise() for _ in range(20)])["shared_state"]
    assert "random generator of the process" in finding.evidence


@pytest.mark.parametrize("name", ["log", "sums", "count"])
def test_a_variable_that_the_body_changes(tmp_path, name):
    log, sums, count = [], np.zeros(2), 0

    def increment():
        nonlocal count
        count += 1

    bodies = {"log": lambda: log.append(1), "sums": lambda: sums.fill(1), "count": increment}
    task = sl.task(bodies[name], cost=0.01)
    finding = findings(tmp_path, lambda: [task() for _ in range(20)])["shared_state"]
    assert finding.facts["shared"] == f"closure variable `{name}`"
    assert "sl.opaque" in finding.remedy


def test_spawned_generators_are_not_blamed(tmp_path):
    streams = np.random.default_rng(0).spawn(20)
    assert not findings(tmp_path, lambda: [draw(each) for each in streams])


def test_nor_one_whose_tasks_the_data_orders_anyway(tmp_path):
    rng, x = np.random.default_rng(0), np.zeros(30)
    found = findings(tmp_path, lambda: [draw(rng, x[i : i + 2]) for i in range(20)])
    assert list(found) == ["serial_chain"]


def test_nor_one_beside_the_critical_path(tmp_path):
    rng, x = np.random.default_rng(0), np.zeros(1)
    step = sl.task(lambda x: None, modes={0: sl.InOut}, cost=0.02)
    found = findings(tmp_path, lambda: [(draw(rng), step(x)) for _ in range(20)])
    assert list(found) == ["serial_chain"]


@sl.task
def slow_draw(rng):
    time.sleep(0.02)
    return rng.random()


def test_nor_one_where_the_program_waits_for_each_task(tmp_path):
    rng = np.random.default_rng(0)
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        for _ in range(8):
            slow_draw(rng).result()
    assert "shared_state" not in [f.kind for f in sl.trace.explain(tmp_path).findings]


def test_a_real_run_whose_program_draws_too(tmp_path):
    rng = np.random.default_rng(0)
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        for _ in range(10):
            rng.random()
            slow_draw(rng)
    kinds = [finding.kind for finding in sl.trace.explain(tmp_path).findings]
    assert "shared_state" in kinds
    assert "early_wait" not in kinds
