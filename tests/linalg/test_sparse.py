import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from linalg.oracle import numbers
from support import add

import starloom as sl
import starloom.numpy as snp
from starloom.sparse import csr


@pytest.fixture(autouse=True)
def _share_small_products(monkeypatch):
    monkeypatch.setattr(csr, "_LEAST_SHARED", 10)


def lopsided(dtype, index_type=np.int32):
    """With full rows first and empty ones last."""
    dense = numbers(dtype, 60, 45) * (numbers("f8", 60, 45) > np.linspace(-9, 9, 60)[:, None])
    a = scipy.sparse.csr_array(dense)
    a.indices, a.indptr = a.indices.astype(index_type), a.indptr.astype(index_type)
    return a


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "i4"])
def test_products_are_scipys(anywhere, dtype):
    for index_type, other in [(np.int32, dtype), (np.int64, "f8")]:
        theirs = lopsided(dtype, index_type)
        ours = sl.sparse.csr_array(theirs)
        for x in (numbers(other, 90)[::-2], numbers(other, 7, 45).T, numbers(other, 45, 1)):
            expected = theirs @ x
            for product, kind in [(ours @ x, np.ndarray), (ours.dot(snp.array(x) * 1), sl.Array)]:
                assert (type(product), product.dtype) == (kind, expected.dtype)
                np.testing.assert_allclose(
                    product, expected, rtol=1e-4 if dtype in ("f4", "c8") else 1e-12
                )


def test_the_tasks_have_equal_shares_of_the_non_zeros(tmp_path):
    a = sl.sparse.csr_array(lopsided("f8"))
    with sl.Runtime(2, 0, 0, trace=tmp_path):
        a @ np.ones(45)
    flops = sl.trace.load(tmp_path).tasks["flops"].to_pylist()
    assert sum(flops) == 2 * a.nnz
    assert len(flops) == 8
    assert max(flops) <= 2 * (a.nnz / 8 + 2 * 45)


def test_it_follows_tasks_and_sees_changes_to_the_matrix(rt):
    theirs, x = lopsided("f8"), np.zeros(45)
    ours, dense = sl.sparse.csr_array(theirs), theirs.toarray()
    add(x, 1)
    first = ours @ x
    add(theirs.data, theirs.data.copy())
    second = ours @ snp.ones(45)
    theirs.data[:] = 0
    assert np.allclose(first, dense.sum(1))
    assert np.allclose(second, 2 * dense.sum(1))


def test_it_is_a_scipy_matrix_in_all_else():
    line = scipy.sparse.diags([-1.0, 3.0, -1.0], [-1, 0, 1], shape=(50, 50))
    a, b = sl.sparse.csr_array(line), numbers("f8", 50)
    assert np.allclose(line @ scipy.sparse.linalg.cg(a, b, rtol=1e-12)[0], b)
    assert np.allclose(snp.array(b) @ a, b @ line)
    for same in (
        a.T.T,
        (2 * a) / 2,
        a @ scipy.sparse.eye(50),
        copy.deepcopy(a),
        pickle.loads(pickle.dumps(a)),
    ):
        assert np.allclose(same @ b, line @ b)
    with pytest.raises(ValueError, match="dimension mismatch"):
        a @ snp.ones(49)
