"""Whether this process is one of several that a launcher started.

MPI's answer decides. Variables outlive their jobs, and not every launcher sets a size, so they say
only whether to ask: starting MPI takes time, and under some launchers it ends the process.
"""

import os
import select
import stat
import sys
from typing import Any

from starloom.runtime.launcher import CONTACTS, SIZES


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        reason = str(error).partition("\n")[0]
        raise ImportError(
            f"running on several ranks needs mpi4py ({reason}). "
            "Install Starloom with its mpi extra: pip install 'starloom[mpi]'"
        ) from error
    return MPI


def world() -> Any:
    """`MPI.COMM_WORLD` if it has several ranks, and otherwise None.

    A process that shows no sign of a launcher does not load MPI.
    """
    claims = [name for name in SIZES if _number(name) > 1]
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        if not (claims or any(name in os.environ for name in CONTACTS)) or _is_left_over():
            return None
        if claims and _launcher_has_hung_up():  # MPICH would abort
            raise RuntimeError(
                "an earlier program of this rank has used the launcher's connection, which "
                "serves only one. Start each program with an mpiexec of its own."
            )
        try:
            mpi = load_mpi()
        except ImportError as error:
            if not claims:  # Slurm sets PMIX_RANK for single processes too
                return None
            raise ImportError(f"{error}. If no launcher started this, unset {claims[0]}") from error
    if mpi.Is_finalized():
        return None
    if not mpi.Is_initialized() or mpi.COMM_WORLD.size > 1:  # the program may start MPI itself
        return mpi.COMM_WORLD
    if (started := _started_by_a_live_launcher()) > 1:
        raise RuntimeError(
            f"the launcher started {started} processes, but MPI sees only this one. "
            "Use the mpiexec of the MPI library that mpi4py loads, or give srun its --mpi option."
        )
    return None


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _has_pmi_socket() -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OverflowError, OSError):
        return False


def _launcher_has_hung_up() -> bool:
    if not _has_pmi_socket():
        return False
    (poller := select.poll()).register(int(os.environ["PMI_FD"]), select.POLLHUP)
    return any(events & select.POLLHUP for _, events in poller.poll(0))


def _is_left_over() -> bool:
    """As in a rank's subprocess, where MPICH would abort on the closed descriptor."""
    has_another = any(name in os.environ for name in ("PMI_PORT", "PMIX_RANK", "PALS_RANKID"))
    return "PMI_FD" in os.environ and not (has_another or _has_pmi_socket())


def _started_by_a_live_launcher() -> int:
    has_server = os.path.isdir(os.environ.get("PMIX_SERVER_TMPDIR", ""))  # it goes with its job
    if has_server and "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _number("OMPI_COMM_WORLD_SIZE")
    if _has_pmi_socket():
        return _number("PMI_SIZE")
    if _number("SLURM_TASK_PID") in (os.getpid(), os.getppid() or None):
        return _number("SLURM_STEP_NUM_TASKS")
    return 0
