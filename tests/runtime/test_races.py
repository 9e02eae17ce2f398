"""Many threads on one runtime. These bite hardest where Python has no GIL."""

import gc
import random
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from queue import SimpleQueue

import numpy as np
import pytest
from support import (
    PATIENCE_S,
    STRESS,
    THREADS,
    add,
    call,
    fail,
    fill,
    on_all_threads,
    run_python,
    together,
    total,
)

import starloom as sl

CALLS = 1000 * STRESS


@pytest.fixture(autouse=True)
def _switch_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@contextmanager
def meanwhile(function, pause_s=0.0):
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause_s):
            function()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


@sl.task
def step(x: sl.InOut, k):
    x[0] = (x[0] * 3 + k) % 1_000_003


@sl.task
def count(tally: sl.Commute, sums: sl.Reduce, k):
    tally["calls"] += 1
    sums += k


def stepped(steps):
    value = 0
    for k in steps:
        value = (value * 3 + k) % 1_000_003
    return value


@pytest.mark.parametrize("scheduler", ["auto", "ws"])
def test_each_submitter_keeps_its_order_and_shared_updates_add_up(scheduler):
    rows, tally, sums = np.zeros((THREADS, 1), np.int64), {"calls": 0}, np.zeros(2, np.int64)

    def program(me):
        for k in range(CALLS):
            step(rows[me], k + me)
            count(tally, sums, k)
            if k % 250 == me:
                with rt.acquire(rows[me], sl.In) as row:
                    assert row[0] == stepped(range(me, k + me + 1))

    with sl.Runtime(3, 0, 0, scheduler, window=64) as rt, meanwhile(rt.stats, 1e-3):
        on_all_threads(program)
    assert rows[:, 0].tolist() == [stepped(range(me, CALLS + me)) for me in range(THREADS)]
    assert tally == {"calls": THREADS * CALLS}
    assert sums.tolist() == [THREADS * sum(range(CALLS))] * 2
    assert rt.stats().tasks_by_device["cpu"] == 2 * THREADS * CALLS


