"""Correct programs get no finding, and the results that they get without checking."""

import functools
import io
import logging
import os
import queue
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from device_tasks import runtime_with
from memory import test_device_oracle
from runtime import test_oracle
from support import (
    ROOT,
    Gate,
    add,
    assert_close,
    call,
    eventually,
    fill,
    positive_definite,
    run_python,
    total,
)

import starloom as sl

RUNS = 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
def test_random_programs(rt, seed):
    assert test_oracle.run_program(seed, rt) == test_oracle.run_program(seed, None)


@pytest.mark.thorough
@pytest.mark.parametrize("cap", [2 * 12 * 12 * 8, None])
def test_random_programs_with_a_device(kind, cap):
    with runtime_with(kind, cpus=2, device_memory=cap, check=True) as rt:
        checked = test_device_oracle.run_program(0, rt, kind)
    assert checked == test_device_oracle.run_program(0, None, kind)
    assert rt.stats().tasks_by_device[kind] > 30


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f8", "c8", "O", "U2", "u1,f8", "M8[s]"])
def test_any_values_in_any_layout(rt, dtype, tmp_path):
    @sl.task
    def copy(pairs, targets: sl.Out):
        for source, target in zip(pairs["sources"], targets, strict=True):
            target[...] = source

    noise = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 2000)
    source = noise.astype(dtype)
    if source.dtype.kind in "fc":
        source[::3] = np.nan
    target = np.zeros_like(source)
    if not source.dtype.hasobject:
        target = np.memmap(tmp_path / "file", source.dtype, "w+", shape=source.shape)
    cuts = [np.s_[0, ...], np.s_[:0], np.s_[1::2], np.s_[-2:1:-2]]
    copy({"sources": [source[cut] for cut in cuts]}, [target[cut] for cut in cuts])
    copy({"sources": [target[1:]]}, [target[:-1]])
    rt.wait()
    np.testing.assert_array_equal(target[:-1], source[1:])


def test_side_effects_happen_once(rt, capsys, caplog):
    calls, state, lock = [], {"count": 0}, threading.Lock()

    class Tally:
        everywhere = 0

        def note(self):
            Tally.everywhere += 1
            self.own = getattr(self, "own", 0) + 1

    tally, count = Tally(), 0

    @sl.task
    def noisy(out: sl.Out):
        global RUNS
        nonlocal count
        with lock:
            RUNS, count = RUNS + 1, count + 1
        calls.append(count)
        state["count"] += 1
        tally.note()
        noisy.calls += 1
        print("ran")
        logging.getLogger("noisy").warning("ran")
        out[...] = count

    noisy.on("cpu")(noisy.__wrapped__)
    x, before, noisy.calls = np.zeros(3), RUNS, 0
    for _ in range(3):
        noisy(x)
    rt.wait()
    assert (calls, list(x)) == ([1, 2, 3], [3, 3, 3])
    assert {RUNS - before, count, state["count"], tally.own, Tally.everywhere, noisy.calls} == {3}
    assert (capsys.readouterr().out, len(caplog.records)) == ("ran\n" * 3, 3)


def test_effects_outside_happen_once(rt, tmp_path):
    class Items(queue.Queue):
        pass

    path, stream, items = tmp_path / "log", io.StringIO(), Items()

    def append(out):
        with open(path, "a") as file:
            print("x", file=file)

    effects = [append, lambda _: print("x", file=stream), lambda _: items.put(1)]
    for effect in effects * 2:
        sl.task(lambda out, effect: (effect(out), out.fill(1)), modes={0: sl.Out})(
            np.ones(1), effect
        )
    rt.wait()
    assert (path.read_text(), stream.getvalue(), items.qsize()) == ("x\nx\n", "x\nx\n", 2)


