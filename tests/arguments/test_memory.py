"""What a call reaches is freed when its task ends, and counts in the bound on running ahead."""

import gc
import threading
import time
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
from support import PATIENCE_S, Gate, eventually

import starloom as sl

TABLE = None
LARGE = 4 << 20


@dataclass
class Box:
    content: object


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


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(LARGE),
        lambda: bytearray(LARGE),
        lambda: Box({"inner": Box(np.empty(LARGE, np.uint8))}),
        lambda: Box(np.empty(LARGE, np.uint8)[1:]),
        lambda: np.ma.array(np.empty(LARGE, np.uint8)),
        lambda: [0.5] * (LARGE // 32),
        lambda: scipy.sparse.eye_array(LARGE // 16, format="csr"),
    ],
    ids=["bytes", "bytearray", "objects", "view", "masked", "numbers", "sparse"],
)
def test_what_only_pending_tasks_keep_holds_the_program_back(rt, make):
    pause = sl.task(lambda value: time.sleep(0.004))
    futures, most_pending = [], 0
    for _ in range(90):
        futures.append(pause(make()))
        most_pending = max(most_pending, sum(not future.done() for future in futures))
    assert most_pending < 40


def test_what_the_program_keeps_does_not(rt):
    boxes = [Box([np.empty(LARGE, np.uint8)]) for _ in range(200)]
    read = sl.task(lambda box, token: None)
    token = threading.Lock()
    with Gate(token):
        start = time.monotonic()
        futures = [read(box, token) for box in boxes]
        # Being held back until the bound had widened enough would take over 20 s.
        assert time.monotonic() - start < PATIENCE_S / 2
        assert not any(future.done() for future in futures)
