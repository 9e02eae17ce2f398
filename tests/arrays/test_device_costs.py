"""What array kernels cost on a device: the models, the choices, statistics and replays."""

import os
import time
from dataclasses import replace
from unittest import mock

import pytest
from arrays.on_devices import choosing, forced, launches, moved, queue_class
from device_tasks import require_played_gpus, runtime_with
from support import run_python

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.arrays import offload
from starloom.models import Store, Summary, report
from starloom.models.records import GAIN
from starloom.models.series import stored_series
from starloom.replay.simulate import replay

N = 1 << 18


def add(x):
    x += 1
    sl.wait()


def scale(x):
    x *= -1
    sl.wait()


def name_of(function):
    return f"test_device_costs.py:{function.__code__.co_firstlineno + 1}"


def open_now():
    """In the usual mode, where it happens in the background."""
    (np.ones(N // 4) - 1).tolist()
    offload.background.join()


def learn(kind, *functions, size=N, **options):
    """On both sides."""
    for choice in ("none", f"{kind}:always"):
        with choosing(choice), runtime_with(kind, cpus=2, **options):
            x = np.arange(size, dtype=float)
            for function in functions * 4:
                function(x)


def plant(function, cpu_s, device_s, gain_s):
    store = Store()
    for key, *_ in store.models(name_of(function)):
        for footprint in store.entries(key):
            seconds = cpu_s if key.kind == "cpu" else device_s
            store.add([(key, footprint, Summary(100, seconds), True)])
            if key.kind != "cpu":
                store.add([(replace(key, quantity=GAIN), footprint, Summary(1, gain_s), True)])


def test_both_forms_are_implementations_of_one_task(kind):
    learn(kind, add)
    store = Store()
    keys = [key for key, *_ in store.models(name_of(add))]
    assert {(key.implementation, key.kind) for key in keys} == {
        ("native", "cpu"),
        ("generated", kind),
    }
    assert len({key.code for key in keys}) == 1
    entries = report.shown(stored_series(store, keys))["entries"]
    assert [(e["size_bytes"], e["samples"]) for e in entries if e["kind"] == kind] == [(N, 2)]


def test_frozen_models_stay_as_they_are(kind):
    learn(kind, add, calibrate="freeze")
    assert not Store().models()


def test_a_second_run_moves_at_once(kind):
    def steps_on_cpus():
        with choosing(kind):
            open_now()
            x, steps = np.zeros(4 * N), 0  # the fastest CPUs need longer than a launch for it
            sl.wait()
            with mock.patch.object(queue_class(kind), "seconds_between", return_value=1e-6):
                while not launches():
                    add(x)
                    offload.background.join()
                    steps += 1
                    assert steps < 10_000
                for _ in range(100):
                    add(x)
                assert x.min() == x.max() == steps + 100
        return steps - 1

    def as_if_longer(lessons=native.device_lessons):
        samples, gain_s, link = lessons()
        return samples, gain_s + 9, link

    with mock.patch.object(native, "device_lessons", as_if_longer):
        first, second = steps_on_cpus(), steps_on_cpus()
    assert first > 2
    assert second <= 1  # while the kernel is loaded


def test_each_kernel_goes_by_its_own_costs(kind):
    learn(kind, add, scale)
    plant(add, cpu_s=1, device_s=1e-6, gain_s=9)
    plant(scale, cpu_s=1, device_s=100, gain_s=9)
    with choosing(kind):
        open_now()
        x, y = np.zeros(N), np.ones(N)
        sl.wait()
        for _ in range(4):
            add(x)
            scale(y)
        assert (launches(), moved()) == (4, (x.nbytes, 0))
        assert native.device_lessons()[1] > 3  # the seconds gained
        assert not native.is_pending(y)
        assert (x[5], y[5]) == (4, 1)


def test_costs_follow_the_structure_to_another_line(kind):
    learn(kind, add)
    plant(add, cpu_s=1, device_s=1e-6, gain_s=9)
    with choosing(kind):
        open_now()
        x = np.zeros(N)
        sl.wait()
        x += 2
        assert launches() == 1


@pytest.mark.parametrize(("cpu_s", "pieces"), [(100, 4), (1e-6, 0)])
def test_costs_decide_whether_a_large_kernel_goes_in_pieces(kind, cpu_s, pieces):
    small = {"device_memory": 12 * N}
    learn(kind, add, **small)
    plant(add, cpu_s, device_s=1e-6, gain_s=0)
    with choosing(kind), runtime_with(kind, cpus=2, **small):
        open_now()
        x = np.zeros(N)
        sl.wait()
        add(x)
        offload.background.join()
        before = launches()
        add(x)
        assert launches() - before == pieces
    assert set(x.tolist()) == {2}


@pytest.mark.thorough
def test_a_script_that_gained_before_looks_for_cuda_early(quiet, home):
    require_played_gpus()
    learn("cuda", add)
    script = f"""
        os.environ["STARLOOM_HOME"] = {str(home)!r}
        from arrays.test_device_costs import *
        with sl.Runtime(2, 0, 0):
            add(np.arange(N, dtype=float))
        add(np.zeros(N))
        offload.background.join()
        print(native.has_device())
        """
    assert "STARLOOM_ARRAY_DEVICE" not in os.environ
    for gain_s, looks in (0.1, False), (9, True):
        plant(add, cpu_s=1, device_s=1e-6, gain_s=gain_s)
        assert run_python(script).stdout.split() == [str(looks)]


def test_statistics_count_the_devices_kernels(kind):
    with forced(kind), runtime_with(kind) as rt:
        x = np.arange(N, dtype=float)
        before = launches()
        for _ in range(5):
            add(x)
        during = rt.stats()
    assert during.tasks_by_device[kind] == rt.stats().tasks_by_device[kind] == before + 5
    assert rt.stats().bytes_moved == during.bytes_moved + x.nbytes
    assert 0 < during.device_time_s[kind] <= 2 * during.makespan_s


def test_a_trace_with_kernels_on_both_sides_is_replayed(kind, tmp_path):
    with forced(kind), runtime_with(kind, cpus=2, trace=tmp_path / "trace") as rt:
        x = np.arange(N, dtype=float)
        for _ in range(3):
            add(x)
            add(x)
            sl.wait(np.nextafter(x, np.inf, out=x))
            time.sleep(0.02)  # so that the machine's noise is a small share
    replayed = replay(tmp_path / "trace", trace=tmp_path / "again")
    assert replayed.stats.tasks_by_device == rt.stats().tasks_by_device
    assert replayed.stats.makespan_s == pytest.approx(replayed.recorded.makespan_s, rel=0.1)
    assert replay(tmp_path / "trace", cpus=1).stats.tasks_by_device[kind] >= 6
    with pytest.raises(ValueError, match=f"has a time only on {kind}"):
        replay(tmp_path / "trace", devices={kind: 0})
