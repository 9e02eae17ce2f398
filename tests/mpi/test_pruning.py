"""Ranks that leave calls out give the sequential result, or an error that says how they differ."""

import random
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
from mpi.programs import add, boom, fill, my_rank, read, runtime, still_works, text_of, total
from mpi.ranks import on_ranks
from mpi.test_oracle import START, UPDATES

import starloom as sl


def ring(comm, count=None):
    return sl.TiledArray(4 * (count or comm.size), 4)


def random_program(seed, rt, ranks, steps):
    """With a runtime, a rank leaves out most of the calls that the manual lets it."""
    rng, own_rng = random.Random(seed), random.Random(seed * 100 + (rt.rank if rt else 0))
    rows, observed = 3 * ranks, []
    if rt:
        tiled = sl.TiledArray((rows * 4, 300), (4, 300), np.uint64, (ranks, 1))
        others = [sl.empty((4, 300), np.uint64, at % ranks) for at in range(rows)]
        pool = [tiled[at, 0] for at in range(rows)] + others
    else:
        pool = [np.zeros((4, 300), np.uint64) for _ in range(2 * rows)]
    # By datum: the ranks that have read it, and those that have reduced into it, since it changed.
    readers, reducers = defaultdict(set), defaultdict(set)

    def call(choice, chosen, parts, step):
        args = [
            pool[at][part] if part else pool[at] for at, part in zip(chosen, parts, strict=True)
        ]
        if not rt:
            return choice[0](*args, step)
        owners = {at % ranks for at in chosen}
        writes = chosen[choice in (*UPDATES[:2], *UPDATES[4:7]) :]
        needed = owners.union(*(reducers[at] for at in chosen), *(readers[at] for at in writes))
        if rt.rank in needed or own_rng.random() < 0.1:
            choice[1](*args, step)
        for at in chosen:
            readers[at] |= owners
        if choice in (*UPDATES[5:7], UPDATES[8]):
            reducers[chosen[1]] |= owners

    def observe(at):
        observed.append((read(rt, pool[at]) if rt else pool[at]).tobytes())
        readers.clear(), reducers.clear()

    with sl.mpi.pruning(*(tiled, others) if rt else ()):
        for at in range(len(pool)):
            call(START, [at], [None], at)
        for step in range(steps):
            if rng.random() < 0.04:
                observe(rng.randrange(len(pool)))
            parts = [rng.choice([None, None, np.s_[1:3], np.s_[:, ::7]]) for _ in range(2)]
            call(rng.choice(UPDATES), rng.sample(range(len(pool)), 2), parts, step)
    for at in range(len(pool)):
        observe(at)
    return observed


def check(comm, seeds):
    for seed in seeds:
        options = {"window": [16, 8192][seed % 2], "comm_memory": [None, 1, 60_000][seed % 3]}
        with runtime(comm, **options) as rt:
            observed = random_program(seed, rt, comm.size, 150)
        assert observed == random_program(seed, None, comm.size, 150), f"seed {seed}"


@on_ranks(1, 3)
def test_random_programs_equal_their_sequential_run(comm):
    check(comm, range(3))


@pytest.mark.thorough
@on_ranks(4)
def test_more_random_programs(comm):
    check(comm, range(10, 19))


@sl.task
def relax(left, middle, right, new: sl.Out):
    both = np.concatenate([left, middle, right])
    new[...] = (both[:-2] + both[2:]) / 2


