"""Finds the newest save that is whole, and makes its state again."""

import ast
import math
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.checkpoint.folder import DamagedError, Manifest, Save, saves_in
from starloom.checkpoint.values import Decoder
from starloom.data import pool
from starloom.data.modes import Out
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.errors import CheckpointError
from starloom.mpi.scattering import active_cluster
from starloom.runtime.registry import active_run
from starloom.runtime.routine import routine_in
from starloom.tasks.decorator import task


@task(name="restore", threads=1)
def _read(path: str, data: Out) -> None:
    data[...] = np.load(path, allow_pickle=False)


def load(root: Path, default: object, is_split: bool) -> Any:
    """Under MPI, the ranks share the checking and agree on each step."""
    cluster, problems = active_cluster(), list[str]()
    rank, ranks = (cluster.rank, cluster.size) if cluster else (0, 1)
    from_all: Callable[[Any], dict[int, Any]] = (
        cluster.allgather if cluster else lambda value: {0: value}
    )
    owners = ranks
    if is_split:
        from starloom.checkpoint import split

        (rank, ranks), from_all = split.place(), split.from_all
    if cluster:
        cluster.return_inputs("Checkpoint.load()", None)  # now no rank is still saving
    for number in from_all([save.number for save in saves_in(root) if save.manifest_paths()])[0]:
        save, manifests, problem = Save(root, number), [], ""
        try:
            manifests = _verified(save, rank, ranks)
        except DamagedError as error:
            problem = str(error)
        if problem := next(filter(None, from_all(problem).values()), ""):
            problems.append(problem)
            continue
        if problems:
            warnings.warn(f"{problems[0]}, so the older {save.path.name} is loaded", stacklevel=3)
        return _Reader(save, manifests, owners).state()
    if problems:
        raise CheckpointError(f"no checkpoint in {root} is whole: {'; '.join(problems)}")
    return default


def _verified(save: Save, rank: int, ranks: int) -> list[Manifest]:
    if not (manifests := save.manifests()):
        raise DamagedError(f"rank {rank} does not find {save.path}")
    if len({each["id"] for each in manifests}) > 1:
        raise DamagedError(f"{save.path} has parts of different saves")
    files = [(name, [(0, None, crc)]) for each in manifests for name, crc in each["files"].items()]
    shares = [each.get("parts", {}) for each in manifests[rank::ranks]]
    for name, parts in files[rank::ranks] + [pair for share in shares for pair in share.items()]:
        save.verify(name, parts)
    return manifests


class _Reader:
    def __init__(self, save: Save, manifests: list[Manifest], ranks: int) -> None:
        self._save, self._ranks, self._tree = save, ranks, manifests[0]["state"]
        self._files = {name for each in manifests for name in each["files"]}
        self._being_read: list[Data] = []

    def state(self) -> Any:
        """It waits for the tasks that read, since a later save removes their files."""
        cluster = active_cluster()
        first_call = cluster.router.calls + 1 if cluster else 0
        with routine_in(active_run()) as call:
            state = Decoder(self._load).decode(self._tree)
            if cluster:
                cluster.finish_routine(self._being_read, first_call)
            else:
                call.finish(self._being_read)
        return state

    def _load(self, kind: str, name: str, detail: Any, *layout: Any) -> Any:
        if kind == "array" and detail == "lazy" and native.splits_here():
            from starloom.checkpoint import split

            return split.read(self._save.path_of(name))
        if kind == "array":
            array = pool.call(lambda: np.load(self._save.path_of(name), allow_pickle=False))
            if detail != "lazy":
                return array.view(np.recarray) if detail == "recarray" else array
            import_module("starloom.arrays")
            return native.adopt(array)
        shape, dtype = tuple(detail[0]), np.lib.format.descr_to_dtype(ast.literal_eval(detail[1]))
        if kind == "data":
            (owner,) = layout
            return self._filled(name, Data(shape, dtype, owner and owner % self._ranks))
        tile, grid = layout
        tiled = TiledArray(shape, tile, dtype, grid if math.prod(grid) == self._ranks else None)
        for at in tiled.indices():
            self._filled(".".join([name, *map(str, at)]), tiled[at])
        return tiled

    def _filled(self, name: str, data: Data) -> Data:
        if name in self._files:  # or else it was unwritten
            _read(str(self._save.path_of(name)), data)
            self._being_read.append(data)
        return data