@pytest.mark.parametrize(("repeatable", "runs"), [(True, [5, 2, 2]), (False, [1, 1, 1])])
def test_how_often_a_body_runs(rt, repeatable, runs):
    memo = functools.lru_cache(0)(abs)  # it counts its calls where no description looks

    @sl.task(repeatable=repeatable)
    def counted(out: sl.Out):
        out[...] = memo(0)

    for expected in runs:
        memo.cache_clear()
        counted(np.zeros(2)).result()
        assert memo.cache_info().misses == expected


@dataclass
class Fields:
    u: np.ndarray
    steps: list


def test_closures_objects_futures_and_marks_mean_what_they_do_unchecked():
    def program(check):
        log, shared, sums, state = [], [], np.zeros(2), Fields(np.ones(3), [])
        with sl.Runtime(2, 0, 0, check=check) as rt:
            three, mark = call(abs, -3), sl.opaque(shared)

            @sl.task
            def step(state: sl.InOut, out: sl.Out, more):
                state.u *= three + more["k"].u + turn
                state.steps.append(turn)
                log.append(len(log))
                sums[turn % 2] += 1
                out[...] = state.u

            @sl.task
            def spy(out: sl.Out):
                mark.append(1)
                out[...] = 1

            outs = np.zeros((4, 3))
            for turn in range(3):
                step(state, outs[turn], {"k": Fields(call(abs, turn), [])})
            spy(outs[3])
            rt.wait()
        return outs.tolist(), state.steps, log, shared, sums.tolist()

    assert program(True) == program(False)
    assert program(True)[1:] == ([0, 1, 2], [0, 1, 2], [1], [2, 1])


def test_a_change_with_no_mode_is_the_error_that_it_is_unchecked(rt):
    @sl.task
    def sloppy(state, out: sl.Out, how):
        out[...] = 1
        state.steps.append(1) if how == "list" else state.u.fill(2)

    state = Fields(np.ones(2), [])
    for how in ("list", "array"):
        assert isinstance(sloppy(state, np.zeros(1), how).exception(), sl.AccessError)
    assert (state.steps, list(state.u)) == ([], [1, 1])


def test_a_buffer_may_be_freed_before_the_wait(rt):
    for size in (64, 1 << 20, 40 << 20):  # the last goes back to the system
        call(len, memoryview(bytearray(size))).result()
    rt.wait()


def test_a_written_buffer_may_grow(rt):
    data = bytearray(8)

    @sl.task
    def grow(out: sl.Out):
        data.extend(bytes(1 << 20))
        out[...] = len(data)

    x = np.zeros(1)
    grow(x), grow(x)
    rt.wait()
    assert x[0] == len(data) == 8 + (2 << 20)


def test_random_numbers_are_those_of_an_unchecked_run():
    def program(check):
        rng, own = np.random.default_rng(0), random.Random(0)
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)

        @sl.task
        def draw(out: sl.Out):
            out[...] = rng.random(), own.random(), np.random.rand(), random.random()  # noqa: NPY002

        x = np.zeros((3, 4))
        with sl.Runtime(1, 0, 0, check=check):
            for row in x:
                draw(row).result()
        return x.tolist()

    assert program(True) == program(False)


def test_unseeded_random_numbers_are_no_finding(rt):
    def toss(out: sl.Out):
        out[...] = os.urandom(1)[0] % 2

    for _ in range(10):
        task = sl.task(toss)
        task.on("cpu")(toss)
        task(np.zeros(1, bool)).result()


def test_tasks_that_wait_for_the_program_or_for_each_other(rt, impatient):
    a, barrier = np.zeros((2, 4)), threading.Barrier(2)

    @sl.task
    def meet(row: sl.InOut):
        barrier.wait(20)
        row += 1

    meet(a[0]), meet(a[1])
    rt.wait()
    with Gate(a[0]):
        add(a[0], 1)
        assert fill(a[0], 9).cancel()
        a[1] = 5
    with rt.acquire(a[1]) as row:
        add(a[1], 1)
        row += 1
    rt.wait()
    assert a[:, 0].tolist() == [2, 7]


