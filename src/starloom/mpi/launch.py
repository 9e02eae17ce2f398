"""Whether this process is one of several that a launcher started."""

import os
from typing import Any

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("PMIX_RANK", "PALS_RANKID")  # from launchers that give no size


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "running on several ranks needs mpi4py. Install Starloom with its mpi extra: "
            "pip install 'starloom[mpi]'"
        ) from error
    return MPI


def world() -> Any:
    """`MPI.COMM_WORLD` under `mpiexec` or `srun`, and otherwise None, without loading MPI."""
    sizes = [int(text) for name in _SIZES if (text := os.environ.get(name, "")).isdecimal()]
    if not (sizes[0] > 1 if sizes else any(name in os.environ for name in _RANKS)):
        return None
    comm = load_mpi().COMM_WORLD
    if sizes and comm.size == 1:
        raise RuntimeError(
            f"the launcher started {sizes[0]} processes, but MPI sees only this one. "
            "Use the mpiexec of the MPI library that mpi4py loads, or give srun its --mpi option."
        )
    return comm
