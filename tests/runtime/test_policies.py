"""The choices of each scheduler, on simulated machines whose best schedule is plain to see."""

import itertools
import threading
import time

import numpy as np
import pytest
from outside import shared_data
from support import call

import starloom as sl
from starloom.runtime.options import SCHEDULERS

FREE = sl.Link(0.0, 1e18)


def machine(cpus, gpus=0, link=FREE, **fields):
    devices = [sl.MachineDevice("cuda", f"cuda{index}", link, link) for index in range(gpus)]
    return sl.Machine(cpus, devices, **fields)


def costing(name, cpu=None, cuda=None):
    """Takes any inputs, and then the array that it updates."""
    (kind, cost), *others = [(k, c) for k, c in (("cpu", cpu), ("cuda", cuda)) if c is not None]

    def body(out: sl.InOut, *inputs):
        pass

    task = sl.task(body, name=name, on=kind, cost=cost)
    for kind, cost in others:
        task.on(kind, cost=cost)(body)
    return task


def simulate(program, on, scheduler="auto", **options):
    with sl.Runtime(simulate=on, scheduler=scheduler, **options) as rt:
        program()
    return rt.stats()


def independent(task, count):
    for _ in range(count):
        task(np.empty(1))


def chain(task, count, size=1):
    x = np.empty(size, np.uint8)
    for _ in range(count):
        task(x)


@pytest.mark.parametrize("scheduler", ["dmda", "dmdas", "auto"])
def test_work_is_shared_in_proportion_to_speed(scheduler):
    task = costing("work", cpu=3.0, cuda=1.0)
    stats = simulate(lambda: independent(task, 40), machine(1, 1), scheduler)
    assert (stats.tasks_by_device, stats.makespan_s) == ({"cpu": 10, "cuda": 30}, pytest.approx(30))


@pytest.mark.parametrize("scheduler", ["dmda", "dmdas", "auto"])
def test_a_faster_device_is_passed_over_if_the_transfer_costs_more(scheduler):
    task, slow_link = costing("work", cpu=2.0, cuda=1.0), sl.Link(0.0, 100.0)
    for size, kind in ((10, "cuda"), (1000, "cpu")):
        stats = simulate(lambda n=size: chain(task, 1, n), machine(1, 1, slow_link), scheduler)
        assert stats.tasks_by_device[kind] == 1


def test_auto_pays_for_a_transfer_that_many_tasks_gain_from():
    task, on = costing("work", cpu=2.0, cuda=1.0), machine(1, 1, sl.Link(0.0, 100.0))
    assert simulate(lambda: chain(task, 50, 1000), on, "dmda").makespan_s == pytest.approx(100)
    assert simulate(lambda: chain(task, 50, 1000), on).makespan_s == pytest.approx(60)


def test_dmdas_sorts_its_queues_by_priority_and_dmda_does_not():
    task = costing("work", cpu=1.0)
    for scheduler, expected in (("dmda", [0, 1, 2]), ("dmdas", [2, 1, 0])):
        order = []
        with sl.Runtime(simulate=machine(1), scheduler=scheduler):
            for index in range(3):
                future = task.options(priority=index)(np.empty(1))
                future.add_done_callback(lambda _, index=index, order=order: order.append(index))
        assert order == expected


@pytest.mark.parametrize("scheduler", ["heteroprio", "auto"])
def test_each_kind_of_worker_takes_the_tasks_that_it_is_best_at(scheduler):
    gains, gains_little = costing("gains", cpu=10.0, cuda=1.0), costing("other", cpu=1.0, cuda=0.9)

    def program():
        for _ in range(30):
            gains_little(np.empty(1))
            gains(np.empty(1))

    assert simulate(program, machine(1, 1), scheduler).makespan_s == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize("gpus", [0, 1])
def test_auto_starts_the_longest_path_first_with_no_priorities(gpus):
    task = costing("work", cpu=1.0)

    def program():
        independent(task, 60)
        chain(task, 20)

    assert simulate(program, machine(4, gpus), "ws").makespan_s == pytest.approx(35)
    assert simulate(program, machine(4, gpus)).makespan_s == pytest.approx(20)


def test_auto_keeps_slow_workers_off_the_critical_path_and_busy_elsewhere():
    task = costing("work", cpu=10.0, cuda=1.0)

    def program():
        chain(task, 40)
        independent(task, 16)

    assert simulate(program, machine(4, 1)).makespan_s == pytest.approx(40, rel=0.05)


