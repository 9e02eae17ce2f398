"""Products, factorisations and transforms of sl.Arrays, which become tasks among the kernels."""

import random
import re
import subprocess
import sys
import threading

import numpy
import pytest
import threadpoolctl
from arrays.random_programs import description, tiny_tiles
from linalg.oracle import assert_same, numbers
from support import Gate, run_python

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.linalg import running


@pytest.fixture(autouse=True)
def _tiny_matrix_tiles(tiny, monkeypatch):
    monkeypatch.setattr(running, "forced_tile", 4)
    monkeypatch.setattr("starloom.api.products.LEAST_WORK", 0)


def plain(value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(plain, value))
    return numpy.asarray(value) if type(value) is sl.Array else value


def result_in(np, line, dtype="f8"):
    shapes = {"a": (11, 11), "t": (70, 5), "v": (11,), "s": (3, 11, 11), "c": (4, 5, 6)}
    names = {name: np.array(numbers(dtype, *shape)) for name, shape in shapes.items()}
    names["a"] += 6 * np.array(numpy.eye(11))
    return eval(line, {"np": np, "la": np.linalg, **names})


def both(line, dtype="f8"):
    return result_in(np, line, dtype), result_in(numpy, line, dtype)


def lines(text):
    return [each.strip() for each in text.strip().replace("\n", ";").split(";")]


PRODUCTS = lines("""
    a @ a; a @ a.T; a[::-1, ::2].T @ a; a @ v; v @ a; s @ a; s @ s; a @ s; (a > 0) @ a
    a.real.astype(int) @ a.real.astype('i2'); np.dot(s, a); a.dot(v); np.inner(t, t[:9])
    np.matmul(a, a + 1); np.tensordot(c, c.T, ([1, 2], [1, 0])); la.multi_dot([a, a, v])
    la.matrix_power(a, 5); np.einsum('ij,kj', t, t[:7]); np.einsum('bij,bjk->kbi', s, s)
    np.einsum('...i,...i', s, a); np.einsum('ij,jk,kl->li', a, a, a); np.einsum('ijk,lj->li', c, t)
    np.einsum('i,j', v, v); np.einsum('ij,j', a, v); np.einsum('a...,b...->...ab', a, a)
""")
FACTORISATIONS = lines("""
    la.solve(a, v); la.solve(a + 1, s); la.inv(a.T); la.inv(s + a); la.qr(t); la.qr(a, mode='r')
    la.cholesky(a @ a.conj().T); la.cholesky(a @ a.conj().T, upper=True); la.det(a); la.slogdet(s)
    la.lstsq(t, t[:, 0] ** 2); la.lstsq(a, v, rcond=None); la.solve(a, [1] * 11); la.qr(t, 'raw')
    la.svd(t, compute_uv=False); la.pinv(t, 1e-3); np.einsum('ii,i', a, v); np.einsum('i,i', v, v)
    np.einsum('i,i,j', v, v, v); np.einsum('ij,jk', a[:, :1], a); np.dot(s, s); np.dot(a, 2)
""")


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_results_are_numpys(anywhere, dtype):
    for line in PRODUCTS + FACTORISATIONS:
        ours, numpys = both(line, dtype)
        assert_same(plain(ours), numpys)


@pytest.mark.parametrize("line", [line for line in PRODUCTS if not re.search(r"\bs\b", line)])
def test_a_product_returns_before_it_has_run(line):
    with sl.Runtime(1, 0, 0), tiny_tiles(window=1024):
        both(line)  # the first use of a loop checks it, and waits
        with Gate():
            ours, numpys = both(line)
            assert native.is_pending(ours)
        assert_same(plain(ours), numpys)


def test_errors_are_numpys():
    for line in lines("""
        a @ t; la.inv(t); la.solve(a, t); la.solve(0 * a, v); la.lstsq(t, v); la.qr(a, 'no')
        np.einsum('ij,jk', a, t); np.einsum('ij,jk->iik', a, a); np.einsum('i.j,jk', a, a)
        np.fft.fft(a, 0); np.fft.fft2(a, norm='no'); np.fft.fftn(a, axes=[2]); np.fft.rfft(a * 1j)
    """):
        with pytest.raises((TypeError, ValueError, IndexError)) as numpys:
            result_in(numpy, line)
        with pytest.raises(numpys.type) as ours:
            result_in(np, line)
        assert str(ours.value) == str(numpys.value)


