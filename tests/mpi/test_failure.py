"""Whatever goes wrong on one rank ends the block on all, and never hangs."""

import threading
import time

import numpy as np
import pytest
from mpi.programs import add, boom, fill, filled, my_rank, nap, read, runtime, still_works, text_of
from mpi.programs import total as total_of
from mpi.ranks import on_ranks

import starloom as sl
from starloom.mpi import DivergenceError, RankError


def spread(comm, data):
    """Make every rank wait for something from `data`, and return the last of it."""
    for owner in range(comm.size):
        add(data, data := filled(0, owner, data.shape))
    return data


@on_ranks(3)
@pytest.mark.parametrize("size", [4, 10_000])
@pytest.mark.parametrize("how", ["exit", "wait", "wait for one", "drain", "gather", "acquire"])
def test_a_task_that_raises_ends_the_block_on_every_rank(comm, how, size):
    def program():
        with runtime(comm) as rt:
            data = filled(1, 1, size)
            nap(data, 0.02)
            boom(data)
            last = spread(comm, data)
            {
                "exit": lambda: None,
                "wait": rt.wait,
                "wait for one": lambda: rt.wait(last),
                "drain": rt.drain,
                "gather": lambda: rt.gather(last),
                "acquire": lambda: read(rt, last),
            }[how]()
            assert how == "exit"

    with pytest.raises(
        sl.DependencyError if how in ("gather", "acquire") else ValueError
    ) as caught:
        program()
    for part in ("rank 1", "task boom()", "test_failure.py"):
        assert part in text_of(caught)
    assert "bad tile" in text_of(caught) + str(caught.value.__cause__)
    still_works(comm)


@on_ranks(3)
def test_every_rank_raises_the_earliest_failure_and_the_runtime_stays_usable(comm):
    @sl.task
    def late(x: sl.InOut):
        time.sleep(0.05)
        x[...] = 9
        raise KeyError("first")

    with runtime(comm) as rt:
        data, unaffected = filled(1, 2), filled(1, 0)
        late(data)
        boom(filled(1, 0))
        spread(comm, data)
        add(filled(1, 1), unaffected)
        for kind in (KeyError, ValueError):
            with pytest.raises(kind):
                rt.wait()
        rt.wait()
        assert read(rt, unaffected)[0] == 2
        assert read(rt, spread(comm, data))[0] == 9


@on_ranks(2)
def test_a_failure_reaches_data_that_was_to_go_back_or_be_reduced(comm):
    @sl.task
    def second(first: sl.InOut, other: sl.InOut):
        other[...] = 7
        raise ValueError

    @sl.task
    def part(x: sl.In, sums: sl.Reduce):
        raise ValueError

    with runtime(comm) as rt:
        for failing in (second, part):
            failing(filled(0, 1), data := filled(1, 0))
            with pytest.raises(sl.DependencyError, match=f"task {failing.name}"):
                read(rt, data)
            rt.wait(data)
            assert read(rt, data)[0] == 1


@on_ranks(2)
def test_a_failure_that_its_rank_has_seen_is_not_raised_again(comm):
    with runtime(comm):
        future = boom(filled(1, 1))
        if comm.rank == 1:
            assert isinstance(future.exception(), ValueError)


@on_ranks(2)
def test_an_exception_that_does_not_pickle_is_still_named(comm):
    class Local(Exception):
        pass

    @sl.task
    def odd(x: sl.Out):
        raise Local("unusual")

    with pytest.raises([RankError, Local][comm.rank]) as caught, runtime(comm):
        odd(sl.empty(1, owner=1))
    assert all(part in text_of(caught) for part in ("rank 1", "unusual", "task odd()"))


@on_ranks(3)
@pytest.mark.parametrize("culprit", [0, 1, 2])
@pytest.mark.parametrize("others", ["leave", "wait", "acquire", "result", "never stop"])
def test_an_exception_in_the_program_on_one_rank_ends_the_block_on_all(comm, culprit, others):
    def program():
        with runtime(comm, window=50) as rt:
            data = filled(1, culprit, 5000)
            if comm.rank == culprit:
                raise OSError("no input")
            sums = filled(0, 1 if culprit == 0 else 0, 5000)
            future = add(data, sums)
            spread(comm, sums)
            if others == "wait":
                rt.wait()
            elif others == "acquire":
                read(rt, data)
            elif others == "result" and comm.rank == sums.owner:
                future.result()
            while others == "never stop":
                spread(comm, data)

    with pytest.raises(OSError if comm.rank == culprit else RankError) as caught:
        program()
    assert all(part in text_of(caught) for part in (f"rank {culprit}", "OSError: no input"))
    still_works(comm)


