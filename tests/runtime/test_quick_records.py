"""Short calls on objects that hold only arrays and scalars, against the same calls on a worker."""

import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
from outside import GIL_IS_OFF
from support import PATIENCE_S, Gate, run_at_its_call, together

import starloom as sl
from starloom.data.arguments import objects

pytestmark = [
    pytest.mark.skipif(GIL_IS_OFF, reason="without the GIL nothing is serial"),
    pytest.mark.timeout(60),
    pytest.mark.usefixtures("as_if_no_test_had_imported_jax"),
]


def record_class(**options):
    @dataclass(**options)
    class Record:
        x: np.ndarray
        y: np.ndarray
        k: float

    return Record


CLASSES = [record_class(), record_class(slots=True), record_class(unsafe_hash=True)]


def step(source: sl.In, target: sl.InOut, how=0):
    target.x[...] = source.k * source.x
    match how:
        case 1:
            raise ValueError("planted")
        case 2:
            source.x[0] = 0
        case 3:
            source.k = 0
        case 4:
            source.y = target.y
        case 5:
            source.x.resize((2, 2))
        case 6:
            target.k += 1
        case 7:
            target.y = source.y
        case 8:
            target.y = source.y[1:]
        case 9:
            target.x, target.y = target.y, target.x
        case 10:
            target.k = source
        case 11:
            target.k = 7
            raise ValueError("planted")
    return [source.x, source, target, target.y, source.x + 1][how - 12] if how >= 12 else None


def observe(kind, how, scheduler):
    source, target = kind(np.arange(4.0), np.ones(4), 2.0), kind(np.zeros(4), np.zeros(4), 0.0)
    task = sl.task(step)

    def describe(value):
        if isinstance(value, np.ndarray):
            shares = [np.shares_memory(value, each) for each in arrays]
            return value.tolist(), value.flags.writeable, shares, [value is each for each in arrays]
        if isinstance(value, kind):
            return value is source, value is target, *map(describe, (value.x, value.y, value.k))
        return value

    arrays = [source.x, source.y, target.x, target.y]
    with sl.Runtime(2, 0, 0, scheduler=scheduler):
        if scheduler == "auto":
            run_at_its_call(lambda: task(source, target, 0))
        future = task(source, target, how)
        later = sl.task(lambda record: record.x.sum())(target)
        error, later_error = future.exception(), later.exception()
        result = describe(future.result()) if error is None else str(error).partition("Raised")[0]
    return type(error), result, type(later_error), describe(source), describe(target)


@pytest.mark.parametrize("how", range(17))
@pytest.mark.parametrize("kind", CLASSES, ids=["dict", "slots", "hashable"])
def test_whatever_a_body_does_comes_out_as_on_a_worker(kind, how):
    assert observe(kind, how, "auto") == observe(kind, how, "eager")


def test_a_record_that_is_given_twice_or_shares_an_array(rt):
    task, kind = sl.task(step), CLASSES[0]
    source, target = kind(np.ones(4), np.ones(4), 2.0), kind(np.zeros(4), np.zeros(4), 3.0)
    run_at_its_call(lambda: task(source, target))
    task(target, target).result()
    assert target.x.tolist() == [6] * 4
    source.x = target.x
    task(source, target).result()
    assert target.x.tolist() == [12] * 4


def test_a_record_is_read_after_the_task_that_changes_it(rt, monkeypatch):
    kind = record_class(unsafe_hash=True)
    record, get = kind(np.ones(4), np.ones(4), 1.0), sl.task(lambda record: record.k)
    run_at_its_call(lambda: get(record))
    go_on = threading.Event()

    @sl.task
    def change(record: sl.InOut):
        assert go_on.wait(PATIENCE_S)
        record.k = 2.0

    def while_it_is_copied(value, attributes=objects.attributes):
        go_on.set()
        time.sleep(0.1)
        return attributes(value)

    changed = change(record)
    monkeypatch.setattr(objects, "attributes", while_it_is_copied)
    future = get(record)
    go_on.set()
    assert (changed.result(), future.result()) == (None, 2.0)


def test_a_record_waits_for_a_task_on_one_of_its_arrays(rt):
    record, get = CLASSES[0](np.ones(4), np.ones(4), 1.0), sl.task(lambda record: record.k)
    run_at_its_call(lambda: get(record))
    with Gate(record.y[1:]):
        assert not get(record).done()


def test_another_threads_call_never_sees_a_record_half_changed(rt):
    @sl.task
    def change(record: sl.InOut, size):
        record.k = size
        np.sin(np.ones(size))  # which releases the GIL
        record.k = 1

    def look_meanwhile():
        while record.k == 1 and not is_over.is_set():
            time.sleep(0.001)
        return sl.task(lambda record: record.k)(record).result()

    def program():
        run_at_its_call(lambda: change(record, 1))
        change(record, 5_000_000).result()
        is_over.set()

    record, is_over = CLASSES[0](np.ones(4), np.ones(4), 1), threading.Event()
    assert together(program, look_meanwhile)[1] == 1


def test_threads_that_replace_a_records_array_exclude_each_other():
    @sl.task
    def increment(record: sl.InOut):
        record.x = record.x + 1  # which releases the GIL

    look = sl.task(lambda record: record.x.min() == record.x.max())

    def program():
        for _ in range(700):
            increment(record)
            agree.append(look(record).result())
            time.sleep(0)

    record, agree = CLASSES[0](np.zeros(2000), np.zeros(1), 0.0), []
    with sl.Runtime(2, 0, 0):
        threads = [threading.Thread(target=program) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (record.x == 2100).all()
    assert agree == [True] * 2100
