"""Starloom's batches and the user's, under a scripted meter of known truth."""

import ctypes
import itertools
import signal
import threading
import time
from collections import OrderedDict

import numpy as np
import pytest
from device_tasks import require, runtime_with
from doubles.fake_meters import ManualMeter, ScriptedMeter, installed

import starloom as sl
from starloom.models import Store, cpu_hardware


def energy_models():
    return [row.key for row in Store().models() if row.key.quantity == "energy"]


@sl.task
def factor(meter, source: sl.In, a: sl.InOut, more: sl.InOut, out: sl.Out, *, watts=40):
    assert (a == 4).all(), "the previous run's output came back as input"
    assert (more["seen"], more["array"][0]) == ([], 0)
    with meter.load(watts):
        time.sleep(0.002)
    a **= 0.5
    more["seen"].append(1)
    more["array"] += 1
    out[...] = source


def arguments(meter):
    more = OrderedDict(seen=[], array=np.zeros(2))
    return meter, np.ones(3), np.full((5, 5), 4.0)[:, ::2], more, np.zeros(3)


def test_a_calibration_divides_shows_idle_apart_and_keeps_the_data(quick_meter):
    _, _, a, more, out = given = arguments(quick_meter)
    with sl.Runtime(2, 0, 0) as rt:
        found = rt.calibrate_energy(factor, *given, watts=50)
        assert rt.stats().tasks_by_device == {"cpu": 0}
        assert ((a == 4).all(), more["seen"], more["array"][0], out[0]) == (True, [], 0, 0)
        factor(*given, watts=50).result()
        assert rt.predict(factor, *given, watts=50).joules == pytest.approx(found.joules)
    assert found.joules == pytest.approx(quick_meter.mean_j(None), rel=0.1)
    assert found.idle_w == pytest.approx(20, rel=0.1)
    parts = found.count * found.joules + found.idle_j + found.restoring_j
    assert parts == pytest.approx(found.total_j)
    assert (found.stored, found.too_short, found.why) == (True, False, None)
    assert Store().rates(cpu_hardware(), "idle_watts")[0] == found.idle_w
    assert 20 < Store().rates(cpu_hardware(), "busy_watts")[0] < 20 + 2 * 50 * 1.1


@pytest.mark.thorough
def test_a_simulation_of_this_machine_predicts_the_calibrated_joules(quick_meter):
    with sl.Runtime(1, 0, 0) as rt:
        found = rt.calibrate_energy(factor, *arguments(quick_meter))
        for _ in range(5):
            factor(*arguments(quick_meter))
    with sl.Runtime(simulate=sl.Machine.local(cuda=0, opencl=0)) as simulated:
        for _ in range(10):
            factor(*arguments(quick_meter))
    stats = simulated.stats()
    assert stats.joules == pytest.approx(10 * found.joules + found.idle_w * stats.makespan_s, 0.05)
    with pytest.raises(RuntimeError, match="measures nothing"):
        simulated.energy()


@pytest.mark.thorough
def test_a_frozen_runtime_stores_nothing(quick_meter):
    with sl.Runtime(1, 0, 0, calibrate="freeze") as rt:
        found = rt.calibrate_energy(factor, *arguments(quick_meter))
    assert (found.joules > 0, found.stored, energy_models()) == (True, False, [])
    assert Store().rates(cpu_hardware(), "idle_watts") == []


@pytest.mark.thorough
def test_the_energy_of_resetting_is_subtracted(quick_meter):
    class Costly:
        def __deepcopy__(self, _):
            with quick_meter.load(100, "reset"):
                time.sleep(0.001)
            return self

    @sl.task
    def work(state: sl.InOut):
        with quick_meter.load(200, "work"):
            time.sleep(0.003)

    with sl.Runtime(1, 0, 0) as rt:
        found = rt.calibrate_energy(work, Costly())
    assert found.restoring_j > 0.05 * found.total_j
    assert found.joules == pytest.approx(quick_meter.mean_j("work"), rel=0.15)


