"""Slices of `sl.Data` in one process."""

import random
import threading

import numpy as np
import pytest
from data.slice_programs import random_slice, run_random_program
from device_tasks import require, runtime_with
from simulated_toys import LINK, UNIT, machine, simulate, step

import starloom as sl


@sl.task
def fill(x: sl.Out, value):
    x[...] = value


@sl.task
def copied(x):
    return x.copy()


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_give_numpys_results(rt, seed):
    run_random_program(rt, seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_random_programs_on_a_device(kind, seed):
    require(kind)
    with runtime_with(kind) as rt:
        run_random_program(rt, seed, ("cpu", kind))


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_pass_the_checks(seed):
    with sl.Runtime(2, 0, 0, check=True) as rt:
        run_random_program(rt, seed, steps=40)


@pytest.mark.parametrize("dtype", [np.int16, "U3", object, "T", "M8[s]", "i1,f8"])
def test_a_slice_has_numpys_shape_and_elements(anywhere, dtype):
    rng, values = random.Random(0), np.arange(60).reshape(3, 4, 5).astype(dtype)
    fill(whole := sl.empty(values.shape, dtype), values)
    for _ in range(100):
        data, array = random_slice(rng, whole, values)
        for name in ("shape", "ndim", "size", "nbytes", "dtype"):
            assert getattr(data, name) == getattr(array, name)
        assert data is whole or data.base is whole
        assert np.array_equal(copied(data).result(), array)
    assert [row.shape for row in whole[np.array(1)]] == [(5,)] * len(whole[0])


@pytest.mark.parametrize(
    "index", [3, -4, (0, 0, 0), (..., ...), 1.5, "x", slice(0, 1, 0), slice(1.5), 2**70]
)
def test_a_bad_index_raises_as_in_numpy(index):
    with pytest.raises((IndexError, TypeError, ValueError, OverflowError)) as expected:
        np.empty((3, 4))[index]
    with pytest.raises(expected.type) as found:
        sl.empty((3, 4))[index]
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("index", [[0], (0, [1]), ((0, 1),), True, np.ones(3, bool), sl.empty(())])
def test_fancy_indexing_is_refused(index):
    with pytest.raises(IndexError, match="would make a copy"):
        sl.empty((3, 4))[index]


def test_one_element_has_no_length():
    for use in (len, list):
        with pytest.raises(TypeError, match="unsized"):
            use(sl.empty(3)[0])


def test_what_a_first_slice_leaves_out_is_zero(anywhere):
    both = sl.task(lambda a, b: None, modes={0: sl.Out, 1: sl.In})
    for was_refused in (False, True):
        fill(sl.empty(100), 7)  # leaves memory that the allocator will use again
        anywhere()
        data = sl.empty(100)
        for arguments in [(data, data[1:]), (data[:1], data[1:])][: 2 * was_refused]:
            with pytest.raises(sl.AccessError, match="nothing has written"):
                both(*arguments)
        fill(data[:2], 1)
        assert copied(data).result().tolist() == [1, 1] + [0] * 98


def test_tasks_on_disjoint_slices_run_at_once(rt):
    barrier, data = threading.Barrier(2), sl.empty((4, 4))
    meet = sl.task(lambda x: barrier.wait(30), modes={0: sl.Out})
    futures = [meet(data[:, ::2]), meet(data.T[1::2])]
    assert sorted(future.result() for future in futures) == [0, 1]


def test_linalg_takes_a_slice(rt):
    fill(data := sl.empty((6, 6)), 4 * np.eye(6))
    sl.linalg.cholesky(data[:3, :3], overwrite=True)
    assert rt.gather(data).diagonal().tolist() == [2, 2, 2, 4, 4, 4]


def test_a_simulation_orders_slices_by_their_bytes():
    def makespan(other):
        data = sl.empty(10)
        calls = lambda rt: [step(1, sl.Out)(part) for part in (data[::2], data[other])]  # noqa: E731
        return simulate(calls, machine(2)).makespan_s

    assert (makespan(slice(1, None, 2)), makespan(slice(4, 5))) == (1, 2)


def test_a_simulated_cluster_sends_a_slice_once_for_each_version():
    def program(rt):
        block = sl.empty((10, UNIT), np.uint8, owner=0)
        for _ in range(3):
            step(1, sl.Out)(block)
            for _ in range(2):
                step(1, sl.In, sl.Out)(block[-1], sl.empty(1, owner=1))

    stats = simulate(program, machine(1, nodes=2, network=LINK))
    assert (stats.messages_sent, stats.bytes_moved) == (3, 3 * UNIT)