def test_threads_that_share_a_matrix(rt):
    a = np.zeros((4, 16))

    def work(row):
        for _ in range(20):
            add(row, 1)
            rt.wait(row)
            row += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, a))
    assert (a == 40).all()


def test_a_thread_that_goes_on_calling_as_the_runtime_closes():
    x, stop = np.zeros(1), threading.Event()

    def work():
        while not stop.is_set():
            add(x, 1).result()

    with ThreadPoolExecutor(1) as pool:
        try:
            with sl.Runtime(2, 0, 0, check=True) as rt:
                working = pool.submit(work)
                assert eventually(lambda: rt.stats().tasks_by_device["cpu"] > 2)
        finally:
            stop.set()
        working.result()


def test_the_caller_may_refill_a_list_of_arrays_and_read_what_is_read(rt):
    items, x = [np.ones(2)], np.ones(2)
    first = call(len, items)
    items.append(x)
    assert (first.result(), call(len, items).result()) == (1, 2)


def test_an_inner_runtime_may_write_what_the_outer_one_had(rt):
    x = np.zeros(2)
    add(x, 1)
    with sl.Runtime(1, 0, 0):
        add(x, 1)
    assert total(x).result() == 4


def test_linalg_hands_back_its_inputs(rt):
    a = positive_definite(40)
    expected = np.linalg.cholesky(a)
    add(a, 0)
    assert_close(sl.linalg.cholesky(a, tile=16), expected)
    a[...] = positive_definite(40)
    add(a, 0)
    assert_close(sl.linalg.cholesky(a, tile=16, overwrite=True), expected)
    a[...] = 0


@pytest.mark.thorough
def test_a_dask_graph(rt):
    array = pytest.importorskip("dask.array")
    assert array.ones(100, chunks=10).sum().compute(scheduler=sl.dask.get) == 100


def test_the_executor(rt):
    x = np.zeros(2)
    add(x, 1)
    with rt.executor() as executor:
        executor.submit(add, x, 1).result()
        assert list(executor.map(abs, [-1, -2])) == [1, 2]
    rt.wait()
    assert x[0] == 2


@pytest.mark.thorough
def test_a_trace_has_the_callers_lines_and_the_store_no_slowed_times(tmp_path):
    with sl.Runtime(1, 0, 0, check=True, trace=tmp_path / "run") as rt:
        for _ in range(20):
            fill(np.zeros(2), 1)
    tasks = sl.trace.load(tmp_path / "run").tasks
    assert len(tasks) == 20
    assert all(__file__ in site for site in tasks["source"].to_pylist())
    assert sl.Runtime().predict(fill, np.zeros(2), 1) is None
    assert rt.stats().tasks_by_device["cpu"] == 20


def test_a_simulation_has_nothing_to_check():
    with sl.Runtime(simulate=sl.Machine(cpus=2), check=True) as rt:
        sl.task(lambda out: None, modes={0: sl.Out}, cost=2.0)(np.zeros(2))
    assert rt.stats().makespan_s == pytest.approx(2, rel=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("example", ["kmeans.py", "out_of_core.py"])
def test_an_example(example):
    command = [sys.executable, ROOT / "examples" / example]
    subprocess.run(command, check=True, timeout=100, env={**os.environ, "STARLOOM_CHECK": "1"})


def test_the_environment_turns_it_on_and_nothing_loads_without():
    run_python("""
        with sl.Runtime(1, 0, 0):
            fill(np.zeros(1), 1)
        assert not [name for name in sys.modules if "checking" in name]
        os.environ["STARLOOM_CHECK"] = "1"
        with sl.Runtime(1, 0, 0):
            forgetful = sl.task(lambda out: None, modes={0: sl.Out})
            assert isinstance(forgetful(np.zeros(1)).exception(), sl.CheckError)
    """)
