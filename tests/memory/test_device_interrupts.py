"""Ctrl-C while data comes back from a device."""

import numpy as np
import pytest
from device_tasks import bump, counting, identity, runtime_with
from interrupting import interrupt_at_random, interrupt_each_step, shares
from outside import FREE_THREADED

from starloom.api.private_runs import routine

WAYS = {
    "wait": lambda rt, x, futures: rt.wait(x),
    "wait for all": lambda rt, x, futures: rt.wait(),
    "result": lambda rt, x, futures: futures[0].result(),
}


def assert_usable(rt, kind, x):
    rt.wait()
    assert len(set(x - counting(8))) == 1
    x[...] = counting(8)
    bump.options(on=kind)(x)
    assert list(identity.options(on="cpu")(x).result()) == list(counting(8) + 1)
    rt.wait()


@shares
@pytest.mark.parametrize("way", WAYS)
def test_a_signal_at_each_step(kind, way, share):
    def prepare():
        x = counting(8)
        futures = bump.options(on=kind)(x[::2]), bump.options(on=kind)(x[1::2])
        rt.drain()
        return x, futures

    def check(x, futures):
        rt.wait()
        assert list(x) == list(counting(8) + 1)
        assert_usable(rt, kind, x)

    with runtime_with(kind) as rt:
        assert interrupt_each_step(lambda *data: WAYS[way](rt, *data), check, share, prepare, 1)


def test_an_interrupted_routine_leaves_no_copy_of_its_input(kind):
    x = counting(8)

    def action():
        with routine() as call:
            copied = identity.options(on=kind)(call.take(x))
            copied.exception()
            call.finish(copied)
        assert list(copied.result()) == list(x)

    def check():
        x[0] += 1
        action()

    with runtime_with(kind):
        action()
        assert interrupt_each_step(action, check)


def test_signals_at_random(kind):
    x = counting(8)

    def action():
        bump.options(on=kind)(x)
        rt.wait(x)

    with runtime_with(kind) as rt:
        action()
        interrupt_at_random(action, lambda: assert_usable(rt, kind, x), 60)


def test_an_array_that_is_freed_during_a_signal_is_forgotten(kind):
    def prepare():
        arrays = [counting(8)]
        identity.options(on=kind)(arrays[0])
        rt.drain()
        return (arrays,)

    def check(arrays):
        arrays.clear()
        successors = [np.full(8, 5, np.uint64) for _ in range(8)]  # one gets its address
        assert all(identity.options(on=kind)(x).result()[0] == 5 for x in successors)

    with runtime_with(kind) as rt:
        steps = interrupt_each_step(lambda arrays: arrays.clear(), check, 1, prepare, 1)
    assert steps > (0 if FREE_THREADED else 3)
