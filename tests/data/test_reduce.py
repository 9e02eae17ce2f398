"""`Reduce` means what updating in place does, with the same bits on every run."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import scipy.sparse
from data.sequential import backwards, each, sequential

import starloom as sl


@dataclasses.dataclass
class Sums:
    x: np.ndarray
    count: object = None


Pair = collections.namedtuple("Pair", "x other")


@sl.task
def add(total: sl.Reduce, values):
    total += values


def test_the_bits_depend_on_neither_order_nor_workers():
    rng = np.random.default_rng(0)
    terms = rng.standard_normal((100, 8)) * 10.0 ** rng.integers(-8, 8, (100, 1))
    results = set()
    for context in (backwards, *(lambda n=n: sl.Runtime(n, 0, 0) for n in (1, 2, 4, 4))):
        total = np.ones(8)
        with context():
            for term in terms:
                add(total, term)
        results.add(total.tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(total, 1 + terms.sum(0))


@pytest.mark.parametrize(
    ("wrap", "get"),
    each(
        dataclass=(Sums, lambda sums: sums.x),
        dict=(lambda x: {"x": x, "y": x.copy()}, lambda sums: sums["x"]),
        named_tuple=(lambda x: Pair(x, None), lambda sums: sums.x),
        twice=(lambda x: [x, x], lambda sums: sums[1]),
        overlapping=(lambda x: [x[:2], x[1:]], lambda sums: sums[1]),
        strided=(lambda x: x[::-2], lambda x: x),
    ),
)
@sequential
def test_arrays_in_holders(run, wrap, get):
    @run.task
    def accumulate(sums: sl.Reduce, k):
        get(sums)[...] += k

    x = np.arange(3)
    sums = wrap(x)
    return [(accumulate(sums, k), accumulate(sums, 5), run.task(np.copy)(x)) for k in range(3)]


def test_members_run_together_also_in_an_object(rt):
    barrier, sums = threading.Barrier(2), Sums(np.zeros(1))

    @sl.task
    def meet(sums: sl.Reduce):
        barrier.wait(20)
        sums.x += 1

    meet(sums), meet(sums)
    rt.wait(sums)
    assert sums.x == 2


@sequential
def test_a_target_that_is_read_as_well(run):
    @run.task
    def double(total: sl.Reduce, same):
        total += same

    x = np.arange(3)
    double(x, x), double(x, x[::-1])
    return x


@pytest.mark.parametrize(
    "make",
    each(
        number=lambda: 1.0,
        masked=lambda: np.ma.array([1, 2], mask=[0, 1]),
        counter=lambda: Sums(np.zeros(1), 0),
        numbers=lambda: [0, 0],
        strings=lambda: np.array(["a"]),
        objects=lambda: np.array([[], 1], object),
        dates=lambda: np.zeros(1, "M8[D]"),
        records=lambda: np.zeros(1, "f8,f8"),
        sparse=lambda: scipy.sparse.eye_array(2).tocsr(),
        set=set,
        bytearray=lambda: bytearray(1),
    ),
)
def test_what_cannot_be_combined_is_refused_at_the_call(anywhere, make):
    with pytest.raises(TypeError, match=r"argument 'total'.*sl\.Reduce"):
        add(make(), 1)


def test_an_identity_that_does_not_fit_is_refused(anywhere):
    largest = sl.task(lambda x: None, modes={"x": sl.reduction(np.maximum, -np.inf)})
    with pytest.raises(TypeError, match="argument 'x'"):
        largest(np.zeros(1, int))


@pytest.mark.parametrize("make", [list, dict, collections.Counter])
def test_a_container_that_a_body_fills_is_refused(rt, make):
    def fill(total: sl.Reduce):
        total.append(1) if isinstance(total, list) else total.update({1: 1})

    with pytest.raises((TypeError, sl.AccessError), match=r"argument 'total'.*sl\.Commute"):
        sl.task(fill)(make()).result()
