"""A function with NumPy's name gives NumPy's result, or NumPy's kind of error."""

import itertools
import threading
from fractions import Fraction

import numpy as np
import pytest
from linalg.oracle import assert_like_numpy, hermitian, numbers
from numpy.linalg import LinAlgError
from support import Gate, add, call, fail, positive_definite, random_array

import starloom as sl

TYPES = ["?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", ">f4", "f8", "g", "c8", "c16", "G"]


def test_solve_takes_any_square_matrix(anywhere):
    assert sl.linalg.solve([[2.0, 1], [0, 2]], np.ones(2)).tolist() == [0.25, 0.5]
    a, b = random_array(70, 70), random_array(70, 3)
    for options in ({}, {"assume_a": "gen"}, {"tile": 8}):
        assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, b, **options)
    assert np.array_equal(sl.linalg.solve(a, b, 8), sl.linalg.solve(a, b, tile=8))


def test_solve_of_every_pair_of_types(rt):
    for left, right in itertools.product([*TYPES, "O"], ["?", "i1", "f4", "f8", "c8"]):
        a = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]]).astype(left)
        assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, numbers(right, 3))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (random_array(4, 3, 3), random_array(3)),
        (random_array(3, 3, 3), random_array(3, 3)),
        (random_array(2, 1, 3, 3), random_array(5, 3, 2)),
        (random_array(3, 3), random_array(2, 3, 1)),
        (np.ones((0, 0)), np.ones(0)),
        (np.ones((0, 2, 2)), np.ones(2)),
        (np.eye(2), np.ones((2, 0))),
        (np.ones((2, 2)), np.ones(2)),
        (np.stack([np.eye(2), np.zeros((2, 2))]), np.ones(2)),
        ([[np.nan, 0], [0, 1]], [1, 1]),
        (np.ones((2, 3)), np.ones(2)),
        (np.ones(2), np.ones(2)),
        (np.eye(2), np.ones(3)),
        (np.eye(2), 3),
        (np.eye(2), np.eye(2).view(np.matrix)),
    ],
)
def test_solve_of_stacks_and_odd_or_bad_input(anywhere, a, b):
    assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, b)
    anywhere()  # an error is not raised again


def test_solve_is_ordered_like_any_task_and_waits_for_nothing_else(rt):
    a, b = np.zeros((5, 5)), np.ones(5)
    with Gate(), Gate(a) as gate:
        add(a, random_array(5, 5))
        threading.Timer(0.02, gate.opened.set).start()
        x = sl.linalg.solve(a, call(np.copy, b))
    assert np.allclose(random_array(5, 5) @ x, b)
    failed = fail(a)
    with pytest.raises(sl.DependencyError):
        sl.linalg.solve(a, b)
    assert isinstance(failed.exception(), ValueError)
    assert call(sl.linalg.solve, 2 * np.eye(5), b).result().tolist() == [0.5] * 5


@pytest.mark.parametrize(
    ("a", "assume_a", "error", "message"),
    [
        (np.eye(2), "sym", ValueError, "assume_a must be.*'sym'"),
        (np.eye(2, dtype="g"), "pos", TypeError, "assume_a.*precision"),
        (-np.eye(2), "pos", LinAlgError, "positive definite"),
    ],
)
def test_what_solve_cannot_assume_is_refused(a, assume_a, error, message):
    with pytest.raises(error, match=message):
        sl.linalg.solve(a, np.ones(2), assume_a)


def test_matmul_of_every_pair_of_types(rt):
    for left, right in itertools.product(TYPES, TYPES):
        a, b = numbers(left, 5, 11), numbers(right, 11, 6)
        assert_like_numpy(sl.linalg.matmul, np.matmul, a, b, tile=4)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "u8", "f2"])