@on_ranks(2)
def test_when_all_ranks_raise_alike_their_tasks_still_finish(comm):
    def program():
        with runtime(comm):
            nap(data := filled(3, 1), 0.1)
            add(data, plain)
            raise KeyError

    plain = np.zeros(4)
    with pytest.raises(KeyError):
        program()
    assert plain[0] == 3


@on_ranks(2)
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_a_rank_can_leave_while_the_others_are_busy_with_something_else(comm, kind):
    from starloom.mpi import cluster

    def program():
        with runtime(comm):
            filled(1, 0)
            if comm.rank == 1:
                raise kind
            comm.recv(source=1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "PATIENCE_S", 0.05)
        with pytest.raises([RankError, kind][comm.rank]):
            program()
    if comm.rank == 1:
        comm.send(None, 0)
    still_works(comm)


@on_ranks(2)
def test_a_call_that_only_its_own_rank_can_refuse_ends_the_run(comm):
    @sl.task(on="cuda")
    def on_gpu(x: sl.InOut):
        pass

    with pytest.raises(RuntimeError, match="no such device"), runtime(comm):
        on_gpu(filled(1, 1))
    still_works(comm)


@on_ranks(2)
def test_a_bad_option_on_one_rank_is_raised_on_all(comm):
    with pytest.raises(ValueError, match="cpus must be at least 1"):
        runtime(comm, cpus=comm.rank)


@on_ranks(2)
def test_a_runtime_that_cannot_open_on_one_rank_opens_on_none(comm, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        runtime(comm, trace=tmp_path / ("file/run" if comm.rank else "run")).open()
    still_works(comm)


DIFFERENCES = {
    "another task": lambda odd, rt, x, y: nap(x, 0.0) if odd else add(x, x),
    "other data": lambda odd, rt, x, y: add(x, y) if odd else add(y, x),
    "another owner": lambda odd, rt, x, y: filled(0, int(odd)),
    "another shape": lambda odd, rt, x, y: filled(0, 0, 4 + odd),
    "another integer": lambda odd, rt, x, y: fill(x, int(odd)),
    "one call more": lambda odd, rt, x, y: odd and add(x, y),
    "one call less": lambda odd, rt, x, y: odd or add(x, y),
    "a wait": lambda odd, rt, x, y: odd and rt.wait(),
    "an acquire": lambda odd, rt, x, y: odd and read(rt, x),
    "another root": lambda odd, rt, x, y: rt.gather(x, root=int(odd)),
}


@on_ranks(3)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_ranks_that_diverge_are_told_where_and_see_no_wrong_data(comm, difference):
    def program():
        with runtime(comm) as rt:
            x, y = filled(1, 0), filled(2, 2)
            for _ in range(1000):
                total_of(x)
            odd = comm.rank == len(difference) % 3
            DIFFERENCES[difference](odd, rt, x, y)
            read(rt, [x, y])
            assert not odd, "data came from a rank that ran another program"

    with pytest.raises(DivergenceError, match=r"diverged at call 1003 .*rank \d.*\.py:\d+"):
        program()
    still_works(comm)


@on_ranks(2)
def test_the_error_names_both_calls(comm):
    with pytest.raises(DivergenceError) as caught, runtime(comm):
        comm.rank == 0 or filled(1, 0)
    assert "on rank 0 it is the end of the block at" in str(caught.value)
    assert "on rank 1 it is task fill(), submitted at" in str(caught.value)


@on_ranks(2)
def test_calls_from_two_threads_at_once_are_refused(comm):
    refused = threading.Event()

    def intrude():
        while not refused.is_set():
            try:
                total_of(sl.empty(1, owner=0))  # never a valid call, so the programs stay equal
            except sl.AccessError:
                time.sleep(0.001)
            except RuntimeError as error:
                assert "two threads" in str(error)  # noqa: PT017
                refused.set()

    @sl.task
    def gate(x: sl.Out):
        assert refused.wait(60)
        x[...] = my_rank()

    with runtime(comm) as rt:
        gate(data := sl.empty(1, owner=0))
        gate(other := sl.empty(1, owner=1))
        (thread := threading.Timer(0.05, intrude)).start()
        read(rt, [data, other])
        thread.join()
