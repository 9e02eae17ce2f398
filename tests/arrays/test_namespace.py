"""`starloom.numpy` has all of NumPy's names, and its arrays all of a plain one's attributes."""

import copy
import functools
import inspect
import pickle
import weakref

import numpy
import pytest
from arrays.random_programs import description
from outside import module
from support import ROOT

import starloom as sl
import starloom.numpy as np
from starloom._core import arrays as native


def test_all_names_are_there():
    assert set(dir(np)) >= set(numpy.__all__) == set(np.__all__)
    plain = numpy.eye(2)  # NumPy 2.0 lists a few names that only raise
    assert {n for n in dir(plain) if n[0] != "_" and hasattr(plain, n)} <= set(dir(sl.Array))
    assert (np.__version__, np.float32, np.add) == (numpy.__version__, numpy.float32, numpy.add)
    with pytest.raises(AttributeError, match="float64"):
        np.float_  # noqa: B018


def test_submodules_import_in_every_way():
    from starloom.numpy.lib.stride_tricks import sliding_window_view

    import starloom.numpy.linalg
    from starloom.numpy.testing import assert_equal

    assert starloom.numpy.linalg is np.linalg
    assert_equal(sliding_window_view(np.arange(3), 2), np.array([[0, 1], [1, 2]]))
    assert type(np.fft.fft([1, 2])) is type(np.emath.sqrt([-1])) is sl.Array
    with pytest.raises(ModuleNotFoundError):
        import starloom.numpy.nothing


def test_functions_look_like_numpys():
    assert inspect.signature(np.mean) == inspect.signature(numpy.mean)
    assert (np.mean.__name__, np.mean.__doc__) == ("mean", numpy.mean.__doc__)
    assert {np.mean: 1}[numpy.mean] == 1
    assert pickle.loads(pickle.dumps(np.mean)) is np.mean


@pytest.mark.parametrize(
    "line",
    [
        "np.ndarray((2, 3), 'i4', bytearray(24))",
        "np.mgrid[:2, :3]",
        "np.ogrid[:2, :3][1]",
        "np.r_[x[0], 1:3]",
        "np.linalg.eigh(x.T @ x).eigenvalues",
        "np.einsum('ij->j', x)",
        "x.view('i8')",
        "x.view(np.ndarray).mT",
        "x.flat[x.ravel() > 4]",
        "(x * 1j).imag",
        "copy.deepcopy(x)",
        "copy.copy(x.T)",
        "np.nan_to_num(x, copy=False)",
        "np.asarray(numpy.ones(3))",
        "np.float64(2) * x",
        "numpy.sum(x, axis=0)",
        "numpy.ones(4) + x",
    ],
)
def test_a_result_is_ours_and_equals_numpys(line, tiny):
    def result_in(np):
        x = np.arange(12.0).reshape(3, 4) + 1
        return eval(line, {"np": np, "x": x, "numpy": numpy, "copy": copy})

    assert type(result_in(np)) is sl.Array
    assert description(result_in(np)) == description(result_in(numpy))


