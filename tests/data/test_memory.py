"""What a call reaches is freed when its task ends, and counts in the bound on running ahead."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import PATIENCE_S, eventually, run_python

import starloom as sl

TABLE = None


def first():
    return TABLE[0]


first_task = sl.task(first)


@pytest.mark.parametrize("body", [lambda: first(), lambda: first_task().result()])
def test_a_global_is_freed_without_the_collector(rt, body):
    global TABLE
    TABLE = np.ones(3)
    freed = weakref.ref(TABLE)
    gc.disable()
    try:
        assert sl.task(body)().result() == 1
        TABLE = None
        rt.wait()
        assert eventually(lambda: freed() is None)
    finally:
        gc.enable()


def test_a_function_that_leaves_its_task_keeps_its_globals(rt):
    global TABLE
    TABLE, kept = np.ones(3), []
    sl.task(lambda kept: kept.extend([first, lambda: first() + 1]))(sl.opaque(kept))
    rt.wait()
    assert [function() for function in kept] == [1, 2]


# These run apart, since they leave the heap in a state that tests of the allocator would notice.
@pytest.mark.thorough
def test_what_only_pending_tasks_keep_holds_the_program_back():
    run_python("""
        import scipy.sparse
        from types import SimpleNamespace as Box

        LARGE = 4 << 20
        pause = sl.task(lambda value: time.sleep(0.004))
        for name, make in {
            "bytes": lambda: bytes(LARGE),
            "bytearray": lambda: bytearray(LARGE),
            "objects": lambda: Box(x={"inner": Box(x=np.empty(LARGE, np.uint8))}),
            "view": lambda: Box(x=np.empty(LARGE, np.uint8)[1:]),
            "masked": lambda: np.ma.array(np.empty(LARGE, np.uint8)),
            "numbers": lambda: [0.5] * (LARGE // 32),
            "sparse": lambda: scipy.sparse.eye_array(LARGE // 16, format="csr"),
        }.items():
            futures = []
            with sl.Runtime(2, 0, 0):
                for _ in range(90):
                    futures.append(pause(make()))
                    assert sum(not future.done() for future in futures) < 40, name
    """)


def test_what_the_program_keeps_does_not():
    run_python("""
        from types import SimpleNamespace as Box

        boxes = [Box(x=[np.empty(4 << 20, np.uint8)]) for _ in range(200)]
        read, token = sl.task(lambda box, token: None), threading.Lock()
        # Being held back until the bound had widened enough would outlast the gate.
        with sl.Runtime(2, 0, 0), Gate(token):
            futures = [read(box, token) for box in boxes]
            assert not any(future.done() for future in futures)
    """)


def test_an_array_that_is_held_weakly_stays_writable(rt):
    """A cache may hand it out again while a task that reads it has the only strong reference."""

    @sl.task
    def wait_for(event, gate: sl.Out):
        event.wait(PATIENCE_S)

    @sl.task
    def owner_is_writable(x, gate):
        return (x if x.base is None else x.base).flags.writeable

    array, gate, dropped = np.zeros(4), np.zeros(1), threading.Event()
    cache = weakref.WeakValueDictionary(key=array)
    wait_for(dropped, gate)
    found = owner_is_writable(cache["key"], gate)
    del array
    dropped.set()
    assert found.result()
