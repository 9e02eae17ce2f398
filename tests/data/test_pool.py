"""The host memory pool, as runtimes use it. native/tests/test_pool.cpp checks its own rules."""

import ctypes
import resource

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from support import Gate, run_python

import starloom as sl
from starloom.data import pool

LARGE = 40 << 20  # malloc would map such a block by itself, and unmap it when it is freed
PAGE = resource.getpagesize()


def empty(shape, dtype):
    return pool.call(np.empty, shape, dtype)


@sl.task
def fill(x: sl.Out, value):
    """Returns what it found there."""
    found = int(x[LARGE // 2])
    x[...] = value
    return found


def leave_idle(value):
    empty((LARGE,), np.uint8)[...] = value


def has_pages(array):
    states = np.zeros(array.nbytes // PAGE, np.uint8)
    address, into = (ctypes.c_void_p(each.ctypes.data) for each in (array, states))
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(array.nbytes), into) == 0
    return (states & 1).any()


def test_a_first_write_gets_pages_that_were_freed_after_it_was_submitted(rt):
    data, token = sl.empty(LARGE, np.uint8), np.zeros(1)
    with Gate(token):
        found = fill.options(after=[sl.task(lambda token: None)(token)])(data, 1)
        leave_idle(7)
    assert found.result() == 7
    assert pool.usage().idle_bytes == 0
    leave_idle(8)
    assert fill(data, 2).result() == 1
    assert (rt.gather(data) == 2).all()


def test_reserved_memory_has_no_pages_however_many_are_idle(rt):
    leave_idle(7)
    assert not has_pages(pool.reserve((LARGE,), np.uint8))


def test_a_write_to_a_part_leaves_the_rest_alone(rt):
    array = pool.reserve((LARGE,), np.uint8)
    leave_idle(7)
    assert fill(array[:-1], 1).result() == 0
    assert fill(array, 2).result() == 1


def test_the_private_copies_of_a_reduction_come_from_the_pool(rt):
    @sl.task
    def add(total: sl.Reduce):
        total += 1
        return get_handler_name(total)

    total = np.zeros(1 << 15)
    assert {add(total).result() for _ in range(5)} == {"starloom_pool"}
    rt.wait()
    assert (total == 5).all()
    assert sl.task(lambda: get_handler_name())().result() == "default_allocator"


def test_a_failure_does_not_pass_to_data_that_gets_the_same_address(rt):
    @sl.task
    def fail(x: sl.Out):
        raise ValueError

    for _ in range(5):
        assert isinstance(fail(sl.empty(1 << 20)).exception(), ValueError)
        array = empty((1 << 20,), float)
        array[...] = 1
        assert sl.task(np.sum)(array).result() == 1 << 20


def test_arrays_outlive_the_last_runtime_and_idle_memory_does_not():
    before = pool.usage().in_use_bytes
    with sl.Runtime(1, 0, 0):
        with sl.Runtime(1, 0, 0):
            kept = pool.zeros((LARGE,), np.uint8)
            leave_idle(7)
        assert pool.usage() == (before + LARGE, LARGE)
    assert pool.usage() == (before + LARGE, 0)
    kept[-1] = 3
    kept.resize(LARGE + 1, refcheck=False)
    assert kept[-2:].tolist() == [3, 0]
    assert pool.usage() == (before, 0)


def test_objects_start_as_none_and_zeros_as_zeros(rt):
    for make, dtype, expected in ((empty, object, None), (pool.zeros, np.int64, 0)):
        empty((100_000,), np.int64)[...] = 7
        assert set(make((100_000,), dtype).tolist()) == {expected}


@pytest.mark.parametrize("make", [empty, pool.zeros, pool.reserve])
def test_too_large_an_array_is_an_ordinary_error(rt, make):
    leave_idle(7)
    with pytest.raises(MemoryError):
        make((1 << 60,), np.uint8)


@pytest.mark.measures_memory
def test_a_loop_of_temporaries_keeps_few_however_far_it_is_submitted_ahead():
    run_python("""
        import resource

        @sl.task
        def step(x: sl.In, y: sl.Out):
            np.add(x, 1, out=y)

        size = 40 << 20
        with sl.Runtime(8, 0, 0) as rt:
            x = np.zeros(size, np.uint8)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            for _ in range(24):
                step(x, x := sl.empty(size, np.uint8))
            with rt.acquire(x, sl.In) as last:
                assert last.min() == last.max() == 24
        assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 < 4.5 * size
    """)


def test_a_child_can_use_the_pool_whatever_other_threads_were_doing():
    run_python("""
        import os, warnings
        from starloom.data import pool

        warnings.simplefilter("ignore", DeprecationWarning)
        stop = threading.Event()

        def churn():
            while not stop.is_set():
                pool.reserve((1 << 20,), np.uint8)

        with sl.Runtime(1, 0, 0):
            (thread := threading.Thread(target=churn)).start()
            try:
                for _ in range(5):
                    pool.reserve((2 << 20,), np.uint8)
                    if not (child := os.fork()):
                        inherited = pool.usage().idle_bytes
                        with sl.Runtime(1, 0, 0):
                            pool.reserve((1 << 20,), np.uint8)
                            kept = pool.usage().idle_bytes
                        os._exit((inherited, kept, pool.usage().idle_bytes) != (0, 1 << 20, 0))
                    assert os.waitpid(child, 0)[1] == 0
            finally:
                stop.set()
                thread.join()
    """)
