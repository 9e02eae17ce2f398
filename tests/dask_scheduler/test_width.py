import random

import pytest
from outside import module
from support import Gate, call
from threadpoolctl import ThreadpoolController

import starloom as sl
from starloom.devices.cpu import usable_cores
from starloom.runtime import plain_calls

get = module("starloom.dask").get
steps = module("starloom.dask.steps")
width = module("starloom.dask.width")


@pytest.fixture
def threads():
    """BLAS has three threads. Gives a function that says how many it has now."""
    blas = ThreadpoolController().select(user_api="blas")

    def count(*_):
        return max(library.num_threads for library in blas.lib_controllers)

    with blas.limit(limits=3):
        yield count
        assert count() == 3


def hourglass(function, wide):
    graph = {("top", i): (function,) for i in range(wide)}
    graph["waist"] = (function, *graph)
    return graph | {("bottom", i): (function, "waist") for i in range(wide)}


def test_blas_has_one_thread_in_a_wide_graph_except_where_a_task_is_alone(threads):
    graph = hourglass(threads, 40)
    assert get(graph, list(graph), num_workers=2) == (1,) * 40 + (3,) + (1,) * 40


def test_blas_keeps_its_threads_in_a_narrow_graph(threads):
    graph = hourglass(threads, 3)
    assert set(get(graph, list(graph), num_workers=2)) == {3}


def test_blas_gets_its_threads_in_an_open_runtime_that_is_idle(threads):
    graph = hourglass(threads, 2)
    with sl.Runtime(None, 0, 0):
        for _ in range(100):
            assert set(get(graph, list(graph))) == {3}
            assert call(threads).result() == 1


@pytest.mark.parametrize("wide", [3, 40])
def test_blas_has_one_thread_beside_other_tasks(threads, wide):
    graph = hourglass(threads, wide)
    with sl.Runtime(usable_cores() + 1, 0, 0), Gate():
        assert set(get(graph, list(graph))) == {1}


def test_blas_has_one_thread_in_a_runtime_that_leaves_cores_alone(threads, monkeypatch):
    monkeypatch.setattr(plain_calls, "usable_cores", lambda: 3)
    graph = hourglass(threads, 3)
    with sl.Runtime(2, 0, 0):
        assert set(get(graph, list(graph))) == {1}


def test_blas_has_one_thread_while_events_are_counted(threads):
    graph = hourglass(threads, 3)
    with sl.Runtime(None, 0, 0, counters=["page-faults"]):
        assert set(get(graph, list(graph))) == {1}


@pytest.mark.parametrize("wide", [3, 40])
def test_a_failure_leaves_blas_as_it_was(threads, wide):
    graph = hourglass(threads, wide)
    graph["waist"] = (lambda *_: 1 / 0, *graph["waist"][1:])
    with pytest.raises(ZeroDivisionError):
        get(graph, list(graph), num_workers=2)


def test_lone_steps_are_those_that_are_ordered_with_all_others():
    found = 0
    for seed in range(200):
        rng, graph, ancestors = random.Random(seed), {}, {}
        for i in range(rng.randrange(9)):
            inputs = [key for key in list(graph)[-3:] if rng.random() < 0.6]
            graph[f"k{i}"] = (max, *inputs)
            ancestors[f"k{i}"] = {f"k{i}"}.union(*(ancestors[key] for key in inputs))
        sequence, _ = steps.plan(
            steps.Computation(0), graph, rng.sample(list(graph), len(graph)), False
        )
        expected = {a for a in graph if all(a in ancestors[b] or b in ancestors[a] for b in graph)}
        assert {step.key for step in width.lone_steps(sequence)} == expected
        found += len(expected)
    assert found > 100
