"""Between calls the scheduler keeps its own runtime alive, and the program must not notice."""

import contextvars
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from outside import module
from support import PATIENCE_S, call, eventually, run_python

import starloom as sl
from starloom.runtime.registry import open_runs

get = module("starloom.dask").get


def on_both_workers(function, workers=2):
    barrier = threading.Barrier(workers, timeout=PATIENCE_S)

    def meet():
        barrier.wait()
        return function()

    graph = {("meet", i): (meet,) for i in range(workers)}
    return get(graph, list(graph), num_workers=workers)


def workers_of(count=2):
    return set(on_both_workers(threading.get_native_id, count))


def test_the_next_call_has_the_same_workers_from_any_thread():
    first = workers_of()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(workers_of).result(PATIENCE_S) == first
    assert workers_of() == first


def test_other_settings_get_other_workers(monkeypatch):
    first = workers_of()
    assert not first & (second := workers_of(3))
    monkeypatch.setenv("STARLOOM_CALIBRATE", "freeze")
    assert not second & workers_of(3)
    assert len(open_runs) == 1


def test_workers_follow_the_callers_affinity():
    cores = os.sched_getaffinity(0)
    workers_of()
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert on_both_workers(lambda: os.sched_getaffinity(0)) == ({min(cores)},) * 2
    finally:
        os.sched_setaffinity(0, cores)


def test_tasks_called_meanwhile_run_inline_or_on_their_own_runtime():
    kept = workers_of()
    assert call(threading.get_native_id).result() == threading.get_native_id()
    with sl.Runtime(2, 0, 0):
        assert not kept & workers_of()
    assert workers_of() == kept


def test_a_trace_is_whole_when_the_call_returns(tmp_path, monkeypatch):
    workers_of()
    monkeypatch.setenv("STARLOOM_TRACE", str(tmp_path / "run"))
    workers_of()
    assert not open_runs
    assert sl.trace.load(tmp_path / "run").tasks.num_rows == 2


def test_nothing_of_a_graph_or_its_caller_is_kept_alive():
    variable, references = contextvars.ContextVar("variable"), []

    def make():
        references.append(weakref.ref(array := np.ones(3)))
        return array

    def compute():
        variable.set(make())
        on_both_workers(make)
        with pytest.raises(TypeError):
            get({"a": (make,), "b": (make,), "c": (int, "a"), "d": (max, "b", "c")}, "d")

    gc.disable()
    try:
        contextvars.copy_context().run(compute)
        assert eventually(lambda: all(reference() is None for reference in references))
    finally:
        gc.enable()


def test_a_failure_does_not_reach_the_next_call():
    first = workers_of()
    with pytest.raises(ZeroDivisionError):
        on_both_workers(lambda: 1 / 0)
    assert workers_of() == first


def test_ctrl_c_closes_the_runtime():
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)

    workers_of()
    with pytest.raises(KeyboardInterrupt):
        get({"a": (interrupt,), "b": (int,)}, ["a", "b"], num_workers=2)
    assert not open_runs
    assert len(workers_of()) == 2


def test_calls_at_once_leave_one_runtime():
    def compute(number):
        graph = {"a": (abs, -number), "b": (abs, -1), "c": (max, "a", "b")}
        return get(graph, "c", num_workers=2)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute, range(1, 200), timeout=PATIENCE_S)) == list(range(1, 200))
    assert len(open_runs) == 1


PROGRAM = """
    import atexit, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    def compute():
        graph = {{"a": (np.ones, 1 << 20), "b": (abs, -2), "c": (np.dot, "a", "a")}}
        print(*get(graph, ["b", "c"], num_workers=2), flush=True)
    atexit.register(compute)  # so it runs after the package's own
    from starloom.dask import get
    sys.modules["starloom.keep_alive"]._KEPT_S = {kept_s}
"""
ANSWER = "2 1048576.0"


def test_the_workers_end_after_a_while():
    done = run_python(
        PROGRAM.format(kept_s=0.2)
        + """
    def threads():
        return len(os.listdir("/proc/self/task"))
    before = threads()
    for _ in range(2):
        compute()
        while threads() > before:
            time.sleep(0.01)
    """
    )
    assert (done.stdout.splitlines(), done.stderr) == ([ANSWER] * 3, "")


@pytest.mark.parametrize("kept_s", [0, 3600])
def test_a_fork_and_the_exit_are_clean(kept_s):
    done = run_python(
        PROGRAM.format(kept_s=kept_s)
        + """
    compute()
    if not os.fork():
        compute()
        sys.exit()
    assert os.wait()[1] == 0
    compute()
    """
    )
    assert (done.stdout.splitlines(), done.stderr) == ([ANSWER] * 5, "")
