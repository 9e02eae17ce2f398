import threading

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from support import (
    Gate,
    add,
    assert_close,
    call,
    fail,
    fill,
    positive_definite,
    random_array,
    total,
)

import starloom as sl

DTYPES = [np.float32, np.float64]
SIZES = [(0, None), (1, None), (5, 1), (37, 8), (64, 64), (65, 64), (200, 1000), (515, None)]


def spaced(a):
    wide = np.zeros((2 * len(a), 3 * a.shape[1]), a.dtype)
    wide[::2, ::3] = a
    return wide[::2, ::3]


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "block": lambda a: np.pad(a, 3)[3:-3, 3:-3],
    "strided": spaced,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "tile"), SIZES)
@pytest.mark.usefixtures("either_kernels")
def test_any_size_matches_numpy(rt, n, tile, dtype):
    a, b = positive_definite(n, dtype), random_array(n, 70, dtype=dtype)
    assert_close(sl.linalg.cholesky(a, tile), np.linalg.cholesky(a))
    assert_close(sl.linalg.solve(a, b, "pos", tile), np.linalg.solve(a, b))
    assert_close(sl.linalg.solve(a, b[:, 0], "pos", tile), np.linalg.solve(a, b[:, 0]))
    assert_close(sl.linalg.matmul(a, b, tile), a @ b)
    assert_close(sl.linalg.matmul(b.T, b, tile), b.T @ b)
    assert np.array_equal(a, positive_definite(n, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tile", [10, 150])
def test_any_layout_matches_numpy(rt, layout, tile):
    arrange = LAYOUTS[layout]
    a, b = positive_definite(151), random_array(151, 11)
    assert_close(sl.linalg.matmul(arrange(a), arrange(b), tile), a @ b)
    assert_close(sl.linalg.solve(arrange(a), arrange(b), "pos", tile), np.linalg.solve(a, b))
    lower_only = arrange(np.where(np.tri(151), a, np.nan))
    assert_close(sl.linalg.cholesky(lower_only, tile), np.linalg.cholesky(a))
    assert sl.linalg.cholesky(lower_only, tile, overwrite=True) is lower_only
    assert_close(lower_only.astype(float), np.linalg.cholesky(a))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.usefixtures("either_kernels")
def test_a_power_of_two_pitch_which_takes_the_copying_path(rt, dtype, order):
    a = positive_definite(1536, dtype)
    b = random_array(1536, 512, dtype=dtype)
    work = np.array(a, order=order)
    assert_close(sl.linalg.cholesky(work, 520, overwrite=True), np.linalg.cholesky(a))
    assert_close(sl.linalg.cholesky(a), np.linalg.cholesky(a))
    assert_close(sl.linalg.solve(a, b, "pos"), np.linalg.solve(a, b))
    assert_close(sl.linalg.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (random_array(9), random_array(9, 4)),
        (random_array(4, 9), random_array(9)),
        (random_array(9), random_array(9)),
        (random_array(4, 9)[:, :1], random_array(4, 9)[:1]),
        (random_array(9, 9)[:, 2], random_array(9, 9)[::-1, 3]),
        (np.broadcast_to(random_array(9), (4, 9)), random_array(9, 2)),
        (random_array(3, 0), random_array(0, 2)),
        (random_array(3, 4, dtype="f4"), random_array(4, 2)),
    ],
)
def test_matmul_of_vectors_and_odd_shapes(a, b):
    assert_close(sl.linalg.matmul(a, b, tile=2), np.asarray(a @ b))


def test_lists_and_integers_become_float64():
    assert_close(sl.linalg.cholesky([[4, 2], [2, 10]]), np.array([[2.0, 0], [1, 3]]))


@pytest.mark.parametrize(
    ("place", "value"), [((90, 90), -1), ((90, 3), np.nan), ((90, 90), np.inf)]
)
@pytest.mark.parametrize("tile", [16, None])
def test_a_matrix_that_is_not_positive_definite(anywhere, place, value, tile):
    a = positive_definite(100)
    a[place] = value
    with pytest.raises(LinAlgError, match=r"not positive definite.*order 91 "):
        sl.linalg.cholesky(a, tile)
    for b in (np.ones(100), np.ones((100, 0))):
        with pytest.raises(LinAlgError, match="order 91 "):
            sl.linalg.solve(a, b, "pos", tile)
    with pytest.raises(LinAlgError, match="order 91 "):
        sl.linalg.cholesky(a, tile, overwrite=True)
    assert total(a[:0]).exception() is total(a).exception() is None


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: sl.linalg.cholesky(np.ones((2, 3))), LinAlgError, "square"),
        (lambda: sl.linalg.cholesky(np.eye(2, dtype="U1")), TypeError, "U1"),
        (lambda: sl.linalg.cholesky(np.eye(2), tile=0), ValueError, "tile"),
        (lambda: sl.linalg.cholesky(np.eye(2, dtype=int), overwrite=True), TypeError, "int64"),
        (
            lambda: sl.linalg.cholesky(np.broadcast_to(1.0, (2, 2)), 1, True),
            ValueError,
            "read-only",
        ),
        (lambda: sl.linalg.solve(np.eye(2), np.ones(3), "pos"), ValueError, "2 rows"),
        (lambda: sl.linalg.matmul(np.eye(2), np.eye(3)), ValueError, "shapes"),
        (lambda: sl.linalg.matmul(np.ma.ones(2), np.ones(2)), TypeError, "masked"),
    ],
)
def test_bad_input(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_it_follows_pending_tasks_and_waits_for_nothing_else(rt):
    a, data = np.zeros((40, 40)), sl.empty((40, 40))
    with Gate():
        unrelated = fail()
        add(a, positive_definite(40))
        fill(data, a)
        expected = np.linalg.cholesky(positive_definite(40))
        for operand in (a, data, call(np.copy, a), list(a)):
            assert_close(sl.linalg.cholesky(operand, 8), expected)
    assert isinstance(unrelated.exception(), ValueError)


def test_an_input_that_a_failed_task_should_have_written_is_refused(rt):
    failed = fail(a := np.eye(4))
    with pytest.raises(sl.DependencyError):
        sl.linalg.cholesky(a)
    assert isinstance(failed.exception(), ValueError)


def test_inside_a_task_it_runs_inline():
    a = positive_definite(50)
    with sl.Runtime(1) as rt:
        assert_close(call(sl.linalg.cholesky, a, 8).result(), np.linalg.cholesky(a))
        assert isinstance(call(sl.linalg.cholesky, -a).exception(), LinAlgError)
    assert rt.stats().tasks_by_device["cpu"] == 2


def test_its_own_runtime_does_not_capture_other_threads_calls():
    thread = threading.Thread(target=sl.linalg.cholesky, args=(positive_definite(600), 16))
    thread.start()
    while thread.is_alive():
        assert call(threading.get_ident).result() == threading.get_ident()


@pytest.mark.parametrize(("order", "dtype"), [("C", np.float64), ("F", np.float32)])
@pytest.mark.usefixtures("either_kernels")
def test_the_default_tiles_of_a_large_matrix_fuse_their_updates(order, dtype):
    a = np.asarray(positive_definite(1100, dtype), order=order)
    expected = np.linalg.cholesky(a)
    with sl.Runtime(1, 0, 0):
        assert_close(sl.linalg.cholesky(a, overwrite=True), expected)
    assert sl.Machine.local(1, 0, 0).has_cost("gemm_trsm", 0)


def test_a_simulated_machine_needs_no_cost_for_the_fused_update():
    with sl.Runtime(1, 0, 0):
        sl.linalg.cholesky(positive_definite(256), tile=64)
    machine = sl.Machine.local(1, 0, 0)
    assert not machine.has_cost("gemm_trsm", 0)
    with sl.Runtime(simulate=machine) as rt:
        sl.linalg.cholesky(np.empty((1100, 1100)))
    assert rt.stats().makespan_s > 0
