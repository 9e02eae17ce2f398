"""Slices of `sl.Data` on ranks."""

import random

import numpy as np
import pytest
from data.slice_programs import random_slice, run_random_program
from mpi.programs import add, boom, fill, filled, messages, read, runtime, total
from mpi.ranks import on_ranks

import starloom as sl


@pytest.mark.thorough
@on_ranks(2, 3)
@pytest.mark.parametrize("comm_memory", [None, 2000])
def test_random_programs_give_numpys_results(comm, comm_memory):
    for seed in range(5):
        with runtime(comm, comm_memory=comm_memory) as rt:
            run_random_program(rt, seed)


@on_ranks(2)
def test_only_the_slice_is_sent_and_only_when_it_has_changed(comm):
    with runtime(comm) as rt:
        block, halo = filled(1, 0, (100, 100)), filled(0, 1, 100)
        add(block[:, -1], halo)
        fill(block[:, 0], 5)
        add(block.T[99], halo)
        fill(block[0], 3)
        add(block[:, -1], halo)
        rt.wait()
        assert messages(comm, rt) == 2
        assert comm.allreduce(rt.stats().bytes_moved) == 2 * halo.nbytes
        assert read(rt, halo)[:2].tolist() == [5, 3]


@on_ranks(2)
def test_a_first_write_from_another_rank_leaves_zeros(comm):
    @sl.task
    def write_one(anchor: sl.Out, part: sl.Out):
        part[0] = 1

    with runtime(comm) as rt:
        data = sl.empty(6, owner=0)
        with pytest.raises(sl.AccessError, match="nothing has written"):
            total(data[1:])
        write_one(sl.empty(1, owner=1), data[::-2])
        assert read(rt, data).tolist() == [0, 0, 0, 0, 0, 1]


@on_ranks(2)
def test_a_copy_of_a_slice_rounds_as_the_original(comm):
    rng, values = random.Random(0), np.random.default_rng(0).random((9, 20, 30))
    with runtime(comm) as rt:
        whole = filled(values, 0, values.shape)
        for _ in range(100):
            data, array = random_slice(rng, whole, values)
            with rt.acquire(data, sl.In) as held:
                assert (held.sum(), np.exp(held).sum()) == (array.sum(), np.exp(array).sum())
                assert held.flags.forc == array.flags.forc


@on_ranks(2)
def test_a_failure_or_a_hold_affects_only_what_it_overlaps(comm):
    with runtime(comm) as rt:
        data, other = filled(1, 0, 8), filled(0, 1)
        with rt.acquire(data[::2], sl.InOut):
            add(data[1::2], other)
            assert read(rt, other)[0] == 1
            add(data[:4], other)
            with pytest.raises(sl.DeadlockError):
                read(rt, other)
        boom(data[:4])
        add(data[4:], other)
        assert read(rt, other)[0] == 3
        with pytest.raises(sl.DependencyError):
            read(rt, data[3:])


@on_ranks(2)
def test_ranks_that_slice_differently_diverge(comm):
    with pytest.raises(sl.mpi.DivergenceError), runtime(comm):
        fill(sl.empty(4, owner=0)[comm.rank], 1)


@on_ranks(2)
def test_unowned_data_is_compared_again_after_a_slice_is_written(comm):
    def program():
        data, target = filled(1, None), filled(0, 0)
        add(data, target)
        fill(data[1], sl.mpi.local(comm.rank))
        add(data, target)

    with pytest.raises(sl.mpi.DivergenceError), runtime(comm):
        program()
