"""Implementations of one task that disagree."""

import ctypes
import types

import numpy as np
import pytest
from checking.found import finding, verdict
from device_tasks import bump, counting, runtime_with
from support import random_array

import starloom as sl


def pair(first, second, **options):
    task = sl.task(first, **options)
    task.on("cpu")(second)
    return task


def scaled_by(factor):
    def scale(x: sl.InOut):
        x *= factor

    return scale


def test_the_finding_names_both_and_the_first_difference(rt):
    def exact(x, out: sl.Out):
        out[...] = x**2

    def table(x, out):
        out[...] = np.minimum(x**2, 4)

    square = pair(exact, table)
    square(np.arange(3.0), np.zeros(3)).result()
    error = finding(square, np.arange(5.0), np.zeros(5))
    assert (error.kind, error.task, error.argument) == ("disagreement", "exact", "out")
    for part in ("exact on cpu", "table on cpu", "2 of 5 elements differ: at [3]", "9.0", "4.0"):
        assert part in str(error)


@pytest.mark.parametrize(
    ("dtype", "factor", "tolerance", "agrees"),
    [
        ("f8", 1 + 1e-9, None, True),
        ("f8", 1 + 1e-7, None, False),
        ("f4", 1 + 1e-4, None, True),
        ("f4", 1 + 1e-3, None, False),
        ("f8", 1.01, 0.02, True),
        ("f8", 1 + 1e-12, 0, False),
        ("f8", np.nan, 1e9, False),
        ("f8", np.nan, np.inf, True),
        ("i8", 2, None, False),
    ],
)
def test_the_tolerance(rt, dtype, factor, tolerance, agrees):
    task = pair(scaled_by(1), scaled_by(factor), tolerance=tolerance)
    error = task(np.ones(4, dtype)).exception()
    assert error is None if agrees else error.kind == "disagreement"


def test_rounding_in_a_sum_that_cancels_and_nans_are_no_disagreement(rt):
    x = random_array(10_000, dtype=np.float32)
    x -= x.mean()
    sums = pair(lambda x: (x.sum(), [np.nan, np.inf]), lambda x: (sum(x), (np.nan, np.inf)))
    assert x.sum() != sum(x)
    sums(x).result()


@pytest.mark.parametrize(
    "results",
    [(1, 2), ("a", "b"), (None, np.ones(1)), (np.ones(2), np.ones(3)), ({"a": [1]}, {"a": [2]})],
)
def test_results(rt, results):
    assert verdict(pair(lambda: results[0], lambda: results[1])) == ("disagreement", "return")


def test_a_written_list(rt):
    task = pair(lambda log: log.append(1), lambda log: log.append(2), modes={"log": sl.InOut})
    log = []
    assert verdict(task, log) == ("disagreement", "log")
    assert len(log) == 1


def test_a_native_one(rt, library):
    def add(x, y: sl.InOut, n):
        y[: n - 1] += x[: n - 1]

    task = pair(add, sl.native(library.add, "void add(double *x, double *y, long n)"))
    task(np.array([1.0, 0]), np.ones(2), 2).result()
    assert verdict(task, np.ones(2), np.ones(2), 2) == ("disagreement", "y")


def test_the_one_that_is_not_chosen_may_raise_or_write_astray(rt):
    hidden = np.zeros(1)

    def with_slow(second):
        task = sl.task(lambda: None, cost=0)
        task.on("cpu", cost=100)(second)
        return task

    error = finding(with_slow(lambda: 1 / 0))
    assert "only the second raises ZeroDivisionError" in str(error)
    with_slow(lambda: hidden.fill(1))().result()
    assert hidden[0] == 0
    astray = with_slow(lambda: ctypes.memset(hidden.ctypes.data, 1, 1) and None)
    assert verdict(astray) == ("undeclared write", "hidden")


def test_the_call_after_a_failure_is_checked_in_full(rt):
    for _ in range(40):
        assert verdict(pair(lambda: 1, lambda: 2)) == ("disagreement", "return")


@pytest.mark.parametrize("chosen", ["cpu", "device"])
def test_a_cpu_and_a_device(kind, chosen):
    @sl.task(cost=0 if chosen == "cpu" else 100)
    def shift(x: sl.InOut, error):
        bump(x, 1)
        return x

    @shift.on(kind, cost=100 if chosen == "cpu" else 0)
    def _(x, error):
        bump(x, 1 + error)
        return x

    x = counting(4, 4)
    with runtime_with(kind, check=True) as rt:
        assert shift(x[::2], 0).result().sum() == x[::2].sum()
        assert verdict(shift, x[::2], 1) == ("disagreement", "x")
        shift.options(on="cpu")(x[1], 1).result()  # the device is ruled out
        assert verdict(shift.options(on=kind), x[3], 1) == ("disagreement", "x")
    assert rt.stats().tasks_by_device[kind] == (1 if chosen == "cpu" else 3)


@pytest.mark.parametrize("chosen", ["cpu", "device"])
def test_arrays_in_an_object_go_to_the_other_device(kind, chosen):
    error = 0

    @sl.task(cost=0 if chosen == "cpu" else 100)
    def shift(box: sl.InOut):
        bump(box.parts["x"], 1)

    @shift.on(kind, cost=100 if chosen == "cpu" else 0)
    def _(box):
        bump(box.parts["x"], 1 + error)

    x = counting(4)
    box = types.SimpleNamespace(parts={"x": x})
    with runtime_with(kind, check=True) as rt:
        shift(box)
        rt.wait()
        assert box.parts["x"] is x
        assert list(x) == list(counting(4) + 1)
        error = 1
        assert verdict(shift, box) == ("disagreement", "box.parts['x']")