def test_auto_obeys_a_users_priority_over_its_own_ranks():
    task, order = costing("work", cpu=1.0, cuda=1.0), []
    with sl.Runtime(simulate=machine(0, 1)):
        chain(task, 5)
        task.options(priority=1)(np.empty(1)).add_done_callback(lambda _: order.append("urgent"))
        task(np.empty(1)).add_done_callback(lambda _: order.append("plain"))
    assert order == ["urgent", "plain"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_tasks_that_take_no_time_finish(scheduler):
    task = costing("work", cpu=0.0, cuda=0.0)
    stats = simulate(lambda: (chain(task, 50, 0), independent(task, 50)), machine(2, 2), scheduler)
    assert (sum(stats.tasks_by_device.values()), stats.makespan_s) == (
        100,
        pytest.approx(0, abs=1e-6),
    )


def hungry_and_frugal(idle_watts=5.0):
    """The device is twice as fast, and takes ten times the power."""
    gpu = sl.MachineDevice("cuda", "cuda0", FREE, FREE, None, idle_watts, idle_watts + 200)
    return sl.Machine(1, [gpu], cpu_idle_watts=idle_watts, cpu_busy_watts=idle_watts + 20)


@pytest.mark.parametrize("shape", [chain, independent])
def test_the_objective_trades_time_against_joules(shape):
    task = costing("work", cpu=2.0, cuda=1.0)
    time, energy, edp = (
        simulate(lambda: shape(task, 60), hungry_and_frugal(), objective=objective)
        for objective in ("time", "energy", "edp")
    )
    assert (energy.makespan_s, energy.joules) == pytest.approx((120, 120 * 30))
    assert time.makespan_s < 0.6 * energy.makespan_s
    assert time.joules > 2 * energy.joules
    products = [stats.joules * stats.makespan_s for stats in (time, energy, edp)]
    assert products[2] <= 1.05 * min(products)


@pytest.mark.parametrize("shape", [chain, independent])
def test_high_idle_power_makes_finishing_early_the_way_to_save_energy(shape):
    task, on = costing("work", cpu=2.0, cuda=1.0), hungry_and_frugal(idle_watts=500.0)
    time, energy = (simulate(lambda: shape(task, 60), on, objective=o) for o in ("time", "energy"))
    assert energy.joules == pytest.approx(time.joules, rel=0.03)


def test_an_objective_needs_power_figures_and_auto():
    assert simulate(lambda: chain(costing("work", cpu=1.0), 1), machine(1)).joules is None
    with pytest.raises(LookupError, match=r"no energy for task work\(\) on cpu"):
        simulate(lambda: chain(costing("work", cpu=1.0), 1), machine(1), objective="energy")
    with pytest.raises(ValueError, match="needs the scheduler 'auto'"):
        sl.Runtime(scheduler="dmda", objective="energy")
    with pytest.warns(UserWarning, match="scheduled for time"), sl.Runtime(1, objective="edp"):
        assert call(int).result() == 0


@pytest.mark.parametrize(
    ("host", "starpu_dmdas_s", "bound_s"), [("attila", 0.665, 0.512), ("sirocco", 0.150, 0.095)]
)
def test_a_cholesky_on_starpus_machines(host, starpu_dmdas_s, bound_s):
    folder = shared_data("starpu")
    on = sl.Machine.from_starpu(folder / "perfmodels" / "public-v45", folder / "bus", host)
    potrf, trsm, syrk, gemm = (
        sl.task(costing("body", cpu=0).__wrapped__, name=f"chol_model_{name}", on=("cpu", "cuda"))
        for name in ("potrf", "trsm", "syrk", "gemm")
    )

    def program(weight, n=10):
        a = np.empty((n, n, 960, 960), np.float32)
        for k in range(n):
            potrf.options(priority=weight * (2 * n - 2 * k))(a[k, k])
            for m in range(k + 1, n):
                trsm.options(priority=weight * (2 * n - 2 * k - m))(a[m, k], a[k, k])
            for j, m in itertools.combinations_with_replacement(range(k + 1, n), 2):
                if j == m:
                    syrk.options(priority=weight * (2 * n - 2 * k - m))(a[m, m], a[m, k])
                else:
                    priority = weight * (2 * n - 2 * k - m - j)
                    gemm.options(priority=priority)(a[m, j], a[m, k], a[j, k])

    dmdas_s = simulate(lambda: program(1), on, "dmdas").makespan_s
    assert dmdas_s == pytest.approx(starpu_dmdas_s, rel=0.15)
    assert bound_s <= simulate(lambda: program(0), on).makespan_s < 0.9 * dmdas_s


@pytest.mark.parametrize("scheduler", ["dmda", "dmdas"])
def test_an_idle_worker_is_preferred_to_one_whose_task_is_overdue(scheduler):
    barrier = threading.Barrier(2, timeout=10)
    meet = sl.task(lambda: barrier.wait(), name="meet", cost=1e-4)
    with sl.Runtime(2, scheduler=scheduler):
        first = meet()
        time.sleep(0.05)
        second = meet()
    assert {first.result(), second.result()} == {0, 1}
