import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support import PATIENCE_S, Gate, add, call, fill, stays_pending, total

import starloom as sl
from starloom.runtime.options import SCHEDULERS


@sl.task
def meet(x: sl.InOut, barrier):
    barrier.wait(PATIENCE_S)


DISJOINT = {
    "side by side": lambda a: (a[:, :4], a[:, 4:]),
    "transposed": lambda a: (a[2:6, :4].T, a[2:6, 4:]),
    "columns": lambda a: (a[:, 0], a[:, 1]),
    "interleaved": lambda a: (a.ravel()[::2], a.ravel()[1::2]),
    "chessboard": lambda a: (a[::2, ::2], a[::-2, ::2]),
    "real and imaginary": lambda a: (a.view(complex).real, a.view(complex).imag),
    "fields": lambda a: (a.view("f4,f4")["f0"], a.view("f4,f4")["f1"]),
    "0-d": lambda a: (a[0, 0, ...], a[0, 1, ...]),
    "empty": lambda a: (a[:0], a),
}
OVERLAPPING = {
    "one corner": lambda a: (a[:4, :4], a[3:, 3:]),
    "row and column": lambda a: (a[2], a[::-1, 5]),
    "one byte": lambda a: (a.view("u1")[0, 15:16], a[0, 1, ...]),
    "another owner": lambda a: (np.frombuffer(a.data)[9:10], a[1]),
    "many axes": lambda a: (as_strided(a, (2,) * 6, (8, 16, 32, 64, 128, 256)).T, a[7]),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("case", DISJOINT)
def test_disjoint_views_run_at_the_same_time(case, scheduler):
    barrier = threading.Barrier(2)
    with sl.Runtime(2, scheduler=scheduler):
        futures = [meet(view, barrier) for view in DISJOINT[case](np.zeros((8, 8)))]
    assert [future.exception() for future in futures] == [None, None]


@pytest.mark.parametrize("case", OVERLAPPING)
@pytest.mark.parametrize(("first", "second"), [(sl.Out, total), (sl.In, lambda x: fill(x, 1))])
def test_overlapping_views_are_ordered(rt, case, first, second):
    earlier, later = OVERLAPPING[case](np.zeros((8, 8)))
    with Gate(earlier, first):
        assert stays_pending(second(later))


def test_readers_run_at_the_same_time(rt):
    x = np.ones(4)
    with Gate(x, sl.In):
        assert total(x).result(PATIENCE_S) == 4


def test_a_view_with_more_axes_than_the_engine_keeps_is_still_ordered(rt):
    a = np.zeros((3,) * 9)
    with Gate(a[(slice(None, None, 2),) * 9]):
        assert stays_pending(total(a[(2,) * 9 + (...,)]))


def test_memory_mapped_arrays(rt, tmp_path):
    mapped = np.memmap(tmp_path / "data", np.int64, "w+", shape=(6, 6))
    for i in range(6):
        add(mapped[i:], 1)
    assert total(mapped).result() == 6 * 21
    assert call(type, mapped).result() is np.memmap


# With quadratic work these would take hours; benchmarks/windows.py shows the time.
@pytest.mark.parametrize("width", [3, 50_000])
@pytest.mark.thorough
def test_100_000_sliding_windows(rt, width):
    count = 100_000
    x = np.zeros(count + width - 1, np.int64)

    @sl.task
    def mark_ends(window: sl.InOut):
        window[0] += 1
        window[-1] += window[0]

    expected = x.copy()
    for i in range(count):
        mark_ends(x[i : i + width])
        mark_ends.__wrapped__(expected[i : i + width])
    ends = [call(np.ndarray.item, window, -1) for window in sliding_window_view(x, width)]
    assert [end.result() for end in ends] == list(expected[width - 1 :])


def test_commuting_updates_run_in_any_order_one_at_a_time(rt):
    @sl.task
    def record(log: sl.Commute, name, needs=None):
        log.append(name)

    log, x = [], np.zeros(1)
    with Gate(x):
        record(log, "blocked", x)
        record(log, "free").result(PATIENCE_S)
    rt.wait(log)
    assert log == ["free", "blocked"]
    with Gate(log, sl.Commute):
        assert stays_pending(record(log, "excluded"))


def test_reductions_run_together_on_private_copies(rt):
    barrier, x = threading.Barrier(2), np.full(3, 10.0)
    target = sl.opaque(x)

    @sl.task
    def contribute(accumulator: sl.Reduce, value):
        assert not np.shares_memory(accumulator, target)
        accumulator += value
        barrier.wait(PATIENCE_S)

    with Gate(x):
        for value in range(100):
            contribute(x, value)
    assert total(x[:1]).result() == 10 + sum(range(100))


def test_reductions_with_different_operators_keep_their_order(anywhere):
    @sl.task
    def largest(best: sl.reduction(np.maximum, -np.inf), value):
        np.maximum(best, value, out=best)

    @sl.task(modes={"product": sl.reduction(lambda a, b: a * b, 1)})
    def scale(product, value):
        product *= value

    x = np.full(2, -9.0)
    for value in (-7, -3, -5):
        largest(x, value)
    scale(x, 2)
    scale(x, 5)
    largest(x, -31)
    anywhere()
    assert list(x) == [-30, -30]


def test_reduce_into_a_future_and_into_lists(rt):
    @sl.task
    def count(tallies: sl.Reduce):
        for tally in tallies:
            tally += 1

    x = np.zeros(2)
    with Gate(x):
        made = call(np.zeros_like, x)
        for _ in range(50):
            count([made, x[::-1]])
    assert total(x).result() == total(made).result() == 100


def test_any_object_is_tracked_by_identity_unless_it_is_opaque(rt):
    @sl.task
    def read(thing: sl.In):
        return thing

    thing = object()
    with Gate(thing):
        assert stays_pending(read(thing))
        assert stays_pending(call(id, thing))
        assert call(id, sl.opaque(thing)).result(PATIENCE_S) == id(thing)


@pytest.mark.parametrize("scheduler", [name for name in SCHEDULERS if name != "dmda"])
def test_higher_priority_goes_first(scheduler):
    order = []
    with sl.Runtime(1, scheduler=scheduler), Gate():
        for index, priority in enumerate([0, 5, -1, 5, 2]):
            call.options(priority=priority)(sl.opaque(order.append), index)
    assert order == [1, 3, 4, 0, 2]


def test_after_orders_tasks_that_share_no_data(rt):
    with Gate() as gate:
        one = call.options(after=gate.future)(int)
        several = call.options(after=[call(int), one])(int)
        assert stays_pending(several)
    assert several.result() == 0
    assert one.done()
