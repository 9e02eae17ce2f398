"""Tasks and array operations mix with no `wait`."""

import random

import numpy
import pytest
from device_tasks import bump, require, runtime_with
from support import Gate, add, call, fail, fill, total

import starloom as sl
import starloom.numpy as np

pytestmark = pytest.mark.usefixtures("tiny")


def test_a_body_gets_plain_arrays_and_makes_them(anywhere):
    x = np.ones(20) * 2
    kinds = call(lambda a, b: (type(a), type(b[0]), type(np.zeros(30) + a[0])), x, [x[1:]])
    assert kinds.result() == (numpy.ndarray,) * 3


@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures_agree_with_numpy(seed, anywhere):
    def program(np, fill, add, total):
        rng = random.Random(seed)
        arrays, sums = [np.arange(40.0) * k for k in range(3)], []
        for step in range(60):
            start = rng.randrange(30)
            a, b = (rng.choice(arrays)[at : at + 10] for at in (start, rng.randrange(30)))
            match rng.randrange(7):
                case 0:
                    fill(a, step)
                case 1:
                    add(a, b * 1)
                case 2:
                    sums.append(total(a))
                case 3:
                    a -= b
                case 4:
                    arrays[step % 3] = np.roll(rng.choice(arrays), 1) + 1
                case 5:
                    sums.append(a[3])
                case 6:
                    a[2] = step
        values = [each.result() if isinstance(each, sl.Future) else each for each in sums]
        return values, [each.tolist() for each in arrays]

    expected = program(numpy, lambda x, value: x.fill(value), numpy.ndarray.__iadd__, numpy.sum)
    assert program(np, fill, add, total) == expected


def test_tasks_on_separate_slices_run_together(rt):
    x = np.zeros(40)
    with Gate(x[:20]):
        assert fill(x[20:], 1).result() is None
        assert x[20:].sum() == 20


def test_reducing_and_commuting(anywhere):
    @sl.task
    def count(into: sl.Reduce, log: sl.Commute, value):
        into += value
        log += 1

    sums, log = np.ones(20) * 2, np.zeros(20)
    for value in range(5):
        count(sums, log, value)
    assert (sums * log).tolist() == [60] * 20


def test_a_body_may_use_an_array_from_around_it(anywhere):
    weights, result = np.ones(20) * 2, np.zeros(20)

    @sl.task
    def accumulate(factor):
        result[:] += weights * factor

    @sl.task
    def clear():
        weights.fill(0)

    for factor in (1, 10):
        accumulate(factor)
        weights += 1
    clear()
    assert (result + weights).tolist() == [32] * 20


def test_an_object_with_arrays(anywhere):
    class Field:
        def __init__(self):
            self.values = np.ones(20) * 2

    @sl.task
    def relax(field: sl.InOut):
        field.values[1:] += field.values[:-1]

    field = Field()
    relax(field)
    field.values *= 2
    assert type(field.values) is sl.Array
    assert field.values[:2].tolist() == [4, 8]


def test_a_function_of_ours_as_an_argument(anywhere):
    assert call(np.max, np.arange(20) * 2).result() == 38


def test_a_body_draws_in_the_programs_order(anywhere):
    draw = sl.task(lambda: np.random.random(3))
    np.random.seed(1)
    draws = [draw() for _ in range(6)]
    assert numpy.array_equal(
        [each.result() for each in draws], numpy.random.RandomState(1).rand(6, 3)
    )


def test_acquire(rt):
    x = np.ones(20) * 2
    add(x, 1)
    with rt.acquire(x) as held:
        held[0] = 7
        x[1] = x[0] + 1
    assert (x + 1)[:3].tolist() == [8, 9, 4]


def test_the_data_of_a_failed_task_does_not_pass_for_good():
    x = np.ones(20)
    with sl.Runtime(2, 0, 0):
        fail(x)
        with pytest.raises(ValueError, match="planted"):
            (x * 2).sum()


def test_arrays_outlive_their_runtime():
    x = np.ones(20)
    for _ in range(2):
        with sl.Runtime(2, 0, 0):
            add(x, 1)
            y = x * 2
            add(y, 1)
            x += y
    assert (x + 1).tolist() == [26] * 20


def test_a_checked_run():
    with sl.Runtime(2, 0, 0, check=True):
        x = np.ones(20) * 2
        add(x[:10], 1)
        x *= 2
        assert total(x).result() == 100


def test_linear_algebra(anywhere):
    a = np.eye(12) * 4 + 0
    assert numpy.array_equal(sl.linalg.cholesky(a), numpy.eye(12) * 2)
    sl.linalg.cholesky(a, overwrite=True)
    assert (a * 2)[0, :2].tolist() == [4, 0]


def test_a_large_product_uses_the_open_runtime(rt):
    a = np.asarray(numpy.eye(700) * 2)
    assert numpy.array_equal(a @ a, numpy.eye(700) * 4)
    assert rt.stats().tasks_by_device["cpu"]


@pytest.mark.parametrize("kind", ["toy", "opencl", "cuda"])
def test_a_device_takes_turns_with_array_operations(kind):
    require(kind)
    x = np.arange(40, dtype=np.uint64) * 2
    with runtime_with(kind) as runtime:
        for _ in range(3):
            bump.options(on=kind)(x)
            x *= 2
        assert runtime.stats().tasks_by_device[kind] == 3
        assert x[1] == 30
