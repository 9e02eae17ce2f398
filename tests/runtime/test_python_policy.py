"""Policies written in Python, and what every scheduler owes a real run."""

import random
import threading

import numpy as np
import pytest
from device_tasks import bump, counting, require, runtime_with
from support import Gate, add, call, total

import starloom as sl
from starloom.runtime.options import SCHEDULERS


class Choosing:
    def __init__(self, choose):
        self.place = choose


def test_a_policy_chooses_the_worker():
    seen = []

    def round_robin(task, workers):
        seen.append((task.name, [worker.name for worker in workers]))
        return workers[task.id % 3]

    with sl.Runtime(3, 0, 0, Choosing(round_robin)):
        threads = [call(threading.get_ident) for _ in range(30)]
    threads = [future.result() for future in threads]
    assert threads == threads[:3] * 10
    assert len(set(threads)) == 3
    assert seen == [("call", ["cpu0", "cpu1", "cpu2"])] * 30


def test_a_policy_orders_a_workers_queue():
    order, latest_first = [], Choosing(lambda task, workers: (workers[0], task.id))
    with sl.Runtime(1, 0, 0, latest_first), Gate():
        for index in range(4):
            call(sl.opaque(order.append), index)
    assert order == [3, 2, 1, 0]


def test_a_policy_is_told_the_predictions():
    link, told = sl.Link(0.5, 8.0), []
    work = sl.task(lambda x: None, cost=3.0)
    work.on("cuda", cost=1.0)(lambda x: None)

    def first(task, workers):
        told.append(workers)
        return workers[0]

    machine = sl.Machine(1, [sl.MachineDevice("cuda", "cuda0", link, link)])
    with sl.Runtime(scheduler=Choosing(first), simulate=machine):
        work(np.zeros(2))
        work(np.zeros(2))
    assert told[1] == (
        sl.Worker(0, "cpu0", "cpu", 3, 0, 3),
        sl.Worker(1, "cuda0", "cuda", 0, 2.5, 1),
    )


@pytest.mark.parametrize("cpus", [0, 2])
def test_a_random_policy_over_devices_gives_the_sequential_result(cpus):
    rng, x = random.Random(0), counting(8, 16)
    expected = x.copy()
    policy = Choosing(lambda task, workers: (rng.choice(workers), rng.random()))
    rows = [slice(start, start + rng.randint(1, 3)) for start in rng.choices(range(8), k=200)]
    with runtime_with("opencl", min(require("opencl"), 2), cpus, scheduler=policy):
        for k, row in enumerate(rows):
            bump(x[row], k)
            expected[row] += np.uint64(k)
    assert np.array_equal(x, expected)


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda task, workers: 1 / 0, ZeroDivisionError, "division"),
        (lambda task, workers: 0, ValueError, "must return one of the workers"),
        (lambda task, workers: (workers[0], "soon"), ValueError, "must return one of the workers"),
    ],
)
def test_a_policys_mistake_fails_that_task_alone(choose, error, message):
    def place(task, workers):
        return choose(task, workers) if task.name == "add" else workers[0]

    x = np.zeros(3)
    with sl.Runtime(2, 0, 0, Choosing(place)) as rt:
        add(x, 1)
        reader = total(x)
        assert call(int).result() == 0
        with pytest.raises(error, match=message):
            rt.wait()
        assert isinstance(reader.exception(), sl.DependencyError)


@pytest.mark.parametrize("scheduler", [object(), Choosing, "heft"])
def test_what_is_no_scheduler_is_refused(scheduler):
    with pytest.raises(ValueError, match="unknown scheduler"):
        sl.Runtime(scheduler=scheduler)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_no_task_is_kept_for_a_worker_that_waits_for_it(scheduler):
    later, submitted = [], threading.Event()
    shared = sl.opaque(later)
    waits = sl.task(lambda: submitted.wait() and [future.result() for future in shared], cost=1e-3)
    quick = sl.task(lambda index: index, cost=1e-3)
    with sl.Runtime(2, 0, 0, scheduler):
        waiter = waits()
        later += [quick(index) for index in range(10)]
        submitted.set()
        assert waiter.result(timeout=20) == list(range(10))