def test_a_long_product_is_rounded_no_more_than_numpys(rt, dtype):
    a, b = numbers(dtype, 3, 2000), numbers(dtype, 2000, 3)
    assert_like_numpy(sl.linalg.matmul, np.matmul, a, b, tile=8)
    assert_like_numpy(sl.linalg.matmul, np.matmul, a[0], b[::-1, 0])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (numbers("i8", 4, 2, 3), numbers("i8", 3)),
        (numbers("f8", 3), numbers("c8", 4, 3, 2)),
        (numbers("f8", 2, 1, 2, 3), numbers("f8", 5, 3, 2)),
        (numbers("f8", 2, 2, 3), numbers("f8", 5, 3, 2)),
        (numbers("i4", 2, 0), numbers("i4", 0, 3)),
        (numbers("f8", 3), numbers("f8", 3)),
        (np.eye(2), 3),
        ([[Fraction(1, 3), 2**70]], [[3], [2**70]]),
        (np.array([["a", "b"]], object), np.array([2, 1], object)),
        (np.array([["a"]]), np.ones(1)),
        (np.ones((1, 1), "m8[s]"), np.ones(1)),
        (np.eye(2).view(np.matrix), np.ones(2)),
    ],
)
def test_matmul_of_stacks_and_odd_or_bad_input(anywhere, a, b):
    assert_like_numpy(sl.linalg.matmul, np.matmul, a, b)
    anywhere()


@pytest.mark.usefixtures("either_kernels")
def test_matmul_spreads_nan_and_infinity_as_numpy_does(rt):
    a, b = random_array(41, 37), random_array(35, 37)
    a[3, 36], a[40, 0], b[5, 36], b[34, 7] = np.inf, np.nan, 0, -np.inf
    with np.errstate(all="ignore"):
        assert_like_numpy(sl.linalg.matmul, np.matmul, a, b.T, tile=20)
    with np.errstate(over="raise"):
        assert_like_numpy(sl.linalg.matmul, np.matmul, np.eye(2), np.full(2, 1e300))
        with pytest.raises(FloatingPointError, match="overflow"):
            sl.linalg.matmul(np.full((2, 2), 1e300), np.full((2, 2), 1e300))


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("shape", [(20,), (3, 4), (0, 2)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "g", "O"])
def test_cholesky_reads_numpys_triangle(rt, dtype, shape, upper):
    def ours(a):
        return sl.linalg.cholesky(a, 8, upper=upper)

    def in_place(a):
        copy = a.copy()
        assert sl.linalg.cholesky(copy, 8, True, upper=upper) is copy
        return copy

    a = (np.triu if upper else np.tril)(hermitian(dtype, *shape))
    for function in (ours, in_place) if dtype != "O" else (ours,):
        assert_like_numpy(function, lambda a: np.linalg.cholesky(a, upper=upper), a)


def test_cholesky_keeps_a_subclass(rt):
    a = positive_definite(9).view(np.matrix)
    assert_like_numpy(sl.linalg.cholesky, np.linalg.cholesky, a)
    assert sl.linalg.cholesky(a, 4, overwrite=True) is a
    assert np.allclose(a @ a.T, positive_definite(9))


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_stack_with_one_bad_matrix_is_refused(rt, bad):
    a = hermitian("c16", 3, 4)
    a[1, 2, 2] = bad
    with pytest.raises(LinAlgError, match="not positive definite"):
        sl.linalg.cholesky(a)


def test_with_checking():
    a = numbers("i8", 6, 6)
    with sl.Runtime(2, 0, 0, check=True):
        assert_like_numpy(sl.linalg.matmul, np.matmul, a, a, tile=4)
        assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, a[0])
        a[0] = 0
        assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, a[0])


def test_a_simulation_gives_the_shape_and_type(tmp_path):
    costs = (f'[[cost]]\ntask = "{name}"\non = "cpu"\nseconds = 1' for name in ("solve", "matmul"))
    (path := tmp_path / "m.toml").write_text("\n".join(["version = 1\n[cpu]\nworkers = 1", *costs]))
    with sl.Runtime(simulate=sl.Machine.load(path)) as rt:
        x = sl.linalg.solve(np.zeros((4, 3, 3), "f4"), np.ones(3, "f4"))
        product = sl.linalg.matmul(np.ones((2, 3), int), np.ones((5, 3, 4), int))
    assert (x.shape, x.dtype, product.shape, product.dtype) == ((4, 3), "f4", (5, 2, 4), int)
    assert rt.stats().makespan_s == pytest.approx(2)
