"""Bodies that use a `Reduce` argument for more than accumulating, and those that don't."""

import numpy as np
import pytest
from checking.found import finding, verdict
from device_tasks import bump, counting, runtime_with
from support import random_array

import starloom as sl

MISUSED = "misused reduction"
MAX, MIN = sl.reduction(np.maximum, -np.inf), sl.reduction(np.minimum, np.inf)


def reducing(update, mode=sl.Reduce):
    def body(acc, x):
        update(acc, x)

    return sl.task(body, modes={"acc": mode})


def add_below(limit):
    return lambda acc, x: np.add(acc, x, out=acc, where=acc < limit)


MISUSES = {
    "assigns": lambda acc, x: np.copyto(acc, x),
    "assigns one": lambda acc, x: acc.put(1, 5),
    "doubles": lambda acc, x: np.add(2 * acc, x, out=acc),
    "maximum": lambda acc, x: np.maximum(acc, x, out=acc),
    "minimum": lambda acc, x: np.minimum(acc, x, out=acc),
    "multiplies": lambda acc, x: np.multiply(acc, x, out=acc),
    "sorts": lambda acc, x: (np.add(acc, x, out=acc), acc[::-1].sort(), acc.sort()),
    "branches": lambda acc, x: None if acc.any() else np.add(acc, x, out=acc),
    "raises": lambda acc, x: 1 // int(acc[0] < 5),
}


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_is_found_at_the_first_call(rt, misuse, dtype):
    acc, x = np.zeros(8, dtype), np.arange(2, 10).astype(dtype)
    assert verdict(reducing(MISUSES[misuse]), acc, x) == (MISUSED, "acc")


@pytest.mark.parametrize("update", [lambda a, x: np.add(a * 0.99999, x, out=a), add_below(1000)])
def test_slight_scaling_and_a_distant_threshold(rt, update):
    assert verdict(reducing(update), np.zeros(2), np.ones(2)) == (MISUSED, "acc")


@pytest.mark.parametrize("update", [np.copyto, lambda acc, x: np.minimum(acc, x, out=acc)])
def test_a_misused_maximum(rt, update):
    assert verdict(reducing(update, MAX), np.zeros(2), np.ones(2)) == (MISUSED, "acc")


def test_reading_it_into_the_result_or_another_output(rt):
    @sl.task
    def peek(innocent: sl.Reduce, acc: sl.Reduce, out: sl.Out, log: sl.InOut, where):
        innocent += 1
        acc += 1
        out[...] = acc if where == "`out`" else 0
        log.append(acc[0] if where == "`log`" else 0)
        return acc.sum() if where == "the result" else 0

    for where in ("`out`", "`log`", "the result"):
        arrays = np.zeros(2), np.ones(2), np.zeros(2)
        error = finding(peek, *arrays, [], where)
        assert (error.kind, error.argument) == (MISUSED, "acc")
        assert f"{where} ends up depending on what it holds" in str(error)


def test_a_later_call_starts_from_what_the_target_holds(rt):
    task = reducing(
        lambda acc, x: np.copyto(acc, np.maximum(acc, x) if x[0] else x),
        sl.reduction(lambda a, b: np.maximum(a, b), 0),
    )
    acc = np.zeros(2)
    errors = [task(acc, np.array(x)).exception() for x in ([1.0, 5], [2.0, 3], [0.0, 1])]
    assert [error and error.kind for error in errors] == [None, None, MISUSED]


def one_by_one(acc, x):
    for value in x[:200]:
        acc[0] += value


def keep_larger(acc, x):
    if x.max() > acc[1]:
        acc[1] = x.max()


def merge_means(a, b):
    count = a[0] + b[0]
    if min(a[0], b[0]) < 0:
        raise ValueError("a negative count")
    return np.array([count, (a[0] * a[1] + b[0] * b[1]) / max(count, 1)])


def two_largest(a, b):
    return np.sort(np.concatenate([a, b]))[-2:]


