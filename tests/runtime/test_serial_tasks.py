"""Tasks that would only fight for the GIL run one at a time, and none can hang because of that."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from outside import GIL_IS_OFF
from support import Gate, run_at_its_call, run_python, stays_pending

import starloom as sl

pytestmark = [
    pytest.mark.skipif(GIL_IS_OFF, reason="without the GIL nothing is serial"),
    pytest.mark.usefixtures("as_if_no_test_had_imported_jax"),
]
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
            threads, until = [], time.monotonic() + PATIENCE_S  # a busy machine delays the verdict
            while threading.get_ident() not in threads and time.monotonic() < until:
                threads += [look(x).result() for _ in range(3000)]
        assert x[0] == rt.stats().tasks_by_device["cpu"] == len(threads)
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
        x = np.zeros(1)
        with sl.Runtime(2, 0, 0):
            for _ in range(1000):  # the handler is set once bodies run on this thread
                step(np.zeros(1)).result()
            signal.signal(signal.SIGALRM, lambda _, frame: inside.append(frame.f_code.co_name))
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


@sl.task
def scale(source: sl.In, target: sl.Out, how=0):
    np.multiply(source, 2, out=target)
    if how == 1:
        raise ValueError("planted")
    if how == 2:
        source[0] = 0
    if how == 3:
        source.resize((2, 2))
    if how == 4:
        np.seterr(divide="raise")
    return source[1:] if how == 5 else target if how == 6 else source + 1 if how == 7 else None


@pytest.fixture
def pair(rt):
    source, target = np.arange(4.0), np.zeros(4)
    run_at_its_call(lambda: scale(source, target, 0))
    return source, target


@pytest.mark.parametrize(
    ("how", "error"), [(1, ValueError), (2, sl.AccessError), (3, sl.AccessError)]
)
def test_a_failure_at_the_call_is_kept_in_the_future_and_marks_the_data(pair, how, error):
    source, target = pair
    failed = scale(source, target, how)
    dependent, unrelated = scale(target, np.zeros(4), 0), scale(source, np.zeros(4), 0)
    assert isinstance(failed.exception(), error)
    assert isinstance(dependent.exception(), sl.DependencyError)
    assert unrelated.result() is None
    assert source.tolist() == [0, 1, 2, 3]


def test_a_body_that_runs_at_its_call_has_a_context_of_its_own(pair):
    before = np.geterr()
    scale(*pair, 4).result()
    assert np.geterr() == before


@pytest.mark.parametrize(
    ("how", "expected"), [(5, [1, 2, 3]), (6, [0, 2, 4, 6]), (7, [1, 2, 3, 4])]
)
def test_a_result_from_the_call_shares_no_memory_with_the_arguments(rt, how, expected):
    own, source, target = sl.task(scale.__wrapped__), np.arange(4.0), np.zeros(4)
    run_at_its_call(lambda: own(source, target, 0))
    result = own(source, target, how).result()
    source[...] = target[...] = -1
    assert result.tolist() == expected
    assert result.flags.writeable


def test_a_call_that_runs_at_once_sees_its_variables_as_they_are(rt):
    factor = 1
    get = sl.task(lambda: factor)
    run_at_its_call(get)
    for factor in range(100):
        assert get().result() == factor


def test_a_short_call_runs_at_once_beside_a_long_one_but_not_before_it(pair):
    source, target = pair
    with Gate(np.zeros(1)):
        run_at_its_call(lambda: scale(source, target, 0))
    with Gate(source[2:]):
        assert stays_pending(scale(source, target, 0))


def test_calls_from_several_threads_exclude_each_other_and_are_all_counted():
    @sl.task
    def increment(x: sl.InOut):
        x[...] = x + 1  # both steps release the GIL

    def program():
        for _ in range(1500):
            increment(x).result()
            time.sleep(0)

    x = np.zeros(2000)
    with sl.Runtime(2, 0, 0) as rt:
        threads = [threading.Thread(target=program) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (x == 4500).all()
    assert rt.stats().tasks_by_device["cpu"] == 4500


def test_a_trace_has_the_order_of_calls_that_ran_at_once(tmp_path):
    arrays = [np.ones(4), np.ones(4)]

    def swap():
        arrays.reverse()
        return scale(*arrays, 0)

    with np.errstate(over="ignore"), sl.Runtime(2, 0, 0, trace=tmp_path):
        run_at_its_call(swap)
    trace = sl.trace.load(tmp_path)
    assert len(set(trace.dependencies["to_task"].to_pylist())) == len(trace.tasks) - 1
