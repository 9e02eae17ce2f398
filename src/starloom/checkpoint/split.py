"""Checkpoints while arrays are split among MPI ranks. Each writes its parts of the files."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from starloom.arrays.functions import function_for
from starloom.arrays.ranks import npy
from starloom.arrays.ranks.files import changing, is_shared
from starloom.arrays.ranks.job import job, on_each, on_first
from starloom.checkpoint import folder


def shares(root: Path, method: str, finish_earlier: Callable[[], None]) -> bool:
    """If they do, all ranks have finished the save before, and all get any one's error."""
    if is_same := is_shared(what := f"Checkpoint.{method}", str(root)):
        on_each(what, finish_earlier)
    return is_same


def read_until(saving: Future[None]) -> None:
    """A thread reads this rank's parts until that is done."""
    job.readers.add(saving)


def new_save(root: Path) -> tuple[folder.Save, str]:
    with changing():
        return on_first("Checkpoint.save", lambda: (folder.new_save(root), uuid.uuid4().hex))


def own_parts(arrays: dict[str, Any]) -> dict[str, npy.Share]:
    """It empties the dict. Any thread may then read the parts."""
    return {name: npy.Share(arrays.pop(name)) for name in sorted(arrays)}


def from_all(value: object) -> dict[int, Any]:
    return dict(enumerate(job.comm.allgather(value)))


def place() -> tuple[int, int]:
    return job.rank, job.size


def read(path: Path) -> Any:
    return function_for(np.load)(path, allow_pickle=False)
