"""Ctrl-C at each step of the calls that wait or save, with the exceptions kept."""

import concurrent.futures as cf
import gc
import threading
from functools import partial

import numpy as np
import pytest
from doubles.fake_meters import ManualMeter
from interrupting import interrupt_at_random, interrupt_each_step, shares
from outside import module
from support import PATIENCE_S, add, call, fail, positive_definite, together, total
from threadpoolctl import threadpool_info

import starloom as sl
from starloom import keep_alive
from starloom.models import Footprint, Key, Store, Summary
from starloom.runtime.registry import open_runs


def assert_usable(rt, x):
    """From another thread too, which a lock that is still held would stop."""

    def use():
        rt.wait()
        x[...] = 5
        add(x, 1)
        with rt.acquire(x) as array:
            array += 1
        assert total(x).result() == 7 * x.size
        rt.wait()

    use()
    together(use)


def process_state():
    keep_alive.cache.clear()
    threads = {t for t in threading.enumerate() if t.name != "starloom-keep-alive"}
    blas = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    return dict(open_runs), threads, blas, gc.isenabled()


def acquire(rt, x):
    with rt.acquire(x) as array:
        array += 1


def submit_and_shut_down(rt, x, **how):
    with rt.executor() as pool:
        futures = [pool.submit(int) for _ in range(4)] + [pool.submit(add, x, 1)]
        futures[-2].cancel()
        futures[0].result(), futures[-1].exception()
        pool.shutdown(**how)


def open_another(rt, x):
    inner = sl.Runtime(1, 0, 0)
    with inner:
        add(x, 1)


CALLS = {
    "wait": lambda rt, x: rt.wait(x),
    "wait for all": lambda rt, x: rt.wait(),
    "drain": lambda rt, x: rt.drain(),
    "acquire": acquire,
    "gather": lambda rt, x: rt.gather(x),
    "result": lambda rt, x: total(x).result(),
    "a new task": lambda rt, x: sl.task(lambda x: x[0])(x).result(),
    "a full window": lambda rt, x: [add(x, 1) for _ in range(6)],
    "executor": submit_and_shut_down,
    "executor, cancelling": partial(submit_and_shut_down, cancel_futures=True),
    "a nested runtime": open_another,
}


@shares
@pytest.mark.parametrize("check", [False, True], ids=["", "check"])
@pytest.mark.parametrize("name", CALLS)
def test_an_open_runtime_stays_usable(name, check, share):
    x = np.zeros(4)

    def prepare():
        add(x, 1)
        return rt, x

    def check_state(rt, x):
        assert list(open_runs.values()) == [rt._run]
        assert_usable(rt, x)

    with sl.Runtime(2, 0, 0, window=4, check=check) as rt:
        CALLS[name](rt, x)
        rt.wait()
        assert interrupt_each_step(CALLS[name], check_state, share, prepare)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("times", [10, pytest.param(300, marks=pytest.mark.thorough)])
def test_real_signals(name, times):
    x = np.zeros(4)
    with sl.Runtime(2, 0, 0, window=4) as rt:

        def action():
            add(x, 1)
            CALLS[name](rt, x)

        action()
        interrupt_at_random(action, lambda: assert_usable(rt, x), times)
        assert list(open_runs.values()) == [rt._run]


def test_an_interrupted_wait_loses_no_failure(rt):
    def prepare():
        sl._core.wait_for(fail())
        return ([],)

    def action(seen):
        try:
            rt.wait()
        except ValueError as error:
            seen += [error]

    def check(seen):
        if not seen:
            with pytest.raises(ValueError, match="planted"):
                rt.wait()

    assert interrupt_each_step(action, check, 1, prepare, shielded_share=1)


@shares
def test_every_future_of_an_interrupted_executor_ends(share):
    def action(pool, futures):
        for _ in range(4):
            futures.append(pool.submit(int))
        futures.append(pool.submit(call, int))
        futures[-1].cancel(), futures[-2].cancel(), futures[0].result()

    def check(pool, futures):
        futures += [pool.submit(int) for _ in range(4)]
        assert not cf.wait(futures, PATIENCE_S).not_done
        pool.shutdown()

    with sl.Runtime(2, 0, 0, window=4) as rt:
        assert interrupt_each_step(action, check, share, lambda: (rt.executor(), []))


