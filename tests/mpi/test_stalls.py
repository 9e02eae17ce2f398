"""Each rank says what it waits for."""

import logging.handlers

from mpi.programs import add, filled, runtime
from mpi.ranks import on_ranks
from support import eventually


@on_ranks(2)
def test_a_rank_that_waits_for_another_says_so(comm):
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("starloom").addHandler(log)

    def reports():
        return [r.getMessage() for r in log.buffer if "to write" in r.getMessage()]

    try:
        with runtime(comm, stall_s=0.05):
            mine, theirs = filled(1, 0, 4), filled(2, 1, 4)
            if comm.rank == 1:
                comm.recv(source=0)
            add(theirs, mine)
            if comm.rank == 0:
                eventually(reports)
                comm.send(None, dest=1)
    finally:
        logging.getLogger("starloom").removeHandler(log)
    if comm.rank == 0:
        assert reports()[-1].startswith("Starloom, rank 0: no task has finished")
        assert "the runtime's receive waits for another rank" in reports()[-1]
