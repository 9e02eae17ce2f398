import numpy as np
import pytest
from device_tasks import runtime_with
from numpy.linalg import LinAlgError
from support import assert_close, positive_definite, random_array

import starloom as sl
from starloom.linalg import kernels, tiling

pytestmark = pytest.mark.parametrize("kind", ["opencl", "cuda"], indirect=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cap", [None, 4 * 48 * 48 * 8])
def test_cholesky_runs_on_two_kinds_of_device(kind, dtype, cap):
    a = positive_definite(301, dtype)
    with runtime_with(kind, device_memory=cap) as rt:
        assert_close(sl.linalg.cholesky(a, 48), np.linalg.cholesky(a))
        fortran = np.asfortranarray(a)
        assert_close(sl.linalg.cholesky(fortran, 48, overwrite=True), np.linalg.cholesky(a))
        b = random_array(301, 50, dtype=dtype)
        assert_close(sl.linalg.solve(a, b, "pos", 48), np.linalg.solve(a, b))
    assert min(rt.stats().tasks_by_device.values()) > 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_each_kernel_matches_the_cpus(kind, dtype, transpose_a, transpose_b):
    def compute(potrf, trsm, syrk, gemm, reflect):
        a = random_array(*(37, 70)[:: -1 if transpose_a else 1], dtype=dtype)
        b = random_array(*(70, 45)[:: -1 if transpose_b else 1], dtype=dtype)
        c, square = random_array(37, 45, dtype=dtype), np.eye(len(a), dtype=dtype)
        gemm(0.5, a, transpose_a, b, transpose_b, c)
        syrk(-0.5, a, square)
        left = transpose_b
        t = positive_definite(37 if left else 45, dtype)
        potrf(t)
        trsm(t, transpose_a, c, left, True, False)
        trsm(positive_definite(len(t), dtype) / 99, transpose_a, c, left, False, True)
        reflect(random_array(37, 5, dtype=dtype), t[:5, :5], transpose_a, c)
        return c, square, t

    tasks = [*map(kernels.computing_task, ["potrf", "trsm", "syrk", "gemm", "reflect"])]
    with runtime_with(kind):
        on_device = [
            k.options(on=kind) if kind in {i.kind for i in k.definition.implementations} else k
            for k in tasks
        ]
        pairs = list(
            zip(compute(*on_device), compute(*(k.options(on="cpu") for k in tasks)), strict=True)
        )
    for actual, expected in pairs:
        assert_close(actual, expected)


def test_lu_and_qr_share_their_updates_with_a_device(kind):
    a, b = random_array(150, 150), random_array(150, 40)
    with runtime_with(kind) as rt:
        assert np.allclose(sl.linalg.solve(a, b, tile=32), np.linalg.solve(a, b))
        assert all(map(np.allclose, sl.linalg.qr(a, tile=32), np.linalg.qr(a)))
    assert min(rt.stats().tasks_by_device.values()) > 0


def test_what_has_no_device_kernel_sees_what_a_device_wrote(kind):
    a, whole = random_array(40, 40), np.random.default_rng(0).integers(2**40, size=(40, 40))
    with runtime_with(kind):
        square = np.zeros((40, 40))
        kernels.computing_task("gemm").options(on=kind)(1.0, a, False, a, False, square)
        assert np.allclose(a @ a @ sl.linalg.solve(square, a[0]), a[0])
        assert np.array_equal(sl.linalg.matmul(whole, whole, 16), whole @ whole)
        assert_close(sl.linalg.matmul(1j * a, a, 16), 1j * a @ a)


@pytest.fixture
def _updates_on_device(kind, monkeypatch):
    monkeypatch.setattr(tiling, "_EVERYWHERE", (kind,))


@pytest.mark.usefixtures("_updates_on_device")
def test_a_device_spreads_nan_and_infinity_as_numpy_does(kind):
    a, b = random_array(21, 19), random_array(19, 18)
    a[3, 18], a[20, 0], b[18, 5], b[7, 17] = np.inf, np.nan, 0, -np.inf
    with runtime_with(kind) as rt, np.errstate(invalid="ignore"):
        np.testing.assert_allclose(sl.linalg.matmul(a, b, 16), a @ b)
    assert rt.stats().tasks_by_device[kind] == 8


@pytest.mark.usefixtures("_updates_on_device")
def test_an_input_changed_between_calls_is_seen(kind):
    a, b = random_array(40, 30), random_array(30, 20)
    with runtime_with(kind):
        for _ in range(2):
            assert_close(sl.linalg.matmul(a, b, 16), a @ b)
            a += 1


@pytest.mark.parametrize("tile", [16, 1024])
def test_a_matrix_that_is_not_positive_definite(kind, tile):
    a = np.eye(1100 if tile > 100 else 100)
    a[90, 90] = -1
    with runtime_with(kind):
        with pytest.raises(LinAlgError, match="order 91 "):
            sl.linalg.cholesky(a, tile)
        with pytest.raises(LinAlgError, match="order 91 "):
            sl.linalg.solve(a, np.ones(len(a)), "pos", tile)
