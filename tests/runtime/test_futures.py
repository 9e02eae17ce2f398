import asyncio
import sys
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from support import PATIENCE_S, Gate, add, call, eventually, fail, fill, stays_pending, total

import starloom as sl


def test_without_a_runtime_a_call_runs_at_once():
    x = np.zeros(2)
    future = add(x, 1)
    assert future.done()
    assert list(x) == [1, 1]
    assert (future.result(), future.exception(), future.cancel()) == (None, None, False)
    with pytest.raises(ValueError, match="planted"):
        fail(x)


def test_a_future_arrives_as_its_value_under_the_parameters_mode(rt):
    with Gate(x := np.ones(2)):
        made = call(np.copy, x)
        before = total(made)
        add(made, 1)
        writable = call(lambda box: box["k"].flags.writeable, {"k": made})
    assert (before.result(), total(made).result(), writable.result()) == (2, 4, False)


def test_result_waits_for_tasks_that_update_the_value(rt):
    @sl.task
    def slow_add(x: sl.InOut):
        time.sleep(0.02)
        x += 1

    made = call(np.zeros, 1)
    for expected in (1, 2):
        slow_add(made)
        assert made.result() == expected


def test_a_future_and_its_value_are_the_same_data(rt):
    with Gate(x := np.zeros(4)):
        made = call(np.copy, x)
        reader = Gate(made, sl.In)
    with reader:
        value = made.result(PATIENCE_S)
        assert total(value).result(PATIENCE_S) == 0
        assert stays_pending(fill(value[1:3], 1))
    assert total(made).result() == 2


def test_a_future_outlives_its_runtime():
    with sl.Runtime(1):
        made = call(np.zeros, 2)
        add(made, 1)
        failed = fail()
        failed.exception()
    add(made, 1)
    with sl.Runtime(1):
        add(made, 1)
        assert isinstance(total(failed).exception(), sl.DependencyError)
    assert list(made.result()) == [3, 3]
    with pytest.raises(sl.DependencyError):
        total(failed)


def test_a_read_only_result_cannot_be_written(rt):
    with Gate(x := np.zeros(1)):
        update = add(call(lambda _: np.frombuffer(bytes(8)), x), 1)
    assert isinstance(update.exception(), sl.AccessError)


def test_timeouts(rt):
    with Gate() as gate:
        for wait in (gate.future.result, gate.future.exception):
            with pytest.raises(TimeoutError):
                wait(timeout=0.01)


def test_cancelling_stops_dependants_and_keeps_the_order(rt):
    x, notified = np.zeros(1), []
    with Gate(x) as gate:
        victim = add(x, 1)
        victim.add_done_callback(notified.append)
        dependants = total(x), call(str, victim)
        overwriter = fill(x, 7)
        assert not gate.future.cancel()
        assert victim.cancel()
        assert victim.done()
        assert victim.cancelled()
        assert notified == [victim]
        with pytest.raises(CancelledError):
            victim.result()
        assert stays_pending(overwriter)
    rt.wait()
    for dependant in dependants:
        with pytest.raises(sl.DependencyError, match=r"add\(\).*was cancelled"):
            dependant.result()
    assert x == 7
    assert rt.stats().tasks_by_device["cpu"] == 2


def test_callbacks_have_run_when_wait_returns(rt):
    seen = []
    with Gate(x := np.ones(1)):
        future = total(x)
        future.add_done_callback(lambda f: (time.sleep(0.02), seen.append(f.result())))
        future.add_done_callback(lambda _: seen.append("second"))
    rt.wait()
    future.add_done_callback(lambda _: seen.append("at once"))
    assert seen == [1, "second", "at once"]


def test_callbacks_may_submit_and_wait():
    x = np.zeros(1)

    def again(_):
        if total(x).result() < 20:
            add(x, 1).add_done_callback(again)

    with sl.Runtime(1, window=1), Gate(x):
        add(x, 1).add_done_callback(again)
    assert x == 20


def test_a_failing_callback_is_reported_and_harms_nothing(rt, monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    with Gate() as gate:
        gate.future.add_done_callback(lambda _: 1 / 0)
    assert eventually(lambda: reports == [ZeroDivisionError])
    assert call(int).result() == 0


def test_await_leaves_the_event_loop_free(rt):
    async def main():
        gate = Gate(x := np.ones(3))
        asyncio.get_running_loop().call_later(0.01, gate.opened.set)
        assert await asyncio.gather(total(x), call(int)) == [3, 0]
        with pytest.raises(ValueError, match="planted"):
            await fail()

    asyncio.run(main())


def test_a_future_has_no_truth_value():
    with pytest.raises(TypeError, match="result"):
        bool(call(bool))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda future: future == 0,
        lambda future: 0.5 != future,  # noqa: SIM300
        lambda future: future == np.zeros(2),
        lambda future: np.zeros(2) == future,
        np.asarray,
        lambda future: np.sum([future, future]),
    ],
)
def test_a_future_is_not_taken_for_its_value(misuse):
    with pytest.raises(TypeError, match="result"):
        misuse(call(int))


def test_futures_are_compared_and_stored_by_identity():
    first, second = call(int), call(int)
    assert [None, "", second, first].index(first) == 3
    assert {first: 1, second: 2}[second] == 2
    grid = np.array([[first, second]], dtype=object)
    assert grid.shape == (1, 2)
    assert grid[0, 1] is second
    grid[0, 1] = first
    assert grid[0, 1] is first
