"""A task works after cloudpickle, and from a body's own threads."""

import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.sequential import sequential, step
from support import Gate, run_python

import starloom as sl


def travelled(value):
    import cloudpickle

    return pickle.loads(cloudpickle.dumps(value))


@sequential
def test_modes_and_closures_survive(run):
    k, x = 3, np.arange(3)
    annotated = run.task(functools.partial(step, k=2))
    given = run.task(lambda x: step(x, k), modes={0: sl.InOut})
    return [(task(x), run.task(np.copy)(x)) for task in travelled([annotated, given] * 2)]


@sequential
def test_a_method_survives(run):
    class Solver:
        def __init__(self):
            self.x = np.arange(3)

        @run.task
        def advance(self: sl.InOut, k):
            step(self.x, k)

    advance = travelled(Solver().advance)
    advance(1), advance(2), advance.__self__.advance(3)
    return advance.__self__.x


def test_a_recursive_task_survives(rt):
    @sl.task
    def factorial(n):
        return n * factorial(n - 1).result() if n else 1

    assert travelled(factorial)(4).result() == 24


def test_a_reduction_survives(rt):
    largest = sl.task(
        lambda x, k: np.maximum(x, k, out=x), modes={"x": sl.reduction(np.maximum, 0)}
    )
    x = np.array([1, 5])
    for k in (3, 2):
        travelled(largest)(x, k)
    rt.wait()
    assert x.tolist() == [3, 5]


def test_implementations_and_options_survive():
    work = sl.task(lambda x: None, name="work", cost=3.0, flops=lambda x: x.size)
    work.on("cuda", cost=1.0)(lambda x: None)
    link = sl.Link(0, 1e12)
    machine = sl.Machine(1, [sl.MachineDevice("cuda", "cuda0", link, link)])
    for task, place in ((work, "cuda"), (work.options(on="cpu"), "cpu")):
        with sl.Runtime(simulate=machine) as rt:
            travelled(task)(np.zeros(1))
        assert rt.stats().tasks_by_device[place] == 1
    assert travelled(work).name == "work"


def test_a_priority_survives():
    order = []
    note = sl.task(lambda order, k: order.append(k))
    with sl.Runtime(1, 0, 0), Gate():
        for k in (1, 3, 2):
            travelled(note.options(priority=k))(sl.opaque(order), k)
    assert order == [3, 2, 1]


def test_a_scripts_task_runs_in_another_process(tmp_path):
    path = str(tmp_path / "task.pickle")
    run_python(f"""
        import cloudpickle
        SCALE = 3
        @sl.task
        def scale(x: sl.InOut, depth=1):
            x *= SCALE
            if depth:
                scale(x, depth - 1)
        with open({path!r}, "wb") as file:
            cloudpickle.dump(scale, file)
    """)
    x = np.ones(2)
    with sl.Runtime(1, 0, 0), open(path, "rb") as file:
        pickle.load(file)(x)
    assert x.tolist() == [9, 9]


def test_a_body_can_pickle_the_functions_that_it_uses(rt):
    assert sl.task(lambda: pickle.loads(pickle.dumps(scaled))(1))().result() == 2


FACTOR = 2


def scaled(x):
    return FACTOR * x


def on_a_pool(function, items):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(function, items))


def on_threads(function, items):
    for item in items:
        thread = threading.Thread(target=function, args=(item,))
        thread.start()
        thread.join()


def on_threads_of_threads(function, items):
    on_threads(lambda item: on_a_pool(function, [item]), items)


@pytest.mark.parametrize("spread", [on_a_pool, on_threads, on_threads_of_threads])
@sequential
def test_calls_from_a_bodys_threads_are_the_bodys_own(run, spread):
    inner = run.task(step)

    @run.task
    def outer(x: sl.InOut):
        spread(inner, x)
        x *= 10

    x = np.zeros((2, 2))
    outer(x), outer(x)
    return x


@sequential
def test_a_pool_that_outlives_a_body_serves_the_next(run):
    inner, x = run.task(step), np.zeros((2, 2))
    with ThreadPoolExecutor(1) as pool:

        @run.task
        def outer(x: sl.InOut):
            list(pool.map(inner, x))
            x *= 10

        outer(x), outer(x)
        run.wait()
    return x
