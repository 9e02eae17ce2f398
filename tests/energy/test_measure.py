"""Windows: nesting, threads, decorators, and meters that misbehave."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from doubles.fake_meters import ManualMeter, installed
from support import run_python

from starloom import energy
from starloom.energy import accumulator, barriers


@pytest.fixture
def meter(sysfs):
    with installed(ManualMeter(period_s=0.001)) as made:
        yield made
    assert "starloom-meter" not in [thread.name for thread in threading.enumerate()]


def test_windows_nest_and_overlap(meter):
    first, second = energy.measure(), energy.measure()
    with energy.measure() as outer:
        meter.counter += 1
        first.__enter__()
        meter.counter += 2
        second.__enter__()
        meter.counter += 4
        first.__exit__(None, None, None)
        meter.counter += 8
        second.__exit__(None, None, None)
    assert (outer.joules, first.joules, second.joules) == (15, 6, 12)


def test_threads_measure_at_once(meter):
    together = threading.Barrier(8, action=lambda: setattr(meter, "counter", meter.counter + 1))

    @energy.measure(on_result=(results := []).append)
    def work(_):
        together.wait(20)

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            list(pool.map(work, range(8)))
    assert [result.joules for result in results] == [1] * 80


def test_a_decorated_function_keeps_its_name_result_and_recursion(meter):
    @energy.measure
    def descend(depth):
        meter.counter += 1
        return depth and 1 + descend(depth - 1)

    @energy.measure()
    async def later():
        await asyncio.sleep(0)
        meter.counter += 5

    assert (descend(3), descend.__name__, descend.energy.joules) == (3, "descend", 4)
    asyncio.run(later())
    assert later.energy.joules == 5


def test_an_exception_passes_through_and_the_window_is_kept(meter):
    @energy.measure
    def broken():
        meter.counter += 2
        raise KeyError

    with pytest.raises(KeyError):
        broken()
    assert broken.energy.joules == 2


def test_misuse(meter):
    m = energy.measure()
    with pytest.raises(RuntimeError, match="nothing has been measured"):
        _ = m.joules
    with m, pytest.raises(RuntimeError, match="already open"):
        m.__enter__()
    with pytest.raises(TypeError, match="meters="):
        energy.measure([meter])
    with pytest.raises(TypeError, match="generator"):
        energy.measure(lambda: (yield))


def test_both_ends_wait_for_pending_work(meter, monkeypatch):
    pending = [100, 7]

    def finish():
        meter.counter += pending.pop(0)

    monkeypatch.setattr("starloom.barriers.barriers", [finish])
    with energy.measure() as m:
        pass
    assert m.joules == 7


def test_only_gpus_in_use_are_synchronized():
    class Driver:
        def __getattr__(self, name):
            return lambda *_: calls.append(name)

        def cuDeviceGetCount(self, count):
            count._obj.value = 3

        def cuDeviceGet(self, device, ordinal):
            device._obj.value = ordinal

        def cuDevicePrimaryCtxGetState(self, device, _, active):
            active._obj.value = device.value == 1

    calls = []
    barriers._wait_for_cuda(Driver())
    assert calls == [
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent_v2",
        "cuCtxSynchronize",
        "cuCtxPopCurrent_v2",
        "cuDevicePrimaryCtxRelease_v2",
    ]


@pytest.mark.parametrize(("period_s", "flagged"), [(0.001, False), (60, True)])
def test_a_short_window_is_flagged(period_s, flagged):
    meter = ManualMeter(period_s=period_s)
    with energy.measure(meters=[meter]) as m:
        meter.counter += 1
        time.sleep(0.03)
    assert (m.joules, m.too_short) == (1, flagged)


def test_a_counter_that_did_not_move_is_not_zero(meter):
    with energy.measure() as m:
        pass
    assert (m.joules, m.too_short) == (None, True)
    assert "did not advance" in m.why


@pytest.mark.parametrize("counter", [None, 5.0], ids=["missing", "stuck"])
def test_power_is_integrated_and_labelled(counter):
    meter = ManualMeter(counter=counter, power=50.0)
    with energy.measure(meters=[meter]) as m:
        time.sleep(0.2)
    assert m.watts == pytest.approx(50, rel=0.2)
    assert m.integrated == ["manual"]


def replay(monkeypatch, meter, script):
    """An accumulator that was read at each (time, counter)."""
    now = [0.0]
    monkeypatch.setattr(accumulator, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    made = accumulator.Accumulator(meter)
    for now[0], meter.counter in script:
        made.read()
    return made


@pytest.mark.parametrize(
    ("ending", "joules", "integrated"),
    [([], 30, True), ([(4, 11)], 40, True), ([(4, 41)], 41, False)],
    ids=["for good", "resumes", "catches up"],
)
def test_a_counter_that_sticks_midway(monkeypatch, ending, joules, integrated):
    made = replay(monkeypatch, ManualMeter(power=10.0), [(1, 10), (2, 10), (3, 10), *ending])
    assert (made.joules, made.integrated) == (joules, integrated)


def test_one_failed_reading_loses_nothing(monkeypatch):
    made = replay(monkeypatch, ManualMeter(), [(1, 10), (2, OSError()), (3, float("nan")), (4, 40)])
    assert (made.joules, made.failure) == (40, None)


@pytest.mark.parametrize(
    ("range_j", "script", "why"),
    [(None, [(1, 10), (2, 3), (3, 50)], "reset"), (262143, [(1, 1), (2000, 5)], "hide a wrap")],
)
def test_a_total_that_cannot_be_known_is_not_guessed(monkeypatch, range_j, script, why):
    assert why in replay(monkeypatch, ManualMeter(range_j=range_j), script).failure


def test_a_later_source_replaces_a_meter_and_explains_its_own_gaps(meter):
    other, gap = ManualMeter(), energy.Missing("rack", "it is unplugged", "Plug it in")
    with installed(other, gap):
        assert energy.find().meters == [other]
        assert gap in energy.find().missing
    assert energy.inventory()["meters"][0]["source"] == "custom"


@pytest.mark.thorough
def test_a_forked_child_can_measure():
    run_python("""
        import os, warnings
        from doubles.fake_meters import ManualMeter
        warnings.simplefilter("ignore")
        meter = ManualMeter()
        with sl.energy.measure(meters=[meter]):
            if not (child := os.fork()):
                with sl.energy.measure(meters=[meter]):
                    meter.polled()
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)
