"""`check=True` on several ranks."""

import numpy as np
import pytest
from mpi.ranks import on_ranks
from support import add, fill, total

import starloom as sl


@on_ranks(2)
def test_a_correct_program_passes_and_a_finding_reaches_every_rank(comm):
    @sl.task
    def accumulate(x, into: sl.Reduce):
        into += x

    @sl.task
    def half(out: sl.Out):
        out[:2] = 0

    with sl.Runtime(1, 0, 0, comm=comm, check=True) as rt:
        left, right, plain = sl.empty(4, owner=0), sl.empty(4, owner=1), np.ones(4)
        fill(left, 1), fill(right, 2), add(right, left), add(plain, right)
        accumulate(left, right), accumulate(plain, right)
        with rt.acquire(total(right), sl.In) as result:
            assert result == 32
        log = sl.task(lambda near: [])(right)
        sl.task(lambda here, log: log.append(1), modes={0: sl.InOut, 1: sl.InOut})(left, log)
        rt.wait()
        with pytest.raises(ValueError, match="not a rank"):
            sl.empty(1, owner=2)

        half(right)
        with pytest.raises(sl.CheckError, match=f"called at {__file__}.* did not write") as raised:
            rt.wait()
        assert raised.value.argument == "out"

        add(left, plain)
        plain[0] = 0
        with pytest.raises(sl.CheckError, match="was given argument `value`"):
            rt.wait()
