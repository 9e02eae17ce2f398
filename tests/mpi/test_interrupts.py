"""Waits that are not the runtime's own, and Ctrl-C, on ranks."""

import concurrent.futures as cf
import random
import signal

import pytest
from mpi.programs import add, boom, filled, read, runtime, still_works, total
from mpi.ranks import on_ranks

from starloom.mpi import RankError


@on_ranks(2)
def test_an_executors_futures_end_on_every_rank(comm):
    with runtime(comm) as rt:
        pool, data = rt.executor(), [filled(owner + 1, owner) for owner in range(2)]
        futures = [pool.submit(total, x) for x in data] + [pool.submit(add, *data)]
        futures.append(pool.submit(boom, filled(0, 1)))
        assert not cf.wait(futures, 20).not_done
        assert futures[comm.rank].result() == 4 * (comm.rank + 1)
        assert futures[-1].exception()
        pool.shutdown()


@on_ranks(2)
@pytest.mark.parametrize("times", [5, pytest.param(100, marks=pytest.mark.thorough)])
def test_ctrl_c_at_any_instant_ends_the_run_on_every_rank(comm, times):
    def program(delay_s):
        with runtime(comm) as rt:
            data = [filled(1, owner) for owner in range(2)]
            if comm.rank == 1:
                signal.setitimer(signal.ITIMER_REAL, delay_s)
            while True:
                add(*data)
                read(rt, data[1]), rt.wait(), rt.gather(data[0])

    rng, kept = random.Random(0), []
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(times):
            with pytest.raises([RankError, KeyboardInterrupt][comm.rank]) as caught:
                program(rng.uniform(1e-5, 5e-3))
            kept.append(caught)
    finally:
        signal.signal(signal.SIGALRM, previous)
    still_works(comm)
