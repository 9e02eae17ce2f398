"""Element-wise results equal NumPy's, and sums are as accurate and don't depend on the workers."""

import itertools
import math
import os

import numpy
import pytest
from arrays.random_programs import bits, description, tiny_tiles

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.arrays.loops import UFUNCS

ODD = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2,
    -3.7,
    77,
    1e-310,
    1e-40,
    1e30,
    1e300,
    math.inf,
    -math.inf,
    math.nan,
]


def operands(ufunc, codes):
    """Every pair of odd values."""
    columns = zip(*itertools.product(ODD, repeat=min(ufunc.nin, 2)), strict=True)
    for column, code in zip(itertools.cycle(list(columns)), codes, strict=False):
        values = numpy.array(column)
        if code in "FDG":
            values = values.astype(complex)
            values.imag = numpy.roll(column, 4)
        yield (values if code in "efdgFDG" else numpy.nan_to_num(values).clip(-99, 99)).astype(code)


@pytest.mark.parametrize("vector_bytes", [64, 32, 0])
def test_every_loop_of_every_ufunc(vector_bytes, quiet):
    recorded = 0
    with tiny_tiles(block=32, tile=64, vector_bytes=vector_bytes):
        for ufunc in UFUNCS - {numpy.matmul, numpy.power}:
            for codes in {each.partition("-")[0] for each in ufunc.types}:
                if not {*codes} <= {*("?ilfd" if vector_bytes else "?bHilLefdFD")}:
                    continue
                plain = list(operands(ufunc, codes))
                try:
                    expected = ufunc(*plain)
                except TypeError:
                    continue
                got = ufunc(*(np.array(each).copy() for each in plain))
                recorded += native.is_pending(got if ufunc.nout == 1 else got[0])
                got = got.copy() if ufunc.nout == 1 else got
                assert bits(got) == bits(expected), (ufunc, codes)
    assert recorded > 150


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i4"])
def test_a_chain_with_more_values_than_registers(dtype, quiet):
    def program(np):
        x = np.arange(9_000).astype(dtype).reshape(90, 100)[1:, 3:]
        terms = [np.where(x > 50 * k, x * k, np.roll(x, k, 1) - k) for k in range(45)]
        return sum(a * b for a, b in zip(terms, terms[::-1], strict=True))

    assert description(program(np)) == description(program(numpy))


@pytest.mark.parametrize("divisor", [2, 0.125, -4, 3, 2.0**-1000, 2.0**1000, 0])
def test_division_by_a_constant(divisor, quiet):
    plain = numpy.tile(ODD, 400)
    assert bits(np.array(plain).copy() / divisor + 0) == bits(plain / divisor + 0)


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="NumPy reuses no temporary")
def test_a_complex_product_with_a_temporary_rounds_as_numpys(quiet):
    def program(np):
        a, b = np.random.default_rng(0).normal(size=(2, 40_000, 2)).view(complex)[..., 0]
        kept = b + 1
        return [a * (b + 1), a * kept, (a + 1) * (b + 1), (0.3 + 0.7j) * (b + 1)]

    assert [*map(bits, program(np))] == [*map(bits, program(numpy))]


@pytest.mark.parametrize("update", ["a[:-2] *= a[2:]", "numpy.square(a[::-1], a)"])
def test_an_inexact_loop_on_overlapping_arrays(update, tiny):
    plain = numpy.random.default_rng(0).normal(size=200).view(complex)
    ours = np.array(plain)
    for array in (plain, ours):
        exec(update, {"a": array, "numpy": numpy})
    assert bits(ours) == bits(plain)


@pytest.mark.parametrize(
    "copy", ["a[:, -1] = a[1]", "numpy.copyto(a[:, -1], a[1], where=a[0] != 2)"]
)
def test_a_vector_that_crosses_its_source(copy, tiny):
    plain, ours = numpy.arange(25).reshape(5, 5), np.arange(25).reshape(5, 5)
    for array in (plain, ours):
        exec(copy, {"a": array, "numpy": numpy})
    assert bits(ours) == bits(plain)


def test_an_empty_mask_indexes_a_plain_array():
    assert numpy.ones((3, 0))[np.ones((3, 0)) > 0].shape == (0,)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums_are_as_accurate_as_numpys(dtype, axis, quiet):
    plain = numpy.full((300, 4000), 0.1, dtype)
    exact = plain.astype(numpy.longdouble).sum(axis)
    error = abs(numpy.asarray(np.array(plain).sum(axis)) - exact).max()
    assert error <= 2 * abs(plain.sum(axis) - exact).max() + numpy.finfo(dtype).eps * exact.max()


