"""Each tiled algorithm against LAPACK: its results, its backward error and its errors."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from linalg.oracle import assert_like_numpy, hermitian, numbers
from numpy.linalg import LinAlgError, norm
from support import run_python

import starloom as sl

pytestmark = pytest.mark.usefixtures("rt")
every_type = pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda a: (
        np.repeat(a[::-1], 2, axis=-1)[::-1][..., ::2] if a.ndim > 1 else a[::-1].copy()[::-1]
    ),
]


def conditioned(dtype, m, n, condition):
    left, right = (np.linalg.qr(numbers("c16", k, min(m, n)))[0] for k in (m, n + 1))
    a = left * np.geomspace(1, 1 / condition, min(m, n)) @ right[:n].T
    if np.dtype(dtype).kind == "f":
        left, _, right = np.linalg.svd(a.real, full_matrices=False)
        a = left * np.geomspace(1, 1 / condition, min(m, n)) @ right
    return a.astype(dtype)


def hard_matrices(dtype, m, n):
    """Ill-conditioned, and then with rows or columns of very different sizes."""
    eps, plain = np.finfo(dtype).eps, numbers(dtype, m, n)
    scales = np.random.default_rng(0).permutation(np.geomspace(eps, 1 / eps, m + n))
    scaled = plain * scales[:m, None], plain * scales[m:], plain * eps**2
    return [conditioned(dtype, m, n, 0.1 / eps), *(each.astype(dtype) for each in scaled)]


def assert_as_small(ours, lapacks, dtype):
    assert ours <= 4 * lapacks + np.finfo(dtype).eps


def backward_error(a, x, b):
    a, x, b = (each.astype(complex) for each in (a, x, b))
    return norm(b - a @ x) / (norm(a) * norm(x) + norm(b))


@every_type
@pytest.mark.parametrize(("n", "tile"), [(1, 1), (7, 2), (45, 16), (150, 70), (260, None)])
def test_general_systems(dtype, n, tile):
    for arrange, columns in zip(LAYOUTS, [(), (3,), (n + 5,)], strict=True):
        a = arrange(numbers(dtype, n, n) + 3 * n**0.5 * np.eye(n, dtype=dtype)[::-1])
        b = arrange(numbers(dtype, n, *columns))
        assert_like_numpy(sl.linalg.solve, np.linalg.solve, a, b, tile=tile)
        assert_like_numpy(sl.linalg.inv, np.linalg.inv, a, tile=tile)
        assert_like_numpy(sl.linalg.slogdet, np.linalg.slogdet, a, tile=tile)
        ours, numpys = sl.linalg.det(a / (3 * n**0.5), tile=tile), np.linalg.det(a / (3 * n**0.5))
        assert type(ours) is type(numpys)
        assert ours == pytest.approx(numpys, rel=1e4 * float(np.finfo(dtype).eps))


@every_type
@pytest.mark.usefixtures("either_kernels")
def test_lu_has_scipys_factors_and_pivots(dtype):
    for (m, n), tile in itertools.product([(50, 50), (61, 23), (23, 61), (1, 4), (4, 1)], [7, 40]):
        a = numbers(dtype, m, n)
        (ours, pivots), (scipys, expected) = (
            sl.linalg.lu_factor(a, tile=tile),
            scipy.linalg.lu_factor(a),
        )
        assert np.array_equal(pivots, expected)
        assert (ours.dtype, pivots.dtype) == (scipys.dtype, np.int32)
        assert norm(ours - scipys) < 200 * np.finfo(dtype).eps * norm(scipys)


@every_type
@pytest.mark.usefixtures("either_kernels")
def test_solves_with_a_factor_match_scipy(dtype):
    n = 70
    a = numbers(dtype, n, n) / n + np.eye(n, dtype=dtype) * 2
    lu, h = scipy.linalg.lu_factor(a[::-1]), hermitian(dtype, n) + n * np.eye(n, dtype=dtype)
    cases = itertools.product([0, 1, 2], [False, True], [False, True])
    for at, (trans, lower, unit) in enumerate(cases):
        arrange, tile = LAYOUTS[at % 3], [33, 16, None, 100][at % 4]
        b = arrange(numbers(dtype, n, *[(), (1,), (40,), (90,), (2,)][at % 5]))
        for name, *arguments in [
            ("solve_triangular", arrange(a), b, trans, lower, unit),
            ("lu_solve", (arrange(lu[0]), lu[1]), b, trans),
            ("cho_solve", (arrange(scipy.linalg.cho_factor(h, lower)[0]), lower), b),
        ]:
            ours, scipys = getattr(sl.linalg, name), getattr(scipy.linalg, name)
            assert_like_numpy(ours, scipys, *arguments, tile=tile)
        assert_like_numpy(
            sl.linalg.solve, np.linalg.solve, arrange(h), b, assume_a="pos", tile=tile
        )


@every_type
@pytest.mark.parametrize("mode", ["reduced", "complete", "r", "raw"])
def test_qr_has_numpys_signs(dtype, mode):
    shapes = [(1, 1), (40, 40), (31, 50), (50, 31), (400, 5), (263, 1), (1, 9), (203, 20)]
    for at, shape in enumerate(shapes):
        a = LAYOUTS[at % 3](numbers(dtype, *shape))
        for tile in (3, 16):
            assert_like_numpy(sl.linalg.qr, np.linalg.qr, a, mode, tile=tile)
    for a in (np.eye(90, 4, dtype=dtype), np.zeros((90, 4), dtype), -np.eye(9, dtype=dtype)):
        assert_like_numpy(sl.linalg.qr, np.linalg.qr, a, mode, tile=3)


@pytest.mark.parametrize("shape", [(400, 300), (3000, 70), (33_000, 20)])
def test_qr_and_lstsq_on_the_default_tiles(shape):
    a, b = numbers("f8", *shape), numbers("f8", shape[0], 2)
    assert_like_numpy(sl.linalg.qr, np.linalg.qr, a)
    assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, b)


def test_a_tall_matrix_is_not_copied_whole_unless_q_is_wanted():
    a, b = numbers("f8", 100_000, 20), numbers("f8", 100_000, 1)
    with sl.Runtime(2, cuda=0, opencl=0):
        assert_like_numpy(sl.linalg.qr, np.linalg.qr, a, "r")
        assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, b)
        tracemalloc.start()
        sl.linalg.qr(a, "r"), sl.linalg.lstsq(a, b)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < a.nbytes / 2


@every_type
def test_lstsq(dtype):
    for (m, n), columns in itertools.product([(300, 6), (41, 20), (9, 9), (5, 9)], [(), (11,)]):
        a, b = numbers(dtype, m, n), numbers(dtype, m, *columns)
        assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, b, tile=4)
        a[:, 2], a[:, 4] = 0, a[:, 1]
        for rcond in (1e-5, 0.5):
            assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, b, rcond, tile=4)


@pytest.mark.parametrize("scale", [1e-308, 1e-200, 1e200, 1e307])
def test_lstsq_at_the_ends_of_the_range(scale):
    a, b = numbers("f8", 300, 6) * scale, numbers("f8", 300) * scale
    with np.errstate(all="ignore"):
        assert np.allclose(sl.linalg.lstsq(a, b, tile=4)[0], np.linalg.lstsq(a, b)[0])


@every_type
def test_backward_errors_are_as_small_as_lapacks(dtype):
    n, b = 130, numbers(dtype, 130, 4)
    for a in hard_matrices(dtype, n, n):
        lapacks = backward_error(a, scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b), b)
        x = sl.linalg.lu_solve(sl.linalg.lu_factor(a, tile=48), b, tile=48)
        assert_as_small(backward_error(a, x, b), lapacks, dtype)
        assert_as_small(backward_error(a, sl.linalg.solve(a, b, tile=48), b), lapacks, dtype)
        r = np.linalg.qr(a, "r")
        lapacks = backward_error(r, scipy.linalg.solve_triangular(r, b), b)
        assert_as_small(
            backward_error(r, sl.linalg.solve_triangular(r, b, tile=48), b), lapacks, dtype
        )

    root = conditioned(dtype, n, n, np.finfo(dtype).eps ** -0.35)
    h = root @ root.conj().T
    ours, lapacks = sl.linalg.cholesky(h, 48), scipy.linalg.cholesky(h, lower=True)
    assert_as_small(*(backward_error(f, f.conj().T, h) for f in (ours, lapacks)), dtype)

    for a in [*hard_matrices(dtype, n, n), *hard_matrices(dtype, 900, 20)]:
        both = sl.linalg.qr(a, tile=12), scipy.linalg.qr(a, mode="economic")
        by_column = (
            max(norm(q @ r - a, axis=0) / norm(a.astype(complex), axis=0)) for q, r in both
        )
        assert_as_small(*by_column, dtype)
        assert_as_small(*(norm(q.conj().T @ q - np.eye(len(r)), 2) for q, r in both), dtype)


@pytest.mark.parametrize("tile", [None, 4])
def test_stacks(tile):
    for batch, n in [((3, 2), 9), ((0,), 3), *([((2, 1500), 4)] if tile is None else [])]:
        a, b = numbers("c16", *batch, n, n) + 9 * np.eye(n), numbers("f8", batch[-1], n, 2)
        h = hermitian("c16", *batch, n)
        for name, *arguments in [
            *(("solve", a, each) for each in (b, numbers("f8", n))),
            *((name, a) for name in ("inv", "det", "slogdet", "qr")),
            ("cholesky", h),
            ("matmul", a, b),
        ]:
            ours, numpys = getattr(sl.linalg, name), getattr(np.linalg, name)
            assert_like_numpy(ours, numpys, *arguments, tile=tile)
        x = np.linalg.solve(a, b)
        assert np.allclose(sl.linalg.lu_solve(sl.linalg.lu_factor(a, tile=tile), b, tile=tile), x)
        assert np.allclose(h @ sl.linalg.solve(h, b, "pos", tile), b)
        assert np.allclose(np.triu(a) @ sl.linalg.solve_triangular(a, b, tile=tile), b)


@pytest.mark.parametrize("tile", [None, 8])
@pytest.mark.parametrize("flaw", ["zero row", "zero column", "ones"])
def test_singular_matrices(flaw, tile):
    a, b = numbers("f8", 30, 30), np.ones(30)
    a[{"zero row": 20, "zero column": (..., 20), "ones": ...}[flaw]] = flaw == "ones"
    for name, *arguments in [("solve", a, b), ("inv", a), ("det", a), ("slogdet", a)]:
        assert_like_numpy(getattr(sl.linalg, name), getattr(np.linalg, name), *arguments, tile=tile)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="exactly zero") as caught:
        factors, _ = sl.linalg.lu_factor(a, tile=tile)
    assert caught[0].filename == __file__
    with pytest.raises(LinAlgError, match="singular"):
        sl.linalg.solve_triangular(factors, b, tile=tile)


def test_one_singular_matrix_in_a_long_stack():
    a = numbers("f8", 5000, 3, 3)
    a[4321] = 0
    with pytest.raises(LinAlgError, match="Singular"):
        sl.linalg.inv(a)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite(bad):
    a, b = numbers("f8", 40, 20), np.ones(20)
    a[13, 17] = bad
    square = a[:20]
    for call in [
        lambda: sl.linalg.lu_factor(square, tile=8),
        lambda: sl.linalg.solve_triangular(square, b, lower=True, tile=8),
        lambda: sl.linalg.cho_solve((np.eye(20), True), a[13], tile=8),
        lambda: sl.linalg.lu_solve((np.eye(20), np.arange(20)), a[13], tile=8),
    ]:
        with pytest.raises(ValueError, match="infs or NaNs"):
            call()
    assert np.isfinite(sl.linalg.solve_triangular(square, b, lower=True, check_finite=False)).all()
    assert np.isnan(sl.linalg.qr(a, "r", tile=8)[-1, -1])
    if bad is np.nan:
        assert np.isnan(sl.linalg.solve(square, b, tile=8)).all()
        with np.errstate(invalid="ignore"):
            assert np.isnan(sl.linalg.det(square, tile=8))
        assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, np.ones(40), tile=8)


@pytest.mark.parametrize("tile", [None, 2])
def test_empty_and_bad_input(tile):
    shapes = [(0, 0), (0, 3), (3, 0), (2, 3), (3,), (), (0, 2, 2)]
    for a in [*map(np.ones, shapes), np.eye(2, dtype="e"), np.eye(2, dtype=int)]:
        for name in ("inv", "det", "slogdet", "qr"):
            assert_like_numpy(getattr(sl.linalg, name), getattr(np.linalg, name), a, tile=tile)
        for b in map(np.ones, [(0,), (3,), (3, 0), (2, 2, 2)]):
            assert_like_numpy(sl.linalg.lstsq, np.linalg.lstsq, a, b, tile=tile)
    factors, pivots = sl.linalg.lu_factor(np.ones((0, 0)), tile=tile)
    assert sl.linalg.lu_solve((factors, pivots), np.ones((0, 2)), tile=tile).shape == (0, 2)
    assert sl.linalg.solve_triangular(np.eye(3), np.ones((3, 0)), tile=tile).shape == (3, 0)
    for pivots in ([0, 7], [0, -1], [0], [0.0, 1.0]):
        with pytest.raises(ValueError, match="piv"):
            sl.linalg.lu_solve((np.eye(2), pivots), np.ones(2), tile=tile)
    with pytest.raises(ValueError, match="trans must be"):
        sl.linalg.solve_triangular(np.eye(2), np.ones(2), "H")


def test_a_matrix_times_its_transpose_is_exactly_symmetric():
    for a, tile in [(numbers("f8", 333, 150), None), (numbers("f4", 70, 45).T, 16)]:
        product = sl.linalg.matmul(a, a.T, tile)
        assert np.array_equal(product, product.T)
        assert_like_numpy(lambda: product, lambda: a @ a.T)  # noqa: B023


def test_scipys_blas_serves_where_numpy_shows_none():
    run_python("""
        from numpy.linalg import _umath_linalg
        _umath_linalg.__file__ = np.random.mtrand.__file__
        a = random_array(50, 50) + 1j
        assert np.allclose(sl.linalg.inv(a, tile=20), np.linalg.inv(a))
        assert "scipy.linalg" in sys.modules
    """)
