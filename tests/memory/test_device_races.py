"""Batches of short device tasks, while other threads fetch, evict and free their arrays."""

import numpy as np
from device_tasks import bump, runtime_with
from support import STRESS, on_all_threads

import starloom as sl

ROUNDS = 8 * STRESS


def test_threads_share_a_device_that_is_too_small_for_them(kind):
    on_device = bump.options(on=kind)

    def program(me):
        x, expected = np.zeros(16, np.uint64), 0
        for turn in range(ROUNDS):
            dropped = np.zeros(16, np.uint64)
            on_device(dropped, 1)
            for k in range(20):
                on_device(x, k + me)
                expected += k + me
            if turn % 3 == 0:
                bump.options(on="cpu")(x, 1)
                expected += 1
            elif turn % 3 == 1:
                with rt.acquire(x, sl.In) as current:
                    assert (current == expected).all()
            else:
                rt.wait(x)
                x += np.uint64(2)
                expected += 2
        rt.wait(x)
        assert (x == expected).all()

    with runtime_with(kind, device_memory=3 * 16 * 8) as rt:
        on_all_threads(program)
    assert rt.stats().tasks_by_device[kind] >= 21 * ROUNDS
