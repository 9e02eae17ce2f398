"""Checkpoints while arrays are split among MPI ranks. The files are those of one process."""

import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.functions import function_for
from starloom.arrays.ranks import npy
from starloom.arrays.ranks.files import changing, is_shared
from starloom.arrays.ranks.job import job, on_first
from starloom.checkpoint import folder
from starloom.checkpoint.snapshot import Snapshot


def shares(root: Path, method: str) -> bool:
    return is_shared(f"Checkpoint.{method}", str(root))


def write(root: Path, snapshot: Snapshot) -> None:
    """Each rank writes its part of the split arrays, and rank 0 writes the rest."""
    arrays = dict(snapshot.arrays(keeps_split=True))

    def commit() -> None:
        save.commit(0, 1, {"id": uuid.uuid4().hex, "files": files, "state": snapshot.tree})
        folder.remove_old(newest=save)

    with changing():
        save = on_first("Checkpoint.save", partial(folder.new_save, root))
        on_first("Checkpoint.save", partial(folder.remove_unfinished, before=save))
        files = {}
        for name in sorted(arrays):
            if native.is_split(array := arrays.pop(name)):
                npy.write(str(save.path_of(name)), array, syncs=True)
                files[name] = on_first("Checkpoint.save", partial(save.checksum_of, name))
            else:
                files[name] = on_first("Checkpoint.save", partial(save.write_array, name, array))
        on_first("Checkpoint.save", commit)


def from_all(value: object) -> dict[int, Any]:
    return dict(enumerate(job.comm.allgather(value)))


def place() -> tuple[int, int]:
    return job.rank, job.size


def read(path: Path) -> Any:
    return function_for(np.load)(path, allow_pickle=False)
