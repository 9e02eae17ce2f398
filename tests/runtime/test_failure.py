import inspect
import time

import numpy as np
import pytest
from support import Gate, add, call, fail, fill, total

import starloom as sl


def skipped(future):
    return isinstance(future.exception(), sl.DependencyError)


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("method", ["wait", "drain", "close"])
def test_the_original_exception_is_raised_once_with_its_site(method, error):
    error = type(error)(*error.args)
    with sl.Runtime(2) as rt:
        line = inspect.currentframe().f_lineno + 1
        fail(None, error)
        other = call(int)
        with pytest.raises(type(error)) as caught:
            getattr(rt, method)()
    assert caught.value is error
    assert error.__notes__ == [f"Raised by task fail(), submitted at {__file__}:{line}"]
    assert caught.traceback[-1].name == "fail"
    assert other.result() == 0


@pytest.mark.parametrize("already_failed", [False, True])
def test_only_tasks_that_need_the_missing_data_are_skipped(rt, already_failed):
    @sl.task
    def fail_with_input(source, target: sl.Out):
        raise ValueError("planted")

    @sl.task
    def assign(source, target: sl.Out):
        target[...] = source.sum()

    source, x, y = np.ones(1), np.zeros(4), np.zeros(1)
    with Gate(source) as gate:
        failed = fail_with_input(source, x[:2])
        if already_failed:
            gate.opened.set()
            failed.exception()
        stopped = [assign(x[1:], y), total(y), call(str, failed), call.options(after=failed)(int)]
        going_on = [total(x[2:]), add(source, 1)]
    assert all(map(skipped, stopped))
    assert all(future.exception().__cause__ is failed.exception() for future in stopped)
    assert [future.exception() for future in going_on] == [None, None]


def test_failures_are_raised_in_submission_order_unless_seen(rt):
    @sl.task
    def fail_after(seconds, name):
        time.sleep(seconds)
        raise ValueError(name)

    fail_after(0.05, "first")
    seen = fail_after(0, "seen")
    fail_after(0, "third")
    seen.exception()
    for name in ("first", "third"):
        with pytest.raises(ValueError, match=name):
            rt.wait()
    rt.wait()


def test_a_failure_is_seen_as_the_cause_of_a_dependency_error(rt):
    x = np.zeros(1)
    assert skipped(total(total(fail())))
    fail(x)
    with pytest.raises(sl.DependencyError), rt.acquire(x):
        pass
    fail(error=KeyError("unseen"))
    with pytest.raises(KeyError, match="unseen"):
        rt.drain()
    rt.wait()


def test_wait_hands_data_back_and_drain_does_not(rt):
    x, y = np.ones(2), np.ones(2)
    fail([x, y])
    with pytest.raises(ValueError, match="planted"):
        rt.drain()
    assert skipped(total(x))
    rt.wait(x)
    assert total(x).result() == 2
    assert skipped(total(y))
    rt.wait()
    assert total(y).result() == 2


def test_out_repairs_exactly_what_it_overwrites(rt):
    a = np.zeros((4, 4))
    fail(a).exception()
    fill(a[:, :2], 1)
    assert total(a[1:3, :2]).result() == 4
    assert skipped(total(a[0]))
    fill(a[:, 2:], 2)
    assert total(a).result() == 24


@pytest.mark.parametrize("mode", [sl.Commute, sl.Reduce])
def test_a_failed_update_spoils_its_group(rt, mode):
    @sl.task(modes={"x": mode})
    def update(x, divisor):
        x += 1 / divisor

    x = np.zeros(1)
    with Gate(x):
        for divisor in (1, 0, 1, 1):
            update(x, divisor)
    reader = total(x)
    with pytest.raises(ZeroDivisionError):
        rt.wait()
    assert skipped(reader)
    fill(x, 0)
    update(x, 1)
    assert total(x).result() == 1


def test_a_failing_reduction_operator_fails_a_task(rt):
    update = sl.task(lambda x: None, modes={"x": sl.reduction(lambda a, b: 1 / 0, 0)})
    update(x := np.zeros(1))
    reader = total(x)
    with pytest.raises(ZeroDivisionError):
        rt.wait()
    assert skipped(reader)


def test_a_failed_update_of_a_result_is_not_returned(rt):
    with Gate(x := np.zeros(1)):
        made = call(np.copy, x)
        update = fail(made)
    with pytest.raises(sl.DependencyError):
        made.result()
    assert skipped(total(made))
    update.exception()
    rt.wait(made)
    assert made.result() == 0


def test_acquire_refuses_bad_data_unless_it_overwrites(rt):
    fail(x := np.zeros(1)).exception()
    with pytest.raises(sl.DependencyError), rt.acquire(x, sl.InOut):
        pass
    assert skipped(total(x))
    with rt.acquire(x, sl.Out) as array:
        array[...] = 5
    assert total(x).result() == 5


def test_new_arrays_do_not_inherit_a_failure_through_reused_addresses(rt):
    fail(x := np.zeros(1)).exception()
    spoil = sl.task(lambda x, out: None, modes={"out": sl.Out})
    for _ in range(200):
        assert skipped(spoil(x, np.ones(8)))
        assert total(np.ones(8)).result() == 8


def test_an_error_in_the_block_is_not_hidden_and_earlier_tasks_finish():
    x = np.zeros(1)

    def program():
        with sl.Runtime(1):
            fail()
            call(time.sleep, 0.02)
            add(x, 1)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="planted"):
        program()
    assert x == 1
