"""Other libraries take sl.Arrays, and see every change to the memory that they were given."""

import ctypes
import io
import pickle

import numpy
import pytest
from outside import module

import starloom.numpy as np
from starloom._core import arrays as native

EXPECTED = numpy.arange(1.0, 13).reshape(3, 4)
pytestmark = pytest.mark.usefixtures("tiny")


def pending():
    x = np.arange(12.0).reshape(3, 4) + 1
    assert native.is_pending(x)
    return x


def by_address(x):
    return numpy.ctypeslib.as_array(x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), x.shape)


@pytest.mark.parametrize("expose", [numpy.asarray, memoryview, numpy.from_dlpack, by_address])
def test_exposed_memory_is_always_current(expose):
    x = pending()
    before = x * 1
    view = numpy.asarray(expose(x))
    x += 1
    assert view[0, 0] == 2
    after = x * 1
    if view.flags.writeable:
        view[...] = 0
    assert (before[0, 0], after[0, 0], x[0, 0]) == (1, 2, view[0, 0])


def test_operations_are_recorded_again_once_the_view_has_gone():
    x = pending()
    numpy.asarray(x)
    x += 1
    assert native.is_pending(x)


@pytest.mark.parametrize("size", [3, 1000])
def test_a_plain_operand_may_change_afterwards(size):
    plain = numpy.ones(size)
    total, same = np.ones((5, size)) + plain, np.asarray(plain)
    same += 1
    assert plain[0] == 2
    plain[:] = 9
    assert (total.max(), same[0]) == (2, 9)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_opens_without_starloom(protocol):
    assert pickle.dumps(pending(), protocol) == pickle.dumps(EXPECTED, protocol)


def test_files():
    for save in (np.save, numpy.save):
        save(file := io.BytesIO(), pending())
        file.seek(0)
        assert np.load(file).tolist() == EXPECTED.tolist()


def test_scipy():
    from scipy import linalg, ndimage, sparse
    from scipy.sparse.linalg import lsqr, splu

    for use in (
        linalg.svdvals,
        ndimage.laplace,
        lambda x: sparse.csr_array(x) @ x.T,
        lambda x: lsqr(x, x[:, 0])[0],
        lambda x: splu(sparse.eye(3, format="csc")).solve(x),
    ):
        assert type(use(EXPECTED)) is numpy.ndarray
        assert numpy.array_equal(use(pending()), use(EXPECTED))


def test_a_module_that_knows_only_numpy(tmp_path, monkeypatch):
    (tmp_path / "old_helper.py").write_text(
        "import numpy as np\n"
        "def shuffled(x):\n"
        "    assert isinstance(x, np.ndarray)\n"
        "    np.random.seed(0)\n"
        "    np.random.shuffle(x)\n"
        "    np.random.default_rng(0).shuffle(x)\n"
        "    return x * 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    shuffled = module("old_helper").shuffled
    assert native.is_pending(ours := shuffled(pending()))
    assert ours.tolist() == shuffled(EXPECTED.copy()).tolist()


def test_a_library_draws_plain_arrays_from_our_generator():
    from scipy import sparse

    ours, plain = (
        sparse.random(9, 9, 0.5, random_state=n.random.default_rng(0)) for n in (np, numpy)
    )
    assert type(ours.data) is numpy.ndarray
    assert numpy.array_equal(ours.toarray(), plain.toarray())


@pytest.mark.thorough
def test_matplotlib():
    from matplotlib.figure import Figure

    def picture(x):
        figure = Figure((2, 2), 40)
        axes = figure.subplots()
        (
            axes.imshow(x),
            axes.hist(x),
            axes.plot(x[0], x[1]),
            axes.contour(x),
            axes.scatter(x[0], x[1], c=x[2]),
        )
        figure.savefig(file := io.BytesIO(), format="raw")
        return file.getvalue()

    assert picture(pending()) == picture(EXPECTED)


@pytest.mark.thorough
def test_pandas():
    pandas = module("pandas")

    def table(x):
        frame = pandas.DataFrame(x)
        frame["more"] = x[:, 0] * 2
        frame = frame.assign(sum=frame[0] + x[:, 1], bin=pandas.cut(x[:, 0], 2).codes)
        return frame.groupby(x[:, 0] > 1).sum() + frame[x[:, 0] > 1].iloc[x[:2, 0] > 1].sum()

    assert table(pending()).equals(table(EXPECTED))


@pytest.mark.thorough
def test_h5py(tmp_path):
    with module("h5py").File(tmp_path / "fields.h5", "w") as file:
        file["x"] = pending()
        file["x"][0] = pending()[1]
        assert file["x"][np.arange(2)].tolist() == [EXPECTED[1].tolist()] * 2


@pytest.mark.thorough
def test_netcdf(tmp_path):
    with module("netCDF4").Dataset(tmp_path / "fields.nc", "w") as file:
        axes = [file.createDimension(name, n) for name, n in zip("yx", EXPECTED.shape, strict=True)]
        field = file.createVariable("field", "f8", axes)
        field[:] = pending()
        field[0] = pending()[1]
        assert field[np.arange(2)].tolist() == [EXPECTED[1].tolist()] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("signature", [(), ("f8[:](f8[:, :])",)])
def test_numba(signature):
    @module("numba").njit(*signature)
    def double(x):
        sums = np.zeros(len(x))
        for i in range(len(x)):
            x[i] *= 2
            sums[i] = np.sum(x[i]) + np.linalg.norm(np.ones(1))
        return sums

    x = pending()
    before = x + 0
    assert double(x).tolist() == double(EXPECTED.copy()).tolist() == [21, 53, 85]
    assert (before[0, 0], x[0, 0]) == (1, 2)