def test_sums_have_the_same_bits_on_any_number_of_workers(quiet):
    plain = numpy.random.default_rng(1).normal(size=(500, 30, 20))
    results = set()
    for cpus, waits in itertools.product([1, 2, 5], [True, False]):
        with sl.Runtime(cpus, 0, 0):
            x = np.array(plain) * 3
            if waits:
                sl.wait()
            sums = [x.sum(axis) for axis in (None, 0, 1, 2, (0, 2))]
            results.add((*map(bits, sums), x.std(), x[0].sum(), x[:10].mean()))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize(
    ("left", "right"), [((40,), (40,)), ((20, 9), (9,)), ((9,), (9, 20)), ((3, 4, 1, 5), (5, 6))]
)
def test_products(left, right, dtype, tiny):
    rng = numpy.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in (left, right))
    for product in (lambda x, y: x @ y, np.dot):
        got = product(np.array(a) * 2, np.array(b) * 1)
        numpy.testing.assert_array_equal(numpy.asarray(got), 2 * a @ b, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_extremes_of_long_rows(dtype, quiet):
    rows = numpy.random.default_rng(0).normal(size=(len(ODD) * 77, 77)).astype(dtype)
    for row, (odd, column) in enumerate(itertools.product(ODD, range(77))):
        rows[row, column] = odd
    for name in ("min", "max"):
        assert bits(getattr(np.array(rows), name)(1)) == bits(getattr(rows, name)(1))


def test_seeded_generators_give_numpys_numbers():
    def program(np):
        rng, old = np.random.default_rng(np.arange(3)), np.random.RandomState(4)
        np.random.seed(5)
        np.random.shuffle(cards := np.arange(20) * 2)
        fresh = np.random.Generator(np.random.PCG64(np.array([7, 8])))
        draws = rng.choice(cards, 5, p=np.full(20, 0.05)), rng.permutation(9), fresh.random(3)
        return cards, *draws, old.randn(3), np.random.rand(2), rng.spawn(1)[0].random(2)

    for got, expected in zip(program(np), program(numpy), strict=True):
        assert type(got) is sl.Array
        assert bits(got) == bits(expected)


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u2"])
def test_negating_integers_with_long_strides(dtype):
    """NumPy 2.4's own loop is wrong for some of these, so the oracle is a subtraction."""
    for step in (2, 4, 8, 16, 32, 64):
        plain = numpy.arange(step * 5000).astype(dtype)
        found = np.zeros(10_000, dtype)
        np.negative(np.array(plain)[::step], out=found[::2])
        assert (found[::2] == 0 - plain[::step]).all()


@pytest.mark.parametrize("name", ["fmax", "fmin"])
def test_the_sign_of_a_zero_from_fmax_is_numpys(name):
    zeros = numpy.random.default_rng(0).choice([0.0, -0.0], (2, 70, 67))
    found = getattr(np, name)(*np.array(zeros)[:, :, 1:])
    assert (np.signbit(found) == numpy.signbit(getattr(numpy, name)(*zeros[:, :, 1:]))).all()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_stretches_of_equal_inputs_keep_bits_and_warnings(dtype):
    rng = numpy.random.default_rng(0)
    values = rng.choice([0.0, -0.0, 0.5, 3, numpy.nan], 900) + (rng.random(900) < 0.2)
    x = numpy.repeat(values, rng.integers(1, 300, 900)).astype(dtype)
    y = numpy.roll(x, 40)
    for function in (lambda a, b: np.sin(a), lambda a, b: a**b, lambda a, b: np.tanh(a, out=a)):
        with numpy.errstate(all="ignore"):
            assert bits(function(np.array(x), np.array(y))) == bits(function(x.copy(), y))
    z = np.ones(100_000, dtype)
    z[100:200] = 0  # the loop runs again in this block, after it has raised the flag
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log"):
        sl.wait(np.log(z))


@pytest.mark.parametrize("vector_bytes", [64, 32, 0])
@pytest.mark.parametrize("dtype", ["i2", "f4", "f8", "c16", "clongdouble"])
def test_masks_and_transposes_move_every_element(dtype, vector_bytes):
    rng = numpy.random.default_rng(0)
    plain = rng.integers(1, 999, (203, 171)).astype(dtype)
    mask = rng.random(plain.shape) < numpy.linspace(-0.2, 1.2, 203)[:, None]
    with tiny_tiles(1, 1024, 4096, 16, vector_bytes):
        ours = np.array(plain)
        assert numpy.array_equal(ours.T.copy(), plain.T)
        for array in (ours, plain):
            array[mask] = array[mask][::-1]
        assert numpy.array_equal(ours, plain)


def test_an_output_between_the_elements_of_its_input_keeps_numpys_bits(tiny):
    plain = numpy.random.default_rng(0).normal(size=(99, 200)).astype("f4").view("c8")
    ours = np.array(plain)
    for z in (ours, plain):
        np.square(z[:, 99], out=z[50, :99])
    assert bits(ours) == bits(plain)