@on_ranks(1, 4)
def test_a_stencil_makes_only_its_own_and_its_neighbours_calls(comm, tmp_path):
    with runtime(comm) as rt:
        u, v, count = ring(comm, 8), ring(comm, 8), 8
        near = sorted({(i + d) % count for (i,) in u.own_indices() for d in (-1, 0, 1)})
        assert len(near) == min(8, 24 // comm.size)
        with sl.mpi.pruning(u, v):
            for (i,) in u.own_indices():
                fill(u[i], i)
            for step in range(6):
                for i in near:
                    relax(u[i - 1][-1:], u[i], u[(i + 1) % count][:1], v[i])
                u, v = v, u
                if step == 3:
                    saved = sl.Checkpoint(comm.bcast(tmp_path)).save(u)
        saved.result()
        found = rt.gather(u)
    expected = np.arange(8.0).repeat(4)
    for _ in range(6):
        expected = (np.roll(expected, 1) + np.roll(expected, -1)) / 2
    assert comm.rank or (found == expected).all()


@on_ranks(3)
def test_a_copy_serves_many_reads_and_needs_no_write_that_is_never_read(comm):
    with runtime(comm) as rt:
        a = ring(comm)
        with sl.mpi.pruning(a):
            fill(a[comm.rank], comm.rank + 1)
            for _ in range(5 * (comm.rank < 2)):
                add(a[0], a[1])
            if comm.rank == 0:
                fill(a[0], 100)
        rt.drain()
        assert rt.stats().messages_sent == (comm.rank == 0)
        assert [read(rt, a[i])[0] for i in range(3)] == [100, 7, 3]


@sl.task
def fill_both(first: sl.Out, second: sl.Out):
    first[...], second[...] = 1, 2


@on_ranks(3)
def test_all_ranks_learn_what_has_been_written(comm):
    with runtime(comm) as rt:
        a = ring(comm)
        with sl.mpi.pruning(a):
            if comm.rank < 2:
                fill_both(a[0], a[1][1:])
        with pytest.raises(sl.AccessError):
            total(a[2])
    with runtime(comm) as rt:
        assert read(rt, a[1]).tolist() == [0, 2, 2, 2]


def left_out_by_the_owner(a, rank):
    if rank == 1:
        add(a[0], a[1])


def left_out_by_the_runner(a, rank):
    if rank == 0:
        add(a[0], a[1])


def other_data(a, rank):
    add(a[3 * rank % 6], a[1])


def other_values(a, rank):
    sl.task(lambda source, target, by: None, modes={1: sl.InOut})(a[0], a[1], np.ones(3) * rank)


def write_left_out(a, rank):
    add(a[0], a[1])
    if rank == 0:
        fill(a[0], 5)
    add(a[0], a[1])


def reduction_left_unfinished(a, rank):
    sl.task(lambda source, target: None, modes={1: sl.Reduce})(a[0], a[1])
    if rank == 1:
        total(a[1])


def in_a_circle(a, rank):
    for i in (rank - 1, rank):
        add(a[i % 3], a[(i + 1) % 3])


def not_given(a, rank):
    if rank == 0:
        fill(sl.empty(4, owner=0), 1)


@on_ranks(3)
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("left_out_by_the_owner", "rank 0 has left out task add"),
        ("left_out_by_the_runner", "rank 1 has left out task add"),
        ("other_data", "but with different data"),
        ("other_values", "'by' differs between"),
        ("write_left_out", "different versions of the data of task add"),
        ("reduction_left_unfinished", "rank 0 has left out task total"),
        ("not_given", "owned data which pruning"),
        pytest.param("in_a_circle", "wait for each other in a circle", marks=pytest.mark.thorough),
    ],
)
def test_ranks_that_differ_get_an_error_before_any_result(comm, mistake, expected):
    results = []

    def program():
        with runtime(comm) as rt:
            a = ring(comm, 6)
            with sl.mpi.pruning(a):
                for (i,) in a.own_indices():
                    fill(a[i], i)
                globals()[mistake](a, comm.rank)
            results.append(read(rt, a[1]))

    with pytest.raises(sl.mpi.DivergenceError, match=expected):
        program()
    assert not results
    still_works(comm)


@on_ranks(2)
def test_nothing_is_read_until_the_ranks_have_compared(comm):
    with runtime(comm) as rt:
        a, own = ring(comm), np.zeros(4)
        with sl.mpi.pruning(a):
            fill(a[comm.rank], 2)
            future = total(a[comm.rank])
            add(a[comm.rank], sl.mpi.local(own))
            with pytest.raises(RuntimeError, match="until the ranks have compared"):
                future.result()
            with pytest.raises(RuntimeError, match="until the ranks have compared"):
                read(rt, own)
            rt.drain()
            assert future.result() == 8 == read(rt, own).sum()
        with pytest.raises(TypeError, match="not ndarray"), sl.mpi.pruning([a, own]):
            pass


@on_ranks(3)
def test_each_failure_of_a_task_is_raised_once_on_all_ranks(comm):
    with runtime(comm) as rt:
        a = ring(comm)
        with sl.mpi.pruning(a):
            fill(a[comm.rank], 1)
            future = boom(a[comm.rank]) if comm.rank else None
        if comm.rank == 1:
            assert isinstance(future.exception(), ValueError)
        with pytest.raises(ValueError, match="bad tile") as caught:
            rt.wait()
        assert "rank 2" in text_of(caught)
        rt.wait()


@on_ranks(3)
def test_an_exception_on_one_rank_is_named_on_all(comm):
    def program():
        with runtime(comm), sl.mpi.pruning(a := ring(comm)):
            if my_rank() < 2:
                fill(a[1], 1)
                add(a[0], a[1])

    with pytest.raises(sl.mpi.RankError if comm.rank else sl.AccessError, match="written"):
        program()
    with runtime(comm) as rt:  # the run survives one that all ranks raise
        with pytest.raises(ZeroDivisionError), sl.mpi.pruning(a := ring(comm)):
            fill(a[comm.rank], 1), 1 / 0
        assert read(rt, a[2])[0] == 1


@on_ranks(4)
def test_products_and_cholesky_leave_calls_out(comm):
    plain = np.random.default_rng(0).random((95, 95))
    plain = plain @ plain.T + 95 * np.eye(95)
    with runtime(comm) as rt:
        a, router = sl.mpi.scatter(plain, 8), sl._core.active_session().router
        product = sl.linalg.matmul(a, sl.mpi.scatter(plain[:, :50], 8))
        assert 0 < router.skipped < 0.8 * 12 * 13 * 7  # the most calls that any rank has made
        lower, upper = sl.linalg.cholesky(a), sl.linalg.cholesky(a, upper=True)
        found = [rt.gather(each) for each in (product, lower, upper)]
        own = np.zeros(1)
        with rt.acquire(own, sl.In) if comm.rank else nullcontext():
            skipped, again = router.skipped, sl.linalg.cholesky(a, overwrite=True)
        assert router.skipped == skipped
        found.append(rt.gather(again))
    factor = np.linalg.cholesky(plain)
    expected = [plain @ plain[:, :50], factor, factor.T, factor]
    assert comm.rank or all(map(np.allclose, found, expected))


@on_ranks(2)
def test_checking_works_beside_it(comm):
    with runtime(comm, check=True) as rt, sl.mpi.pruning(a := ring(comm)):
        for (i,) in a.own_indices():
            fill(a[i], i + 1)
        add(a[0], a[1])
        assert read(rt, a[1])[0] == 3
