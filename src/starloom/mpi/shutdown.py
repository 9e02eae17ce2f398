"""Keeps a rank that has failed from waiting for ever in MPI_Finalize.

The others may be in an MPI call of the program's own, which nothing can interrupt.
"""

import atexit
import sys
import time

from mpi4py import MPI

PATIENCE_S = 10.0

unopened: set[object] = set()  # clusters whose other ranks may be waiting for this one to open
_departures: list[tuple[MPI.Intracomm, MPI.Request]] = []


def note_departure(comm: MPI.Intracomm) -> None:
    """This rank has left a run that ended early. The communicator is freed once all have."""
    _all_have_left()
    _departures.append((comm, comm.Ibarrier()))


def _all_have_left() -> bool:
    for departure in [d for d in _departures if d[1].Test()]:
        _departures.remove(departure)
        departure[0].Free()
    return not _departures


@atexit.register
def abort_unless_all_have_left() -> None:
    if MPI.Is_finalized():
        return
    if unopened and hasattr(sys, "last_value"):
        time.sleep(1)  # lets the others print theirs, if they have failed too
        _abort("its runtime did not open")
    deadline = time.monotonic() + PATIENCE_S
    while not _all_have_left():
        if time.monotonic() > deadline:
            _abort(f"after {PATIENCE_S:g} s some ranks are still inside a run that has failed")
        time.sleep(0.005)


def _abort(why: str) -> None:
    print(f"Starloom: rank {MPI.COMM_WORLD.rank} is ending the job: {why}.", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    MPI.COMM_WORLD.Abort(1)
