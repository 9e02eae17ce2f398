"""SciPy's sparse matrices."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from data.sequential import are_ordered, each, interleave, sequential

import starloom as sl

DENSE = np.array([[4.0, 1, 0, 0], [1, 4, 1, 0], [0, 1, 4, 1], [0, 0, 1, 4]])


def unsorted(kind=scipy.sparse.csr_array):
    """With a duplicate, too."""
    return kind((np.arange(1.0, 8), [1, 0, 0, 2, 1, 2, 3], [0, 3, 5, 6, 7]), shape=(4, 4))


FORMATS = each(
    **{
        name: lambda name=name: getattr(scipy.sparse, name)(DENSE)
        for form in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
        for name in (f"{form}_array", f"{form}_matrix")
    },
    unsorted_csr=unsorted,
    unsorted_csc=lambda: unsorted(scipy.sparse.csc_matrix),
    unsorted_coo=lambda: unsorted().tocoo(),
)
pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")


@pytest.mark.parametrize("make", FORMATS)
@sequential
def test_a_matrix_is_ordered(run, make):
    @run.task
    def scale(a: sl.InOut, k):
        a *= k

    a, product = make(), run.task(lambda a, x: (type(a), a @ x))
    return [(product(a, np.ones(4)), scale(a, k)) for k in (2, 3)], a


@pytest.mark.parametrize("make", FORMATS)
@sequential
def test_a_reader_may_do_all_that_changes_no_value(run, make):
    reads = [
        lambda a: (a.T @ a, a + a, a.sum(0), a.diagonal(), abs(a), a.multiply(a), a > 1),
        lambda a: [a.asformat(form) for form in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")],
        lambda a: (a.count_nonzero(), a.nonzero(), a.power(2), a.astype(int), a.reshape(2, 8)),
        lambda a: (a.tocsr().max(), a.tocsr()[1:, [0, 2]], scipy.sparse.linalg.norm(a)),
        lambda a: scipy.sparse.linalg.spsolve(a, np.ones(4)).round(9),
        lambda a: scipy.sparse.linalg.splu(a).solve(np.ones(4)).round(9),
        lambda a: scipy.sparse.linalg.gmres(a, np.ones(4))[0].round(9),
        lambda a: scipy.sparse.csgraph.shortest_path(a.tocsr()),
        lambda a: a,
    ]
    return [run.task(read)(make()) for read in reads]


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
@sequential
def test_a_matrix_is_ordered_with_its_arrays(run, form):
    a = scipy.sparse.csr_array(DENSE).asformat(form)
    return interleave(run, a.data, a, lambda a: a.data)


@pytest.mark.parametrize("form", ["csr", "csc", "lil", "dok"])
@sequential
def test_tasks_may_change_the_pattern(run, form):
    @run.task
    def put(a: sl.InOut, i, j):
        a[i, j] = a.sum()

    a = scipy.sparse.csr_array(DENSE).asformat(form)
    return [(put(a, i, 3 - i), run.task(lambda a: a.toarray())(a)) for i in range(4)], a


@pytest.mark.parametrize("make", [case for case in FORMATS if "bsr" not in case.id])
@sequential(or_refuses="victim")
def test_an_undeclared_change(run, make):
    a = make()
    for k in (2, 3):
        run.task(lambda victim, k: victim.setdiag(victim.diagonal() * k + 1))(a, k)
    return a


@sequential
def test_a_matrix_whose_data_the_program_replaces(run):
    a, total = scipy.sparse.csr_array(DENSE), run.task(lambda a: a.sum())
    return [total(a) for a.data in (a.data + 1, a.data + 2)]


@pytest.mark.parametrize("make", FORMATS)
def test_readers_of_a_matrix_are_independent(make):
    a = make()
    assert not are_ordered(a, a, sl.In, sl.In)
    assert not are_ordered(a, make())
