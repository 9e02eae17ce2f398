import gc
import os
import re
import sysconfig
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import PATIENCE_S, Gate, add, call, eventually, fail, fill, run_python, total
from threadpoolctl import threadpool_info, threadpool_limits

import starloom as sl

linux_only = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs /proc")


@linux_only
@pytest.mark.measures_memory
@pytest.mark.parametrize("cpus", [2, 8])
@pytest.mark.parametrize(
    "pair",
    [
        "consume(call(np.ones, N), result)",
        "data = sl.empty(N); fill(data, 1); consume(data, result)",
        "consume(np.ones(N), result)",
    ],
)
@pytest.mark.thorough
def test_1000_pairs_of_8_mb_stay_under_300_mb(pair, cpus):
    # The consumers form a chain and are the slower side, so the producers could run far ahead.
    done = run_python(f"""
        @sl.task
        def consume(x, result: sl.InOut):
            time.sleep(0.001)
            result += x.sum()

        N, result = 1_000_000, np.zeros(1)
        with sl.Runtime({cpus}, 0, 0):
            for _ in range(1000):
                {pair}
        assert result == 1000 * N
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)
    assert int(done.stdout) * 1024 < 300e6


@pytest.mark.parametrize(
    "make",
    [lambda: np.zeros(1_000_000), lambda: np.broadcast_to(0.0, 2**59)],
    ids=["large", "broadcast"],
)
def test_held_back_producers_go_on_when_their_consumers_are_stuck(rt, make):
    x = np.zeros(1)
    with Gate(x):
        for _ in range(20):
            made = call(make)
            sl.task(lambda made, x: None)(made, x)
        assert made.exception(PATIENCE_S) is None


def test_sliding_windows_do_not_hold_the_submitter_back(rt):
    signal, x = np.zeros(2**17), np.zeros(1)
    with Gate(x):
        sizes = [
            sl.task(lambda windows, x: windows.nbytes)(sliding_window_view(signal, 2**16), x)
            for _ in range(20)
        ]
        assert not any(size.done() for size in sizes)
    assert all(size.result() > 2**35 for size in sizes)


def test_arguments_and_results_are_freed_as_soon_as_nothing_needs_them(rt):
    argument, data = np.ones(3), sl.empty(3)
    fill(data, 1)
    references = [weakref.ref(argument), call(weakref.ref, call(set)).result()]
    references.append(call(lambda view: weakref.ref(view.base), data).result())
    future = total(argument)
    del argument, data
    assert future.result() == 3
    assert eventually(lambda: not any(reference() is not None for reference in references))


def test_data_of_failed_and_cancelled_tasks_is_freed(rt):
    x = np.zeros(1)
    reference = weakref.ref(x)
    with Gate(x):
        fail(x)
        add(x, 1).cancel()
        add(x, 1)
    del x
    with pytest.raises(ValueError, match="planted"):
        rt.wait()
    gc.collect()
    assert reference() is None


def test_a_task_that_refers_to_itself_is_collected():
    def make():
        @sl.task
        def recursive():
            return recursive

        recursive.options(priority=1)()
        return weakref.ref(recursive)

    reference = make()
    gc.collect()
    assert reference() is None


def our_threads(role=".*"):
    threads = Path("/proc/self/task").iterdir()
    return [path for path in threads if re.match(f"starloom-{role}", (path / "comm").read_text())]


@linux_only
def test_idle_workers_sleep():
    native = r"(\d|gc)"  # from Python 3.14 on, Python's threads have their names here too
    # Free-threaded workers wake twice a second to free objects, and may then meet on a lock.
    allowed = 2 if sysconfig.get_config_var("Py_GIL_DISABLED") else 0

    def statuses():
        return [(path / "status").read_text() for path in sorted(our_threads(native))]

    def switches(status):
        return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status)))

    def stays_asleep():
        before = statuses()
        time.sleep(0.3)
        return all(
            "(sleeping)" in old and switches(new) - switches(old) <= allowed
            for old, new in zip(before, statuses(), strict=True)
        )

    with sl.Runtime(4, 0, 0) as rt:
        for _ in range(100):
            call(time.sleep, 0)
        rt.wait()
        assert len(our_threads(native)) == 5
        assert eventually(stays_asleep)


@linux_only
def test_closing_leaves_no_thread_or_file_behind():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        with sl.Runtime(3, 0, 0):
            call(int)
    time.sleep(0.05)  # the kernel lists a joined thread for a moment longer
    assert our_threads() == []
    assert len(os.listdir("/proc/self/fd")) == before


@linux_only
@pytest.mark.measures_memory
def test_closing_gives_back_the_memory_that_workers_have_freed():
    done = run_python("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def work(shared):
            together.wait()
            shared.append(np.full(2**15, 7))
            for _ in range(2):  # glibc keeps a block once it has seen one of that size freed
                np.ones(3 << 20)

        together, kept, before = threading.Barrier(4), [], resident()
        with sl.Runtime(4, 0, 0):
            for _ in range(4):
                call(work, sl.opaque(kept))
        assert len(kept) == 4 and all((array == 7).all() for array in kept)
        print(resident() - before)
    """)
    assert int(done.stdout) < 40 << 20  # of 96 MiB


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_threads_are_limited_inside_tasks_and_restored():
    with threadpool_limits(2):
        with sl.Runtime(2):
            with sl.Runtime(1):
                pass
            assert call.options(threads=1)(blas_threads).result() == {1}
        assert blas_threads() == {2}


def test_blas_threads_are_limited_whichever_thread_opens_the_runtime():
    def threads_in_a_task():
        with sl.Runtime(2):
            return call.options(threads=1)(blas_threads).result()

    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        assert threads_in_a_task() == pool.submit(threads_in_a_task).result() == {1}
        assert blas_threads() == {2}


def test_a_blas_loaded_while_the_runtime_is_open_is_limited_too():
    run_python("""
        from threadpoolctl import threadpool_info
        threads = lambda: {pool["num_threads"] for pool in threadpool_info()}
        before = threads()
        with sl.Runtime(2):
            import scipy.linalg
            assert call.options(threads=1)(threads).result() == {1}
        assert threads() == before
    """)
