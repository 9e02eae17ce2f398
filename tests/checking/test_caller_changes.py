"""Arguments that the caller changes before it has them back."""

import inspect
import types
import weakref

import numpy as np
import pytest
from device_tasks import bump, counting, runtime_with
from support import Gate, add, call, fill, total

import starloom as sl


@sl.task
def accumulate(x: sl.Reduce):
    x += 1


def changed(name):
    return pytest.raises(sl.CheckError, match=f"was given argument `{name}")


@pytest.mark.parametrize("use", [total, lambda x: add(x, 1), lambda x: fill(x, 1), accumulate])
@pytest.mark.parametrize("end", ["wait", "drain", "close"])
def test_the_next_wait_raises_once(use, end):
    x = np.zeros((4, 4))
    with sl.Runtime(2, 0, 0, check=True) as rt:
        use(x[:, ::2])
        x[3, 2] = 5
        with changed("x"):
            getattr(rt, end)()


def test_it_names_the_latest_call_that_had_the_array(rt):
    x = np.zeros(4)
    add(x, 1)
    _, line = total(x).result(), inspect.currentframe().f_lineno
    x[0] = 5
    with changed("x") as raised:
        rt.wait(x)
    error = raised.value
    assert (error.kind, error.task, error.site) == (
        "changed argument",
        "total",
        f"{__file__}:{line}",
    )


def test_a_reused_buffer_fails_the_next_task_that_takes_it(rt):
    buffer = np.zeros(4)
    total(buffer)
    buffer[...] = 1
    with changed("x"):
        total(buffer[1:]).result()


def test_only_what_was_handed_back_may_change(rt):
    a = np.zeros((600, 600))
    total(a)
    rt.wait(a[:, :10])
    a[:, :10] = 1
    with rt.acquire(a[:, 10]) as column:
        column[...] = 1
    rt.drain()
    with rt.acquire(a[:, 11], sl.In):
        a[599, 11] = 1
    with changed("x"):
        rt.wait()
    a[...] = 2


def test_arrays_in_containers_futures_and_object_arrays(rt):
    x, boxes, future = np.zeros(2), np.array([None]), call(np.zeros, 2)
    for argument, array in (({"k": [x]}, x), (boxes, boxes), (future, future.result())):
        call(len, argument)
        array[0] = 1
        with changed("args"):
            rt.wait()


def test_an_array_that_was_dropped_meanwhile(rt):
    x = np.zeros(4)
    total(x)
    x[0] = 1
    del x
    with changed("x"):
        rt.wait()


def test_dropped_arrays_are_freed_before_the_wait(monkeypatch):
    monkeypatch.setattr("starloom.checking.caller_changes._FIRST_SWEEP_BYTES", 32 << 10)
    references = []
    with sl.Runtime(1, 0, 0, check=True):
        for _ in range(30):
            x = np.zeros(1024)
            references.append(weakref.ref(x))
            total(x)
        assert references[0]() is None


def test_an_object_that_is_changed_before_a_task_that_never_runs(rt):
    log, note = [], sl.task(lambda items: items.append(1), modes={"items": sl.InOut})
    failed = call(lambda: 1 / 0)
    failed.exception()
    note(log)
    log.clear()
    note.options(after=failed)(log)
    with pytest.raises(sl.CheckError, match="writes argument `items`"):
        rt.wait()


def test_plain_values_may_change_after_the_call(rt):
    read = sl.task(lambda options, box: options["step"] + box.step + extra)
    options, box, futures = {}, types.SimpleNamespace(), []
    for extra in range(3):
        options["step"] = box.step = extra
        futures.append(read(options, box))
    rt.wait()
    assert [future.result() for future in futures] == [0, 3, 6]


def test_what_a_task_writes_may_change_only_after_some_wait(rt):
    log, count = [], 0

    @sl.task
    def note(items: sl.InOut):
        nonlocal count
        items.append(count := count + 1)

    note(log).result()
    log.append("waited")
    count = 10
    note(log)
    log.clear()
    with pytest.raises(sl.CheckError, match="writes argument `items`, and the caller changed it"):
        rt.wait()
    note(log)
    count = 0
    with pytest.raises(sl.CheckError, match="writes closure variable `count`"):
        rt.wait()


def test_an_array_in_an_object_or_closure_is_handed_back_by_any_wait(rt):
    box, table = types.SimpleNamespace(x=np.zeros(2)), np.zeros(2)
    read = sl.task(lambda box: box.x[0] + table[0])
    for array, name in ((box.x, "argument `box.x`"), (table, "closure variable `table`")):
        read(box).result()
        array += 1
        rt.wait()
        read(box)
        array += 1
        with pytest.raises(sl.CheckError, match=f"was given {name}"):
            rt.wait()
    read(box), total(table).result()
    table += 1
    with pytest.raises(sl.CheckError, match="then changed"):
        rt.wait()


def test_while_the_task_is_held_up(rt, impatient):
    x, y = np.zeros(2), np.zeros(2)
    with rt.acquire(y):
        future = call(np.copyto, np.zeros(2), x, "no", y)
        x[0] = 1
    with changed("args"):
        future.result()
    with Gate(y):
        future = sl.task(lambda x, y: None, modes={"x": sl.InOut})(x, y)
        x[0] = 2
    with changed("x"):
        future.result()
    rt.wait()
    with Gate(x, sl.In) as gate:
        x[0] = 3
    with pytest.raises(sl.CheckError, match="`data`, which changed while the task ran"):
        gate.future.result()


def test_a_task_s_failure_comes_first_and_neither_is_lost():
    x = np.zeros(2)
    rt = sl.Runtime(1, 0, 0, check=True).open()
    call(lambda x: 1 / 0, x)
    x[0] = 1
    with pytest.raises(ZeroDivisionError) as raised:
        rt.close()
    assert "which was then changed" in raised.value.__notes__[-1]


def test_data_that_a_device_wrote(kind):
    x = counting(4)
    with runtime_with(kind, check=True) as rt:
        bump.options(on=kind)(x)
        x[0] = 9
        with changed("x"):
            rt.wait()