@shares
@pytest.mark.parametrize("traced", [False, True])
def test_a_block_ends_closed_with_its_records_saved(traced, share, tmp_path_factory):
    def prepare():
        Store().clear()
        folder = tmp_path_factory.mktemp("trace") if traced else None
        return sl.Runtime(1, 0, 0, trace=folder), folder, []

    def action(runtime, folder, finished):
        with runtime:
            finished.append(total(np.ones(2)).result())
            with sl.region("a region"):
                pass

    def check(runtime, folder, finished):
        assert process_state() == before
        if finished:
            assert [listing.samples for listing in Store().models("total")] == [1]
        if finished and traced:
            trace = sl.trace.load(folder)
            assert trace.tasks["name"].to_pylist() == ["total"]

    action(*prepare())
    before = process_state()
    assert interrupt_each_step(action, check, share, prepare)


@shares
def test_an_interrupted_open_leaves_nothing_and_can_be_repeated(share):
    def action(runtime, opened):
        opened.append(runtime.open())

    def check(runtime, opened):
        if not opened:
            assert process_state() == before
            runtime.open()
        assert_usable(runtime, np.zeros(2))
        runtime.close()

    def prepare():
        runtimes.append(sl.Runtime(1, 0, 0))
        return runtimes[-1], []

    runtimes, before = [], process_state()
    assert interrupt_each_step(action, check, share, prepare)
    runtimes[-1].close()


@shares
def test_an_interrupted_close_closes(share):
    def prepare():
        runtime = sl.Runtime(1, 0, 0).open()
        add(np.zeros(2), 1)
        return (runtime,)

    def check(runtime):
        assert process_state() == before

    before = process_state()
    assert interrupt_each_step(lambda runtime: runtime.close(), check, share, prepare)


def leaves_the_process_as_it_was(action, share, is_open):
    def check():
        if is_open:
            rt.wait()
        action()
        assert process_state() == before

    rt = sl.Runtime(2, 0, 0)
    try:
        if is_open:
            rt.open()
        action()
        before = process_state()
        assert interrupt_each_step(action, check, share)
        interrupt_at_random(action, check, 4 + int(30 * share))
    finally:
        rt.close()


@pytest.mark.thorough
@shares
@pytest.mark.parametrize("is_open", [False, True])
def test_linear_algebra(is_open, share):
    a = positive_definite(4)

    def action():
        factor = sl.linalg.cholesky(a, tile=2)
        assert np.allclose(factor @ factor.T, a)

    leaves_the_process_as_it_was(action, share, is_open)


@pytest.mark.thorough
@shares
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("watched", [False, True])
def test_a_dask_graph(watched, is_open, share):
    callbacks = module("dask.callbacks")
    graph = {"a": (abs, -1), "b": (abs, -2), "c": (max, "a", "b")}
    allocator = np._core.multiarray.get_handler_name()

    def action():
        assert callbacks.Callback.active == ({watcher} if watched else set())
        assert np._core.multiarray.get_handler_name() == allocator
        assert sl.dask.get(graph, "c", num_workers=2) == 2

    watcher = (None, None, None, lambda *_: None, None)
    with callbacks.add_callbacks(*[watcher] * watched):
        leaves_the_process_as_it_was(action, share, is_open)


@shares
def test_a_save_is_whole_or_not_made(share):
    key, sizes = Key("t", "i", "c", "h", "cpu"), [Footprint.of_size(n) for n in (1, 2)]

    def action():
        Store().add([(key, size, Summary(1, 1.0), False) for size in sizes])
        Store().load(key)

    def check():
        together(action)
        assert len({summary.count for summary in Store().entries(key).values()}) == 1

    action()
    assert interrupt_each_step(action, check, share)


@shares
def test_a_window_of_energy(rt, share):
    def action():
        with window:
            meter.counter += 1
            call(int)
            assert window.joules == 1

    def check():
        assert "starloom-meter" not in [thread.name for thread in threading.enumerate()]
        together(action)

    meter = ManualMeter(period_s=0.001)
    window = sl.energy.measure(meters=[meter])
    action()
    assert interrupt_each_step(action, check, share)


@shares
def test_a_window_of_counters(rt, share):
    counts = sl.counters.measure("page-faults")

    def action():
        with counts:
            call(int)

    action()
    assert interrupt_each_step(action, action, share)
