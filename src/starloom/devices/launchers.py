"""Notices when an MPI launcher has bound this rank to few of the job's cores."""

import os
import warnings
from contextlib import suppress

from starloom.devices import cpu

# By the variable that counts a node's ranks: those that hold the rank, and the flag that helps.
# mpiexec comes first, since it may itself run under Slurm.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": (("OMPI_COMM_WORLD_RANK",), "mpiexec --bind-to none"),
    "MPI_LOCALNRANKS": (("PMI_RANK", "PMI_ID", "PMIX_RANK"), "mpiexec -bind-to none"),
    "PALS_LOCAL_SIZE": (("PALS_RANKID",), "mpiexec --cpu-bind none"),
    "SLURM_STEP_TASKS_PER_NODE": (("SLURM_PROCID",), "srun --cpus-per-task={share}"),
}
_has_warned = False


def warn_if_bound(workers: int | None) -> None:
    """Once for the job. `workers` is how many the program asked for."""
    global _has_warned
    variable = next((name for name in _LAUNCHERS if name in os.environ), None)
    if _has_warned or variable is None:
        return
    rank_variables, remedy = _LAUNCHERS[variable]
    if "0" not in map(os.environ.get, rank_variables):
        return
    # Slurm lists all nodes, as "2(x3),1", and rank 0 is on the first.
    count = os.environ[variable].replace("(", ",").partition(",")[0]
    if not count.isdecimal() or not int(count):
        return
    own, cores = cpu.affinity_cores(), _job_cores(variable)
    share = cores // int(count)
    if share >= 2 * own and (workers is None or workers > own):
        _has_warned = True
        warnings.warn(
            f"the launcher has bound this rank to {own} of {cores} cores, so it can't use "
            f"the others. With `{remedy.format(share=share)}` it would have {share}.",
            RuntimeWarning,
            stacklevel=7,  # the line that opens the runtime
        )


def _job_cores(variable: str) -> int:
    """Those of the launcher, which is the nearest ancestor that lacks its variable."""
    mark = f"\0{variable}=".encode()
    process, cores = os.getppid(), 0
    with suppress(OSError):  # another user's process, as Slurm's is
        while process and mark in b"\0" + _about(process, "environ"):
            process = int(_about(process, "stat").rpartition(b")")[2].split()[1])
    with suppress(OSError, AttributeError):
        cores = len(os.sched_getaffinity(process))
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        cores = min(cores, int(allocated))
    return min(cores, int(cpu.cgroup_quota() or cores))


def _about(process: int, name: str) -> bytes:
    with open(f"/proc/{process}/{name}", "rb") as file:
        return file.read()