@pytest.mark.parametrize("inline", [False, True])
def test_threads_make_the_first_call_of_each_form_at_once(inline):
    forms = [((1,) * (k % 9), {f"key{k % 5}": k} if k % 2 else {}) for k in range(45)]
    tasks = [
        sl.task(lambda x, *args, **kwargs: (x.size, args, kwargs)) for _ in range(CALLS // 200)
    ]

    def program(_):
        return [
            task(np.empty(size), *args, **kwargs)
            for task in tasks
            for size, (args, kwargs) in enumerate(forms)
        ]

    with nullcontext() if inline else sl.Runtime(2, 0, 0):
        for futures in on_all_threads(program):
            expected = [(size, *form) for size, form in enumerate(forms)] * len(tasks)
            assert [future.result() for future in futures] == expected


def test_a_future_has_one_fate_whoever_waits_cancels_or_listens(rt):
    ran, heard, queues = [], [], [SimpleQueue() for _ in range(3)]

    def submit():
        for k in range(CALLS):
            future = call(lambda k=k: ran.append(k) or k)
            for queue in queues:
                queue.put((k, future))

    def each(queue, action):
        return lambda: [action(*queue.get(timeout=PATIENCE_S)) for _ in range(CALLS)]

    def wait(_, future):
        with suppress(CancelledError):
            return future.result()

    _, results, cancelled, _ = together(
        submit,
        each(queues[0], wait),
        each(queues[1], lambda k, future: k % 2 == 1 and future.cancel()),
        each(queues[2], lambda k, f: f.add_done_callback(lambda f: heard.append((k, f.done())))),
    )
    rt.wait()
    assert results == [None if cancelled[k] else k for k in range(CALLS)]
    assert sorted(ran) == [k for k in range(CALLS) if not cancelled[k]]
    assert sorted(heard) == [(k, True) for k in range(CALLS)]


def test_futures_pass_between_threads_as_data(rt):
    """Some threads update a result through its future while others take it out."""
    for _ in range(CALLS // 100):
        results = [call(np.zeros, 1) for _ in range(30)]

        def program(me, results=results):
            for future in results:
                add(future.result() if me % 2 else future, 1)

        on_all_threads(program)
        rt.wait()
        assert [future.result()[0] for future in results] == [THREADS] * len(results)


def test_failures_reach_their_own_dependants_only(rt):
    def program(me):
        x = np.zeros(1)
        for k in range(CALLS // 10):
            error = ValueError(me, k)
            failed, victim = fail(x, error), total(x)
            fill(x, k)
            assert total(x).result() == k
            assert failed.exception() is error
            assert victim.exception().__cause__ is error

    on_all_threads(program)


def test_a_task_sees_its_own_submitters_context(rt):
    variable = ContextVar("variable")

    def program(me):
        futures = []
        for k in range(CALLS):
            variable.set((me, k // 3))
            futures.append(call(variable.get))
        assert [f.result() for f in futures] == [(me, k // 3) for k in range(CALLS)]

    on_all_threads(program)


def test_an_array_that_the_program_keeps_never_turns_read_only(rt):
    """Only an argument that nothing else refers to is locked in place."""
    handed = SimpleQueue()

    def make():
        for _ in range(CALLS):
            handed.put(np.ones(4))

    def use():
        kept = []
        for _ in range(CALLS):
            kept.append(handed.get(timeout=PATIENCE_S))
            total(kept[-1])
        rt.drain()
        assert all(array.flags.writeable for array in kept)

    together(make, use)


@pytest.mark.parametrize("traced", [False, True])
def test_arrays_die_on_any_thread_while_the_collector_runs(traced, tmp_path):
    handed, alive = SimpleQueue(), []

    def make():
        for k in range(CALLS // 2):
            x, cycle = np.empty(8), []
            alive.append(weakref.ref(x))
            fill(x, k)
            cycle += [cycle, x, total(x)] if k % 2 else []
            handed.put((k, x, total(x)))

    def drop():
        for _ in range(CALLS // 2):
            k, _, future = handed.get(timeout=PATIENCE_S)
            assert future.result() == 8 * k

    gc.freeze()  # so that a collection is quick
    try:
        with meanwhile(gc.collect, 1e-3), sl.Runtime(2, 0, 0, trace=tmp_path if traced else None):
            together(make, make, drop, drop)
        gc.collect()
    finally:
        gc.unfreeze()
    assert not any(reference() is not None for reference in alive)


def test_runtimes_open_and_close_under_threads_that_keep_calling(tmp_path):
    stop = threading.Event()

    def program():
        x, calls = np.zeros(1, np.int64), 0
        while not stop.is_set():
            step(x, calls)
            calls += 1
            if calls % 50 == 0:  # a runtime that opens knows nothing of a call that ran inline
                total(np.ones(3)).result()
                time.sleep(1e-4)
        return x, calls

    def open_and_close():
        try:
            for k in range(CALLS // 100):
                with sl.Runtime(2, 0, 0, trace=tmp_path if k % 3 == 0 else None):
                    time.sleep(random.Random(k).random() * 3e-3)
        finally:
            stop.set()

    for x, calls in together(program, program, open_and_close)[:2]:
        assert x[0] == stepped(range(calls))


def test_callbacks_submit_while_the_program_does(rt):
    x, finished = np.zeros(1), threading.Semaphore(0)

    def chain(left):
        while left:
            left, future = left - 1, add(x, 1)
            if not future.done():
                return future.add_done_callback(lambda _, left=left: chain(left))
        return finished.release()

    def program(_):
        chain(CALLS // 10)
        for _ in range(CALLS):
            add(x, 1)
        assert finished.acquire(timeout=PATIENCE_S)

    on_all_threads(program)
    rt.wait()
    assert x[0] == THREADS * (CALLS + CALLS // 10)


def test_threads_share_an_executor(rt):
    with rt.executor() as executor:
        results = on_all_threads(
            lambda me: list(executor.map(pow, range(CALLS // 2), [me] * CALLS))
        )
    assert results == [[k**me for k in range(CALLS // 2)] for me in range(THREADS)]


def test_a_fork_while_other_threads_call_tasks_leaves_the_child_usable():
    done = run_python(f"""
        import time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        # CPython takes locks while it specialises code, and a child may inherit them. So the
        # threads warm up first, and read no globals, whose changes would make it start again.
        def call_for_ever(count, call=call, int=int):
            while True:
                count[0] += call(int, "1").result()

        counts = [[0] for _ in range(3)]
        for count in counts:
            threading.Thread(target=call_for_ever, args=(count,), daemon=True).start()
        while any(count[0] < 1000 for count in counts):
            time.sleep(0.001)
        for _ in range({5 * STRESS}):
            if not (pid := os.fork()):
                os._exit(call(int, "3").result())
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3

        class AtTheVeryEnd:
            def __del__(self, call=call, write=os.write):
                call(write, 1, b"last")

        import types
        sys.modules["last"] = types.ModuleType("last")
        sys.modules["last"].kept = AtTheVeryEnd()
    """)
    assert (done.stdout, done.stderr) == ("last", "")