@pytest.mark.thorough
def test_a_native_body(quick_meter):
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def body(address):
        ctypes.memset(address, 0, 8)
        with quick_meter.load(40):
            time.sleep(0.001)

    clear, x = sl.task(sl.native(body, "void clear(void *x)"), modes={"x": sl.Out}), np.ones(1)
    with sl.Runtime(1, 0, 0) as rt:
        found = rt.calibrate_energy(clear, x)
    assert (found.joules, x[0]) == (pytest.approx(quick_meter.mean_j(None), rel=0.1), 1)


@pytest.mark.thorough
def test_one_implementation_on_a_device(quick_meter):
    require("opencl")

    @sl.task
    def double(x: sl.InOut):
        raise AssertionError

    @double.on("opencl")
    def hungry(x):
        raise AssertionError

    @double.on("opencl")
    def frugal(x):
        assert (x.get() == 3).all()
        x *= 2
        with quick_meter.load(30):
            time.sleep(0.002)

    x = np.full((4, 4), 3.0).T
    with runtime_with("opencl") as rt:
        with pytest.raises(ValueError, match=r"name one implementation=.*hungry.*frugal"):
            rt.calibrate_energy(double, x, on="opencl")
        found = rt.calibrate_energy(double, x, on="opencl", implementation="frugal")
    assert found.joules == pytest.approx(quick_meter.mean_j(None), rel=0.15)
    assert [(key.kind, key.implementation) for key in energy_models()] == [("opencl", "frugal")]
    assert (x == 3).all()


def test_a_batch_of_the_users_own(quick_meter, rt):
    given = arguments(quick_meter)
    with rt.credit_energy(factor, *given) as found:
        with quick_meter.load(40):
            time.sleep(0.2)
        found.count = 50
    assert found.joules == pytest.approx(quick_meter.truth_j[None] / 50, rel=0.1)
    assert [key.task for key in energy_models()] == ["factor"]


@pytest.mark.thorough
def test_a_batch_too_short_for_the_meter_is_exact_but_not_stored(quick_meter, rt, monkeypatch):
    monkeypatch.setattr("starloom.metering.calibration.TRUSTED_PERIODS", 6)
    with (
        installed(ScriptedMeter(period_s=0.1)) as slow,
        rt.credit_energy(factor, *arguments(slow), count=1) as found,
        slow.load(1000),
    ):
        time.sleep(0.03)
    assert found.joules == pytest.approx(slow.truth_j[None], rel=0.1)
    assert (found.too_short, found.stored, energy_models()) == (True, False, [])
    assert "the meter needs 0.6 s" in found.why


def test_with_no_meter_or_a_dead_one_nothing_is_stored(rt, monkeypatch):
    given, ran = arguments(None), []
    found = rt.calibrate_energy(factor, *given)
    assert (found.joules, found.stored) == (None, False)
    assert "no RAPL zone" in found.why
    monkeypatch.setattr("starloom.energy.tracker._TIMEOUT_S", 0.01)
    with installed(ManualMeter(period_s=0.001)), rt.credit_energy(factor, *given, count=1) as found:
        ran.append(True)
    assert (ran, found.joules, found.why) == ([True], None, "the meter does not advance")
    assert energy_models() == []


def test_a_failing_body_raises_once_and_stores_nothing(quick_meter, rt):
    with pytest.raises(ZeroDivisionError):
        rt.calibrate_energy(sl.task(lambda: 1 / 0))
    with pytest.raises(KeyError), rt.credit_energy(sl.task(int), count=1):
        raise KeyError
    rt.wait()
    assert energy_models() == []


def test_ctrl_c_ends_a_long_batch(quick_meter):
    runs = itertools.count()

    @sl.task
    def step():
        time.sleep(0.001)
        if next(runs) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), sl.Runtime(2, 0, 0) as rt:
            rt.calibrate_energy(step, seconds=3600)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert energy_models() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "cuda"}, "no device 'cuda:0', only cpu"),
        ({"implementation": "other"}, "name one implementation"),
        ({"seconds": 0}, "seconds must be positive"),
    ],
)
def test_bad_requests(rt, options, message):
    with pytest.raises(ValueError, match=message):
        rt.calibrate_energy(factor, *arguments(None), **options)


def test_a_batch_needs_its_count(rt):
    with pytest.raises(ValueError, match="count must be"), rt.credit_energy(factor, *arguments(0)):
        pass
