"""The variables by which MPI launchers show themselves. Looking at them imports nothing."""

import os

SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# A rank finds the others through one of these.
CONTACTS = ("PMI_FD", "PMI_PORT", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "PMI_CONTROL_PORT")


def may_split_arrays() -> bool:
    """Whether it is worth asking MPI for other ranks."""
    if os.environ.get("STARLOOM_SPLIT") == "0" or not any(name in os.environ for name in CONTACTS):
        return False
    return {os.environ[name] for name in SIZES if name in os.environ} != {"1"}
