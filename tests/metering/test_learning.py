"""Energy from ordinary runs, under a scripted meter of known truth."""

import random
import threading
import time

import numpy as np
import pytest
from doubles.fake_meters import ManualMeter, ScriptedMeter, Zone, installed
from support import Gate, call, fail, run_python

import starloom as sl
from starloom.models import Store, cpu_hardware


def burner(name, watts, **options):
    def burn(meter):
        with meter.load(watts, name):
            time.sleep(0.001)

    return sl.task(burn, name=name, **options)


hot, cool = burner("hot", 60, flops=1e6), burner("cool", 15)


def mixed_run(rt, meter, seconds):
    rng, deadline = random.Random(0), time.monotonic() + seconds
    while time.monotonic() < deadline:
        share = rng.choice([0.05, 0.95])
        for _ in range(rng.randrange(100, 300)):
            (hot if rng.random() < share else cool)(meter)
        rt.drain()
        time.sleep(rng.uniform(0, 0.15))


def by_name(found):
    return {kind.task: task for kind, task in found.tasks.items()}


@pytest.mark.thorough
def test_1_ms_tasks_under_a_100_ms_meter_are_learned_stored_and_traced(meter, tmp_path):
    with sl.Runtime(2, 0, 0, trace=tmp_path / "run") as rt:
        for _ in range(8):  # a loaded machine dates the updates worse, and needs more of them
            mixed_run(rt, meter, 3)
            so_far = by_name(rt.energy().by_device["cpu"]).values()
            if all(task.joules and task.interval_j[1] < 1.2 * task.joules for task in so_far):
                break
    found = rt.energy().by_device["cpu"]
    tasks = by_name(found)
    for name in ("hot", "cool"):
        assert tasks[name].count == meter.loads[name]
        assert tasks[name].joules == pytest.approx(meter.mean_j(name), rel=0.1)
    assert found.idle_w == pytest.approx(20, rel=0.1)
    parts = tasks["hot"].total_j + tasks["cool"].total_j + found.idle_j + found.unexplained_j
    assert parts == pytest.approx(rt.energy().joules)
    assert found.total_j == pytest.approx(meter.truth_j.total() + 20 * found.seconds, rel=0.05)

    with sl.Runtime(2, 0, 0) as later:
        assert later.predict(hot, meter).joules == pytest.approx(tasks["hot"].joules)

    trace = sl.trace.load(tmp_path / "run")
    joules = trace.metrics.to_pydict()
    assert set(joules["unit"]) == {"J"}
    assert len(joules["task"]) == meter.loads.total()
    assert sum(joules["value"]) == pytest.approx(meter.truth_j.total(), rel=0.1)
    power = [row["value"] for row in trace.tracks.to_pylist() if row["name"] == "power cpu"]
    assert 15 < min(power) < max(power) < 20 + 2 * 60 * 1.3


def test_a_short_run_reports_its_total_and_stores_nothing(tmp_path):
    zone = Zone(tmp_path / "sys", "intel-rapl:0", "package-0")
    with sl.Runtime(1, 0, 0) as rt:
        call(zone.add, 3)
    found = rt.energy().by_device["cpu"]
    assert (found.total_j, found.unexplained_j) == pytest.approx((3, 3))
    assert "too short" in by_name(found)["call"].why
    assert not [row for row in Store().models() if row.key.quantity == "energy"]
    assert Store().rates(cpu_hardware(), "idle_watts") == []
    assert "starloom-meter" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.thorough
def test_with_no_meter_nothing_is_started_or_loaded():
    done = run_python("""
        import os, threading
        os.environ["STARLOOM_SYSFS"] = os.devnull
        with sl.Runtime(1, 0, 0) as rt:
            call(int).result()
            print(*(thread.name for thread in threading.enumerate()), *sys.modules)
        print(rt.energy().joules, rt.energy().missing[0])
    """)
    running, report = done.stdout.splitlines()
    heavy = {"starloom-meter", "starloom.energy.discovery", "starloom.counters.perf", "pynvml"}
    assert not heavy & set(running.split())
    assert report.startswith("None cpu: there is no RAPL zone")


@pytest.mark.thorough
def test_a_fresh_process_finds_its_meter(tmp_path):
    zone = Zone(tmp_path / "tree", "intel-rapl:0", "package-0")
    done = run_python(f"""
        import os, pathlib
        os.environ["STARLOOM_SYSFS"] = {str(tmp_path / "tree")!r}
        with sl.Runtime(1, 0, 0) as rt:
            call(pathlib.Path({str(zone.counter)!r}).write_text, "2000000")
        print(rt.energy().joules)
    """)
    assert float(done.stdout) == 2


def test_a_meter_that_fails_does_not_harm_the_run():
    with installed(ManualMeter()) as meter, sl.Runtime(1, 0, 0) as rt:
        meter.counter = OSError("gone")
        meter.polled()
        assert call(int, "3").result() == 3
    assert rt.energy().joules is None
    assert "gone" in rt.energy().missing[-1].why


@pytest.mark.thorough
def test_an_opencl_task_goes_to_its_devices_meter(monkeypatch):
    from device_tasks import require, runtime_with

    from starloom.devices import discovery

    require("opencl")
    device = discovery.find("opencl")[0]
    monkeypatch.setattr(device, "is_cpu", False)  # as if it were a GPU
    monkeypatch.setitem(device.details, "pci_bus_id", "0000:fe:00.0")
    card = ScriptedMeter(name="card", kind="gpu", pci_bus_id="00000000:FE:00.0", period_s=0.001)
    x = np.zeros(8)
    with installed(ScriptedMeter(period_s=0.001), card), runtime_with("opencl") as rt:
        for _ in range(5):
            sl.task(lambda x: x.fill(1).size, name="fill", on="opencl", modes={0: sl.Out})(x)
        call(time.sleep, 0.01)
    counts = {
        label: {name: task.count for name, task in by_name(found).items()}
        for label, found in rt.energy().by_device.items()
    }
    assert counts == {"cpu": {"call": 1}, "opencl:0": {"fill": 5}}


def test_a_window_waits_for_the_runtimes_tasks():
    def spend(joules):
        time.sleep(0.05)
        meter.counter += joules

    meter = ManualMeter()
    with sl.Runtime(1, 0, 0) as rt:
        call(spend, 100)
        with sl.energy.measure(meters=[meter]) as m:
            call(spend, 7)
            fail()
        assert m.joules == 7
        with pytest.raises(ValueError, match="planted"):  # the failure is still the program's
            rt.wait()


def test_a_window_does_not_wait_for_what_waits_for_it(rt):
    meter, x = ManualMeter(), np.zeros(1)

    def measured():
        with sl.energy.measure(meters=[meter]) as m:
            meter.counter += 1
        return m.joules

    with Gate():
        assert call(measured).result(20) == 1
    with rt.acquire(x):
        call(len, x)
        assert measured() == 1
