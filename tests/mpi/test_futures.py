"""A future's value is on the rank that ran its task, and travels as data does."""

import threading
import time

import numpy as np
import pytest
from mpi.programs import add, fill, filled, messages, my_rank, read, runtime, text_of, total
from mpi.ranks import on_ranks

import starloom as sl


@sl.task
def apply(x: sl.In, function):
    return function(x)


@sl.task
def change(first: sl.InOut, second: sl.InOut, function):
    function(second)


@on_ranks(3)
def test_a_result_is_where_its_task_ran_and_raises_elsewhere(comm):
    with runtime(comm) as rt:
        future = total(filled(2, 1))
        if comm.rank == 1:
            assert future.result() == 8
        else:
            for ask in (future.result, future.exception):
                with pytest.raises(sl.mpi.RemoteResultError, match=r"ran on rank 1.*rt.gather"):
                    ask()
            assert future.done()
            assert not future.cancel()
        assert read(rt, future) == 8
        assert total(np.ones(3)).result() == 3
        assert read(rt, apply([filled(0, 2), filled(0, 0)], lambda _: my_rank())) == 2


@on_ranks(2)
def test_a_result_is_sent_once_for_all_its_readers(comm):
    with runtime(comm) as rt:
        doubled, sums = apply(filled(1, 0), lambda x: 2 * x), filled(0, 1)
        for _ in range(20):
            add(doubled, sums)
        rt.wait()
        assert messages(comm, rt) == 1
        assert read(rt, sums)[0] == 40


@on_ranks(2)
def test_any_result_that_pickles_travels_and_its_arrays_stay_out_of_the_pickle(comm):
    from starloom.mpi.encoding import encode

    big = np.asfortranarray(np.arange(6000.0).reshape(20, 300))
    value = {"big": big, "odd": [big[::2, 1], np.empty(0), np.array([None]), "text"], "n": 1}
    with runtime(comm) as rt:
        copy = read(rt, apply(filled(0, 1), lambda _: value))
    np.testing.assert_equal(copy, value)
    assert copy["big"].flags.f_contiguous
    assert encode(value).tobytes().index(big.tobytes("F")) < 64


@on_ranks(2)
def test_a_result_that_does_not_pickle_fails_on_every_rank(comm):
    with runtime(comm) as rt:
        fill(filled(0, 0), apply(filled(0, 1), lambda _: threading.Lock()))
        with pytest.raises(TypeError, match="pickle") as caught:
            rt.wait()
        assert "another rank needs this result" in text_of(caught)


@on_ranks(2)
def test_a_result_that_is_changed_on_another_rank_goes_back(comm):
    def edit(result):
        result["array"] += 1
        result["list"].append(2)
        result["count"] = 5

    with runtime(comm) as rt:
        result = apply(filled(0, 1), lambda _: {"array": np.ones(2), "list": [1], "count": 0})
        change(filled(0, 0), result, edit)
        np.testing.assert_equal(read(rt, result), {"array": [2, 2], "list": [1, 2], "count": 5})


@on_ranks(2)
def test_after_orders_tasks_across_ranks(comm, tmp_path):
    def write(_):
        time.sleep(0.1)
        (tmp_path / "flag").touch()
        return threading.Lock()  # which need not travel

    with runtime(comm) as rt:
        first = apply(filled(0, 0), write)
        second = apply.options(after=first)(filled(0, 1), lambda _: (tmp_path / "flag").exists())
        assert read(rt, second) is True


@on_ranks(2)
def test_cancelling_stops_dependants_on_other_ranks(comm):
    release = threading.Event()
    with runtime(comm) as rt:
        data, sums = filled(1, 0), filled(0, 1)
        change(data, None, lambda _: release.wait(60))
        doomed = fill(data, 2)
        dependant = add(data, sums)
        assert doomed.cancel() == (comm.rank == 0)
        release.set()
        if comm.rank == 1:
            assert "was cancelled" in str(dependant.exception())
        rt.wait()
        assert read(rt, sums)[0] == 0