@pytest.mark.parametrize(
    "line",
    [
        "x.shape = 2, 6",
        "x.dtype = 'i8'",
        "x.real = 3",
        "x.flat = [1, 2]",
        "x.flat[::5] = 0",
        "x.resize(5, 3, refcheck=False)",
        "x.flags.writeable = False",
        "x[::-1].sort(axis=0)",
        "np.fill_diagonal(x, 0)",
        "np.add.at(x, ([0, 0], [1, 1]), 1)",
        "np.putmask(x, x > 3, 0)",
        "numpy.ones((2, 3, 4)).mean(axis=0, out=x)",
        "numpy.arange(24).reshape(2, 3, 4).std(axis=0, out=x)",
        "for each in np.nditer(x, op_flags=['readwrite']): each *= 2",
        "for row in x: row += 1",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_change_in_place_comes_after_earlier_reads(line, tiny):
    def arrays_in(np):
        x = np.arange(12.0).reshape(3, 4) + 1
        earlier = x * 2
        exec(line, {"np": np, "x": x, "numpy": numpy})
        return description(x), description(earlier)

    assert arrays_in(np) == arrays_in(numpy)


def test_conversions_and_printing(tiny):
    def texts_in(np):
        x = np.arange(12.0).reshape(3, 4) / 3
        one = (x + 1)[0, 0, ...]
        numbers = float(one), int(one), complex(one), bool(one), [5, 6][one.astype(int)]
        return repr(x + 1), str(x + 1), f"{one:.2f}", 1.0 in x, repr(x.T.flags), numbers

    assert texts_in(np) == texts_in(numpy)


def test_both_kinds_are_an_ndarray():
    class Tagged(np.ndarray):
        pass

    describe = functools.singledispatch(lambda _: "other")
    describe.register(np.ndarray, lambda _: "array")
    tagged = np.ones(2).view(Tagged)
    for array in (np.ones(2), numpy.ones(2), tagged):
        assert isinstance(array, np.ndarray)
        assert describe(array) == "array"
    assert type(np.ones(2)) == np.ndarray  # noqa: E721
    assert type(tagged + np.ones(2)) is Tagged
    assert not isinstance(np.ones(2), Tagged | numpy.ndarray)
    assert isinstance(numpy.random.default_rng(), np.random.Generator)


def test_a_class_may_give_our_arrays_to_numpy():
    class Field:
        def __init__(self):
            self.values = np.arange(3) * 2

        def __array__(self, dtype=None, copy=None):
            return self.values

    assert np.sum(Field()) == numpy.sum(Field()) == 6


def test_read_only_memory_stays_so():
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.frombuffer(b"12345678").flags.writeable = True


def test_other_dtypes_are_plain_arrays():
    for array in (
        np.array(["a"]),
        np.zeros(2, "M8[s]"),
        np.zeros(2, ">f8"),
        np.ones(2).astype("O"),
    ):
        assert type(array) is numpy.ndarray


def test_an_array_dies_with_its_last_name(quiet):
    x = np.ones(10_000)
    y, reference = x + 1, weakref.ref(x)
    del x
    assert native.is_pending(y)
    assert (reference(), y[0]) == (None, 2)


@pytest.mark.thorough
def test_a_type_checker_sees_numpys_types(tmp_path):
    (tmp_path / "typed.py").write_text(
        "import starloom.numpy as np\n"
        "from starloom.numpy.linalg import norm\n"
        "reveal_type(np.zeros(3))\n"
        "reveal_type(norm(np.random.default_rng().random(3)))\n"
        "np.zeros(3).no_such_method()\n"
    )
    cache = f"--cache-dir={ROOT / '.mypy_cache'}"
    said, _, _ = module("mypy.api").run(["--strict", cache, str(tmp_path / "typed.py")])
    assert 'is "numpy.ndarray[' in said
    assert 'is "numpy.float' in said
    assert 'has no attribute "no_such_method"' in said


@pytest.mark.parametrize("shape", [(), (3,), (300, 300)])
def test_a_view_as_an_arrays_own_class(shape):
    x = np.zeros(shape)
    views = x.view(type(x)), x.view(type=type(x)), x.view("i8", type(x))
    x += 1
    assert [(type(each), each.dtype.kind) for each in views] == [(sl.Array, k) for k in "ffi"]
    assert (views[0] == 1).all()


def test_a_write_to_a_broadcast_result_warns_as_in_numpy(tiny):
    row = np.arange(3.0)
    wide, _ = np.broadcast_arrays(row, np.ones((2, 3)))
    with pytest.warns(DeprecationWarning, match="broadcast_arrays"):
        wide[0][1] = 7
    assert (type(wide), row.tolist()) == (sl.Array, [0, 7, 2])
    wide.flags.writeable = True
    wide[1, 2] = 8
    assert row.tolist() == [0, 7, 8]


def test_a_subclass_can_hand_our_arrays_to_the_default_ufunc_method():
    class Marked(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            copies = [np.array(each) for each in inputs]
            return super().__array_ufunc__(ufunc, method, *copies, **options).view(Marked)

    total = np.arange(3).view(Marked) + 1
    assert (type(total), total.tolist()) == (Marked, [1, 2, 3])
