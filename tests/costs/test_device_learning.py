"""Placement by learned speed, on real devices."""

import time
from collections import Counter

import numpy as np
import pytest
from device_tasks import bump, counting, require, runtime_with

import starloom as sl
from starloom.models import Store, cpu_hardware

MODELLED = ["auto", "dmda", "dmdas", "heteroprio"]


@pytest.fixture(params=["opencl", "cuda"])
def kind(request):
    require(request.param)
    return request.param


def on_both(kind, ran, cpu_s, device_s):
    """A device's events also cover the time that a body takes to enqueue its work."""
    ran, cpu_s, device_s = map(sl.opaque, (ran, cpu_s, device_s))

    @sl.task
    def work(x: sl.InOut):
        ran["cpu"] += 1
        time.sleep(cpu_s(x))
        x += np.uint64(1)

    @work.on(kind)
    def on_device(x):
        ran[kind] += 1
        time.sleep(device_s(x))
        bump(x)

    return work


@pytest.mark.parametrize("scheduler", MODELLED)
def test_each_size_ends_up_on_the_device_that_is_best_for_it(kind, scheduler):
    ran = Counter()
    work = on_both(kind, ran, lambda x: x.size * 1e-4, lambda x: 0.02)
    small, large = counting(2), counting(1500)
    with runtime_with(kind, scheduler=scheduler) as rt:
        for x, best in ((small, "cpu"), (large, kind)):
            for _ in range(6):
                work(x)
            rt.drain()
            ran.clear()
            for _ in range(4):
                work(x)
            rt.drain()
            assert ran == {best: 4}
    assert np.array_equal(large, counting(1500) + 10)
    assert rt.predict(work, large, on=kind).seconds < rt.predict(work, large).seconds


@pytest.mark.thorough
def test_a_worker_whose_first_12_samples_are_400_times_too_slow_regains_its_share(kind):
    ran, usual_s = Counter(), 0.0004
    work = on_both(
        kind, ran, lambda x: usual_s * 5, lambda x: usual_s * (400 if ran[kind] <= 12 else 1)
    )
    tiles = [counting(4) for _ in range(200)]
    with runtime_with(kind) as rt:
        for _ in range(40):
            before = ran.copy()
            for tile in tiles:
                work(tile)
            rt.drain()
            if (ran - before)[kind] > len(tiles) / 3:
                break
    assert (ran - before)[kind] > len(tiles) / 3
    assert rt.predict(work, tiles[0], on=kind).seconds < 100 * usual_s


@pytest.mark.thorough
def test_an_idle_worker_takes_over_from_one_that_overruns_its_prediction(kind):
    ran, stuck = Counter(), [0.0]
    work = on_both(kind, ran, lambda x: stuck.pop() if stuck else 0.001, lambda x: 0.05)
    with runtime_with(kind) as rt:
        for _ in range(8):
            work(counting(4)).result()
        stuck.append(1.5)
        slow = work.options(on="cpu")(counting(4))
        while stuck:
            time.sleep(0.001)
        work(counting(4)).result()
        assert not slow.done()
    assert rt.stats().tasks_by_device[kind] >= 3


def test_links_are_measured_once_and_stored(kind):
    with runtime_with(kind):
        pass
    links = Store().links()
    ends = [pair for pair in links if cpu_hardware() in pair]
    assert sorted(pair.index(cpu_hardware()) for pair in ends) == [0, 1]
    assert all(link.latency_s > 0 and link.bytes_per_s > 1e6 for link in links.values())
    with runtime_with(kind):
        pass
    assert Store().links() == links
    assert sl.Machine.local(1, **{"cuda": 0, "opencl": 0, kind: 1}).link(0, 1) in links.values()
