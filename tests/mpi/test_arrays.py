"""Each rank runs a program's array operations by itself."""

import warnings

from mpi.programs import add, runtime
from mpi.ranks import on_ranks

import starloom.numpy as np


@on_ranks(2)
def test_array_operations_and_tasks_keep_their_order(comm):
    with runtime(comm), warnings.catch_warnings(action="ignore"):
        x = np.ones(200_000) * 2
        for _ in range(2):
            add(1, x)
            x *= 2
        assert x.sum() == 14 * 200_000
