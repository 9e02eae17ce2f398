"""Each CPU kernel on tiles of awkward shapes. Small integers make every result exact."""

import ctypes
import mmap
from functools import partial

import numpy as np
import pytest

from starloom.linalg.kernels import computing_task

pytestmark = [
    pytest.mark.usefixtures("rt", "either_kernels"),
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
]

potrf, syrk, gemm, gemm_trsm = map(computing_task, ["potrf", "syrk", "gemm", "gemm_trsm"])
trsm = partial(computing_task("trsm"), lower=True, unit=False)

# Around the sizes of a vector, a panel and a block of panels, in both precisions.
EDGES = [1, 7, 15, 16, 17, 23, 24, 25, 31, 33, 47, 48, 49, 97, 255, 257, 383, 384, 385, 409, 770]


def shapes(count):
    random = np.random.default_rng(count)
    return zip(*(random.permutation(EDGES * 2) for _ in range(count)), strict=True)


def integers(rows, columns, dtype):
    return np.random.default_rng([rows, columns]).integers(-3, 4, (rows, columns)).astype(dtype)


def triangle(n, dtype):
    return np.tril(integers(n, n, dtype), -1) + np.diag(2 ** (np.arange(n) % 3)).astype(dtype)


def lower_only(a, above=np.nan):
    return np.where(np.tri(len(a), dtype=bool), a, a.dtype.type(above))


def framed(a):
    """A copy among NaNs, which spoil a result if they are read."""
    return np.pad(a, ((1, 2), (3, 18)), constant_values=np.nan)[1:-2, 3:-18]


def assert_updates(tile, expected, kernel, transposed=False):
    """The frame is of numbers, since an addition would leave a NaN as it was."""
    whole = np.pad(tile, 17, constant_values=0.5)
    inside = whole[17:-17, 17:-17]
    kernel(inside.T if transposed else inside).result()
    assert np.array_equal(whole, np.pad(expected, 17, constant_values=0.5)), tile.shape


def test_gemm(dtype):
    few_rows = [(2, 256, 5), (12, 1100, 263), (300, 3, 20)]
    for m, n, k in [*shapes(3), *few_rows]:
        a, b, c = integers(m, k, dtype), integers(n, k, dtype) + 1, integers(m, n, dtype)
        left, right, expected = framed(a), framed(b), c + 2 * a @ b.T
        assert_updates(c, expected, partial(gemm, 2.0, left, False, right, True))
        assert_updates(c, expected, partial(gemm, 2.0, left, False, framed(b.T.copy()), False))
        assert_updates(c.T, expected.T, partial(gemm, 2.0, left, False, right.T, False), True)


def test_syrk_leaves_what_is_above_the_diagonal(dtype):
    for n, k in shapes(2):
        a, c = integers(n, k, dtype), integers(n, n, dtype)
        assert_updates(c, c - np.tril(a @ a.T), partial(syrk, -1.0, framed(a)))


def test_trsm_ignores_what_is_above_the_diagonal(dtype):
    for m, n in shapes(2):
        x, t = integers(m, n, dtype), triangle(n, dtype)
        given = framed(lower_only(t))
        assert_updates(x @ t.T, x, partial(trsm, given, True, left=False))
        assert_updates(x @ t.T, x, partial(trsm, given, False, left=True), True)
        assert_updates(x @ t, x, partial(trsm, given, False, left=False))


def test_gemm_trsm(dtype):
    for m, n, k in shapes(3):
        a, b = integers(m, k, dtype), integers(n, k, dtype) + 1
        x, t = integers(m, n, dtype), triangle(n, dtype)
        operands = framed(a), framed(b), framed(lower_only(t))
        assert_updates(x @ t.T + a @ b.T, x, partial(gemm_trsm, *operands))


def test_potrf(dtype):
    for n in EDGES:
        t = triangle(n, dtype)
        assert_updates(lower_only(t @ t.T), t, potrf)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_only_what_depends_on_it(dtype, bad):
    x, t = integers(21, 61, dtype), triangle(61, dtype)
    b = x @ t.T
    b[20, 35] = bad
    trsm(t, True, b, False).result()
    assert np.array_equal(b[:20], x[:20])
    assert np.array_equal(b[20, :35], x[20, :35])
    assert not np.isfinite(b[20, 35:]).any()


def before_an_unreadable_page(a):
    length = -(-a.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + length)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[length - a.nbytes : length].view(a.dtype).reshape(a.shape)
    copy[...] = a
    return copy


@pytest.mark.parametrize("either_kernels", ["strips"], indirect=True)
def test_strips_touch_nothing_past_the_end_of_a_tile(dtype):
    a, b = integers(19, 35, dtype), integers(27, 35, dtype)
    x, t = integers(19, 27, dtype), triangle(27, dtype)
    operands = [before_an_unreadable_page(each) for each in (a, b, t, x @ t.T + a @ b.T)]
    gemm_trsm(*operands).result()
    assert np.array_equal(operands[-1], x)
    right, product = map(before_an_unreadable_page, (b.T, 0 * x))
    gemm(1.0, operands[0], False, right, False, product).result()
    assert np.array_equal(product, a @ b.T)