CORRECT = {
    "sum": (sl.Reduce, lambda acc, x: np.add(acc, x.sum(), out=acc)),
    "difference": (sl.Reduce, lambda acc, x: np.subtract(acc, x[:2], out=acc)),
    "cancelling": (sl.Reduce, lambda acc, x: np.add.at(acc, [0] * 2 * len(x), np.r_[x, -x])),
    "scatter": (sl.Reduce, lambda acc, x: np.add.at(acc, (x > 0).astype(int), x)),
    "drifting": (sl.Reduce, lambda acc, x: np.add.at(acc, np.zeros(20_000, int), 0.1)),
    "loop": (sl.Reduce, one_by_one),
    "nothing": (sl.Reduce, lambda acc, x: None),
    "not a number": (sl.Reduce, lambda acc, x: np.add(acc, [np.nan, np.inf], out=acc)),
    "max": (MAX, lambda acc, x: np.maximum(acc, x.max(), out=acc)),
    "min": (MIN, lambda acc, x: np.minimum.at(acc, (x > 0).astype(int), x)),
    "max by branch": (sl.reduction(np.maximum, 0), keep_larger),
    "product": (sl.reduction(np.multiply, 1), lambda acc, x: np.multiply(acc, x[:2], out=acc)),
    "logarithms": (sl.reduction(np.logaddexp, -np.inf), lambda a, x: np.logaddexp(a, x[:2], out=a)),
    "norm": (sl.reduction(np.hypot, 0), lambda acc, x: np.hypot(acc, x[:2], out=acc)),
    "means": (
        sl.reduction(merge_means, 0),
        lambda acc, x: np.copyto(acc, merge_means(acc, [3, x[:3].mean()]), "unsafe"),
    ),
    "top two": (sl.reduction(two_largest, -np.inf), lambda a, x: np.copyto(a, two_largest(a, x))),
}


@pytest.mark.parametrize("dtype", ["f8", "f4", pytest.param("f2", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_one_gives_the_bits_of_an_unchecked_run(name, dtype):
    mode, update = CORRECT[name]
    pieces = random_array(3, 500).astype(dtype)

    def program(check):
        acc, task = np.ones(2, dtype), reducing(update, mode)
        with sl.Runtime(2, 0, 0, check=check):
            for x in pieces:
                task(acc, x)
        return acc.tobytes()

    assert program(True) == program(False)


@pytest.mark.parametrize(
    ("operator", "identity", "dtype"),
    [
        *((np.add, 0, dtype) for dtype in ("?", "u1", "i1", "i8", "u8", "c8", "g", "m8[s]")),
        (np.multiply, 1, "i2"),
        (np.maximum, 0, "u1"),
        (np.bitwise_and, -1, "i4"),
        (np.bitwise_xor, 0, "u2"),
        (np.logical_or, False, "?"),
        (np.gcd, 0, "i8"),
    ],
)
def test_other_types_and_operators(rt, operator, identity, dtype):
    def update(acc, x):
        for index, value in enumerate(x):  # scalars warn if they overflow
            acc[index] = acc[index] + value if operator is np.add else operator(acc[index], value)

    x, acc = np.array([0, 1, 60]).astype(dtype), np.array([3, 0, 2]).astype(dtype)
    expected = operator(operator(acc, x), x)
    task = reducing(update, sl.reduction(operator, identity))
    task(acc, x), task(acc, x)
    rt.wait()
    assert (acc == expected).all()


def test_random_draws_and_several_arrays(rt):
    rng, sums = np.random.default_rng(0), {"a": np.zeros(2), "b": [np.zeros(1), np.zeros(0)]}

    @sl.task
    def sample(sums: sl.Reduce, rng):
        sums["a"] += rng.random(2)
        sums["b"][0] += 1

    sample(sums, rng), sample(sums, rng)
    rt.wait()
    assert list(sums["a"]) == list(np.random.default_rng(0).random((2, 2)).sum(axis=0))
    assert sums["b"][0][0] == 2


def test_native_bodies(rt, library):
    some = sl.native(library.set, "void set(double *acc, long first, long last)")
    add = sl.native(library.add, "void add(double *x, double *acc, long n)")
    modes = {"acc": sl.Reduce}
    sl.task(add, modes=modes)(np.ones(4), np.ones(4), 4).result()
    assert verdict(sl.task(some, modes=modes), np.zeros(4), 0, 3) == (MISUSED, "acc")


def test_device_bodies(kind):
    adds = sl.task(lambda acc: bump(acc).result(), on=kind, modes={0: sl.Reduce})
    assigns = sl.task(lambda acc: (acc.fill(1), None)[1], on=kind, modes={0: sl.Reduce})
    x = counting(4)
    with runtime_with(kind, check=True) as rt:
        for _ in range(3):
            adds(x)
        rt.wait()
        assert list(x) == list(counting(4) + 3)
        assert verdict(assigns, x) == (MISUSED, "acc")