def test_cholesky_passes_nan_on_where_numpy_does():
    a = numpy.eye(11)
    a[7, 2] = numpy.nan
    try:
        expected = numpy.linalg.cholesky(a)
    except numpy.linalg.LinAlgError:
        with pytest.raises(numpy.linalg.LinAlgError):
            np.linalg.cholesky(np.array(a))
    else:
        assert numpy.array_equal(np.linalg.cholesky(np.array(a)), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_transforms_have_numpys_bits(dtype):
    for line in lines("""
        fft(c); ifft(c, 9, 0, 'ortho'); rfft(c.real, axis=1); irfft(c); hfft(t, 4); ihfft(t.real)
        fft2(c); fft2(t.T); ifft2(c[::-1], (3, 8)); fftn(c); ifftn(c, axes=(2, 0)); rfft2(c.real)
        irfft2(c); rfftn(c.real, (4, 7), (0, 1)); irfftn(c, (5, 5), (2, 1)); fft2(c, axes=(1, 1))
        fftn(c, (-1, 3), (0, 1)); fft(v); fft2(c.real.astype(int))
    """):
        ours, numpys = both(f"np.fft.{line}", dtype)
        assert description(np.ascontiguousarray(ours)) == description(
            numpy.ascontiguousarray(numpys)
        ), line


def test_random_programs_keep_their_order():
    """Small integers make each product exact."""
    steps = lines("""
        X = (Y @ Z) % 7; X[...] = Y @ X.T % 5; X[2:] += Y[:-2]; X = X.T; X[3] = Y @ Z[:, 1] % 3
        X = np.einsum('ij,kj', Y, Z) % 7; view = numpy.asarray(X); view[1] += 1; view = 0 * view
        X = np.rint(np.linalg.solve(np.tril(Y % 2, -1) + np.eye(9), Z)) % 5; X[0, 0] = Y[1, 1]
    """)

    def run(np, seed):
        rng = random.Random(seed)
        names = {name: np.arange(81.0).reshape(9, 9) % at for at, name in enumerate("pqr", 3)}
        names |= {"np": np, "numpy": numpy, "view": numpy.zeros(2)}
        for step in rng.choices(steps, k=15):
            exec(step.translate({ord(c): rng.choice("pqr") for c in "XYZ"}), names)
        return [names[name].tolist() for name in "pqr"]

    def check(seeds):
        failures.extend(seed for seed in seeds if run(np, seed) != run(numpy, seed))

    failures = []
    other = threading.Thread(target=check, args=(range(60, 90),))
    other.start()
    check(range(60))
    other.join()
    assert not failures


def test_blas_gets_its_threads_back():
    before = threadpoolctl.threadpool_info()
    both("a @ a @ a")[0].sum()
    sl.wait()
    assert threadpoolctl.threadpool_info() == before


def test_the_library_gets_all_cores_of_an_open_runtime(tmp_path):
    a = np.array(numbers("f8", 130, 130))
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        values, vectors = np.linalg.eigh(a + a.T)
    assert type(vectors) is sl.Array
    assert np.allclose((a + a.T) @ vectors, vectors * values)
    tasks = sl.trace.load(tmp_path).tasks.to_pylist()
    assert [task["cores"] for task in tasks if task["name"] == "eigh"] == [2]


PROGRAM = """
import starloom.numpy as np
from starloom._core import arrays as native
from starloom.linalg import running
running.forced_tile = 50
good, bad = np.eye(300) * 4, np.ones((300, 300))
"""


def run_program(tmp_path, source, *launcher):
    (script := tmp_path / "program.py").write_text(PROGRAM + source)
    return subprocess.run(
        [sys.executable, *launcher, script], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("launcher", [(), ("-m", "starloom", "run")])
def test_a_factorisation_waits_only_where_its_error_could_be_handled(tmp_path, launcher):
    source = """
native.wait_through = lambda launch, wait=native.wait_through: (print("waited"), wait(launch))
def factor(a):
    return np.linalg.cholesky(a)
print((np.linalg.solve(factor(good), good) + 1)[0, 0])
try:
    x = factor(bad)
except np.linalg.LinAlgError:
    print("handled")
np.linalg.cholesky(good)
"""
    done = run_program(tmp_path, source, *launcher)
    assert (done.returncode, done.stdout.split()) == (0, ["3.0", "waited", "handled", "waited"])


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "print((x * 2).sum())",
        "import time; time.sleep(0.2); print(x[0, 0] + good[0, 0])",
        "import numpy, time; time.sleep(0.2); y = numpy.zeros(2); y += x[0, :2]; print(y)",
        "try: x.sum()\nexcept ValueError: pass\nprint(x[0, 0])",
    ],
)
def test_a_late_error_ends_the_program_before_any_value_is_read(tmp_path, rest):
    done = run_program(tmp_path, f"x = np.linalg.inv(bad)\n{rest}")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("LinAlgError: Singular matrix") == 1
    assert "program.py, line 7" in done.stderr


def test_a_long_loop_of_products_runs_in_flat_memory():
    run_python("""
        import starloom.numpy as snp
        from starloom.data import pool
        from starloom.linalg import running
        running.forced_tile = 200
        a, most = snp.eye(200), 0
        for _ in range(400):
            a = a @ a
            most = max(most, pool.usage().in_use_bytes)
        assert most < 20 * a.nbytes and a[5, 5] == 1, most
    """)
