import ctypes
import weakref
from ctypes import POINTER, c_double, c_long
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import cython_blas
from support import Gate, call, compile_bodies, eventually, fail, fill, total

import starloom as sl

AXPY = "void axpy(long n, double alpha, const double *x, double y[])"


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    path = compile_bodies(Path(__file__).with_name("bodies.c"), tmp_path_factory)
    return path


@pytest.fixture
def library(library_path):
    return ctypes.CDLL(library_path)


@pytest.fixture
def axpy(library):
    return sl.task(sl.native(library.axpy, AXPY), modes={"y": sl.InOut})


def test_a_ctypes_function(library, anywhere):
    library.axpy.argtypes = [c_long, c_double, POINTER(c_double), np.ctypeslib.ndpointer(float)]
    library.axpy.restype = None
    axpy = sl.task(library.axpy, modes={3: sl.InOut})
    x, y = np.arange(4.0), np.ones(4)
    axpy(4, 2, x, y)
    axpy(2, 1, y[:2], y[2:])
    assert total(y).result() == 20
    assert axpy.name == "axpy"
    with pytest.raises(TypeError, match="array of float64, not an array of float32"):
        axpy(4, 2, x, y.astype("f4"))


def test_a_numba_cfunc_with_annotated_modes(anywhere):
    numba = pytest.importorskip("numba")

    @sl.task
    @numba.cfunc("float64(CPointer(float64), intp)")
    def square(x: sl.InOut, n):
        array = numba.carray(x, n)
        array *= array
        return array.sum()

    x = np.arange(3.0)
    assert [square(x, n=3).result() for _ in range(2)] == [5, 17]


def test_a_capsule_with_arguments_by_reference(anywhere):
    ddot = sl.task(cython_blas.__pyx_capi__["ddot"])
    assert ddot(3, np.arange(3.0), 1, np.arange(6.0), 2).result() == 10


def test_every_kind_of_scalar(library, anywhere):
    address = ctypes.cast(library.mixed, ctypes.c_void_p).value
    prototype = "float (int8_t, float, unsigned short, double, int, int, int, int, long, char *)"
    mixed = sl.task(sl.native(address, prototype))
    assert mixed(-1, 0.5, 65535, 0.25, 1, 2, np.int8(3), True, -65536, "four").result() == 9.75


@pytest.mark.parametrize("view", [lambda a: a[1:3, 1:4], lambda a: a.T, lambda a: a[::-1, ::2]])
def test_any_layout_works_by_pointer_and_by_descriptor(library, axpy, anywhere, view):
    number_rows = sl.task(sl.native(library.number_rows, "void (sl_array *a)"), modes={"a": sl.Out})
    a, expected = np.zeros((4, 5)), np.zeros((4, 5))
    x = np.arange(view(a).size, dtype=float)
    number_rows(view(a))
    axpy(y=view(a), x=x, n=x.size, alpha=10)
    view(expected)[...] = np.indices(view(a).shape)[0] + 10 * x.reshape(view(a).shape)
    anywhere()
    assert np.array_equal(a, expected)


def test_futures_runtime_data_and_reductions_as_arguments(library, axpy, rt):
    reduce = sl.task(sl.native(library.axpy, AXPY), modes={"y": sl.Reduce})
    x, y = np.ones(3), sl.empty(3)
    fill(y, 1)
    with Gate(x):
        axpy(call(len, x), total(x), call(np.copy, x), y)
        for _ in range(10):
            reduce(3, 1, x, y)
    assert total(y).result() == 3 * 14


def test_native_tasks_run_while_another_thread_holds_the_gil(library, library_path):
    step = sl.task(sl.native(library.step, "void (double *x)"), modes={"x": sl.InOut})
    cells = np.zeros(4)
    with sl.Runtime(2):
        for k in range(1000):
            step(cells[k % 4, ...])
        assert ctypes.PyDLL(library_path).let_steps_run(1000)
    assert list(cells) == [250] * 4


def test_a_status_fails_the_task_and_stops_dependants(library, axpy, rt):
    body = sl.native(library.echo, "int (int status, double *x)", error=OSError)
    check = sl.task(body, modes={"x": sl.InOut})
    x = np.zeros(1)
    assert check(0, None).result() is None
    failed = check(-5, x)
    assert isinstance(axpy(1, 1, x, np.zeros(1)).exception(), sl.DependencyError)
    assert failed.exception().args == (-5,)
    broken = fail()
    assert check.options(after=broken)(0, None).exception().__cause__ is broken.exception()


def test_callbacks_run_and_arguments_are_freed_without_a_wait(axpy, rt):
    x, seen = np.zeros(1), []
    reference = weakref.ref(x)
    with Gate(x):
        axpy(1, 1, x, x).add_done_callback(seen.append)
        axpy(1, 1, x, x)
    del x
    assert eventually(lambda: len(seen) == 1 and reference() is None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (1.5, 1, x, x), "'n' must be a number that fits int64"),
        (lambda x: (2**63, 1, x, x), "'n' must be a number that fits int64"),
        (lambda x: (1, x[0, ...], x, x), "'alpha' must be a number"),
        (lambda x: (1, 1, x.astype(">f8"), x), "'x' must be an array of float64"),
        (lambda x: (1, 1, [1.0], x), "'x' must be an array of float64"),
        (lambda x: (1, 1, x, 1.0), "'y' must be an array of float64"),
        (lambda x: (1, 1, x), "missing.*'y'"),
        (lambda x: (2, 1, x[::2], x), "'x' is not contiguous.*overlaps.*'y'"),
    ],
)
def test_bad_arguments_raise_at_the_call(axpy, anywhere, arguments, message):
    with pytest.raises((TypeError, sl.AccessError), match=message):
        axpy(*arguments(np.zeros(4)))


@pytest.mark.parametrize(
    ("prototype", "message"),
    [
        (None, "no argtypes"),
        ("axpy", "not a C prototype"),
        ("void (long double x)", "by value"),
        ("void (struct point p)", "by value"),
        ("void (int a, int a)", "not a valid parameter"),
        (f"void ({', '.join(['double'] * 9)})", "at most 8"),
    ],
)
def test_bad_prototypes_are_refused(library, prototype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.native(library.axpy, prototype)
