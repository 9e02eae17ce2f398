"""Tasks that would only fight for the GIL run one at a time, and none can hang because of that."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from outside import GIL_IS_OFF
from support import run_python

import starloom as sl

pytestmark = pytest.mark.skipif(GIL_IS_OFF, reason="without the GIL nothing is serial")
WARM_UP = 300


@sl.task
def act(action=None):
    return action and action()


def warm_up(rt):
    """Teaches the runtime that `act` is tiny."""
    for _ in range(WARM_UP):
        act()
    rt.wait()


@pytest.mark.parametrize("cpus", [2, 4])
def test_tasks_that_were_tiny_can_still_wait_for_each_other(cpus):
    with sl.Runtime(cpus, 0, 0) as rt:
        for _ in range(3):
            warm_up(rt)
            barrier = threading.Barrier(cpus, timeout=30)
            arrivals = [act(barrier.wait) for _ in range(cpus)]
            assert sorted(each.result() for each in arrivals) == list(range(cpus))


def test_a_task_that_was_tiny_starts_although_the_program_never_waits_for_it(rt):
    for _ in range(3):
        warm_up(rt)
        done = threading.Event()
        act(done.set)
        assert done.wait(30)


@sl.task
def read_pipe(descriptor):
    return descriptor and os.read(descriptor, 1)


@sl.task
def read_with(function, descriptor):
    return descriptor and function(descriptor, 1)


@pytest.mark.parametrize("read", [read_pipe, lambda descriptor: read_with(os.read, descriptor)])
@pytest.mark.parametrize("meanwhile", ["submits", "waits for another task"])
def test_the_program_is_not_held_up_by_a_task_that_waits_for_it(rt, read, meanwhile):
    source, sink = os.pipe()
    for _ in range(WARM_UP):
        read(0)
    rt.wait()
    blocked = read(source)
    for _ in range(2000 if meanwhile == "submits" else 1):
        last = read(0)
    assert last.result() == 0
    os.write(sink, b"x")
    assert blocked.result() == b"x"
    os.close(source), os.close(sink)


def test_tasks_that_begin_to_sleep_come_to_overlap():
    def nap(span: sl.Out, seconds):
        span[0] = time.monotonic()
        if seconds:
            time.sleep(seconds)
        span[1] = time.monotonic()

    step, spans = sl.task(nap), np.zeros((400, 2))
    with sl.Runtime(4, 0, 0) as rt:
        for seconds in (0, 0, 1e-3):
            for span in spans:
                step(span, seconds)
            rt.wait()
    starts, ends = spans[np.argsort(spans[:, 0])].T
    assert np.mean(starts[1:] < ends[:-1]) > 0.5


def test_a_waiting_caller_runs_tiny_tasks_as_a_worker_would():
    program = """
        import threading
        inner = sl.task(lambda: 1)

        @sl.task
        def look(x: sl.InOut):
            x += inner().result()
            return threading.get_ident()

        x = np.zeros(1)
        with sl.Runtime(2, 0, 0) as rt:
            threads = [look(x).result() for _ in range(3000)]
        assert x[0] == rt.stats().tasks_by_device["cpu"] == 3000
        print(threading.get_ident() in threads)
    """
    assert run_python(program).stdout.split() == ["True"]


def test_a_body_never_sees_the_callers_thread_local_state(rt):
    local = threading.local()
    local.value = "the caller's"
    look = sl.task(lambda: getattr(local, "value", None))
    assert {look().result() for _ in range(2000)} == {None}


def test_no_signal_handler_runs_inside_a_body():
    program = """
        import signal, sys

        @sl.task
        def step(x: sl.InOut):
            x += 1
            x -= 0.5

        inside = []
        signal.signal(signal.SIGALRM, lambda _, frame: inside.append(frame.f_code.co_name))
        x = np.zeros(1)
        with sl.Runtime(2, 0, 0):
            signal.setitimer(signal.ITIMER_REAL, 1e-3, 3e-4)
            for _ in range(20_000):
                future = step(x)
                if _ % 50 < 5:
                    future.result()
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert inside and "step" not in inside and x[0] == 10_000
    """
    run_python(program)


def test_the_programs_signal_handlers_are_its_own_again_after_the_run():
    before = signal.getsignal(signal.SIGINT)
    with sl.Runtime(2, 0, 0):
        for _ in range(WARM_UP):
            act().result()
    assert signal.getsignal(signal.SIGINT) is before


def test_one_worker_never_runs_beside_the_caller():
    def visit(seen: sl.Out):
        seen[0] = time.monotonic()
        time.sleep(0)
        seen[1] = time.monotonic()

    tiny, other, spans = sl.task(visit), sl.task(visit).options(priority=1), np.zeros((3000, 2))
    with sl.Runtime(1, 0, 0):
        for index, span in enumerate(spans):
            future = (tiny if index % 7 else other)(span)
            if index % 5 == 0:
                future.result()
    starts, ends = spans[np.argsort(spans[:, 0])].T
    assert (starts[1:] >= ends[:-1]).all()
