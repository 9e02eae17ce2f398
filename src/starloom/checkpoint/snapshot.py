"""Takes a state as it is at one point of the program. Tasks make the copies of owned data."""

import json
import queue
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom import _core
from starloom._core import arrays as native
from starloom.checkpoint.values import Encoder, Tree
from starloom.data import pool
from starloom.data.arguments.wrappers import Local, opaque
from starloom.data.modes import MODES, In, Out
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.errors import AccessError, CheckpointError
from starloom.mpi.errors import DivergenceError
from starloom.mpi.scattering import active_cluster
from starloom.runtime.local import LocalOperations
from starloom.runtime.registry import active_run
from starloom.tasks.decorator import task


@task(name="checkpoint", threads=1, repeatable=False)
def _copy(data: In, anchor: Out, copies: list[Any]) -> None:
    """It runs on the rank that owns the anchor."""
    copies.append(pool.call(np.array, data))
    anchor[...] = True


class Snapshot:
    def __init__(self, state: object) -> None:
        self._run, cluster = active_run(), active_cluster()
        self.rank, self.ranks = (cluster.rank, cluster.size) if cluster else (0, 1)
        self._count = self._expected = 0
        self._copies: queue.SimpleQueue[tuple[str, str, list[Any]]] = queue.SimpleQueue()
        self.split: dict[str, Any] = {}  # copies of the arrays that are split among ranks
        self._checksum = 0  # of the data that all ranks have
        self.tree = Encoder(self._store, self._settle).encode(state)
        if cluster:
            cluster.return_inputs("Checkpoint.save()", None)
            checksums = cluster.allgather(
                zlib.crc32(json.dumps(self.tree).encode(), self._checksum)
            )
            if others := [rank for rank, each in checksums.items() if each != checksums[0]]:
                raise DivergenceError(
                    f"Checkpoint.save() got other plain values on rank {min(others)} than on"
                    " rank 0. Put what differs by rank in sl.empty data with an owner."
                )

    def arrays(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """This rank's share, by name, as it becomes ready. Another thread may call it, once."""
        for _ in range(self._expected):
            name, where, copies = self._copies.get()
            if not copies:
                raise CheckpointError(f"{where} has no value, since a task failed or was cancelled")
            yield name, np.asarray(copies.pop())

    def gather(self) -> None:
        """For ranks that each save to a folder of their own."""
        for name in sorted(self.split):
            self._expected += 1
            self._copies.put((name, name, [np.asarray(self.split.pop(name))]))

    def _held(self, value: object) -> AbstractContextManager[Any]:
        """All ranks have the same plain data, so each can wait for its own."""
        run = self._run
        return LocalOperations(run).acquire(value, MODES["In"]) if run else nullcontext(value)

    def _settle(self, value: object, with_parts: bool) -> None:
        if self._run and (with_parts or self._run.session.is_unsettled(value)):
            with self._held(value):
                pass

    def _store(self, value: Any, where: str) -> Tree:
        kind = type(value)
        if kind not in (np.ndarray, np.memmap, np.recarray, native.Array, Data, TiledArray):
            return None
        if value.dtype.hasobject:
            raise TypeError(f"a checkpoint can't hold {where}, since its dtype is {value.dtype}")
        name, self._count = str(self._count), self._count + 1
        if kind is TiledArray:
            tiles = [(".".join([name, *map(str, at)]), value[at]) for at in value.indices()]
            for tile_name, tile in tiles:
                self._store_owned(tile_name, tile, where)
            return ["tiled", name, _describe(value), value.tile, value.grid]
        if kind is Data:
            self._store_owned(name, value, where)
            return ["data", name, _describe(value), value.owner]

        if kind is native.Array and self.ranks == 1:
            copy = value.copy(order="K")  # recorded, so nothing waits here
            if native.is_split(copy):
                self.split[name] = copy
                return ["array", name, "lazy"]
            if native.splits_here():  # the program's own thread does all that may need a message
                copy = np.asarray(copy)
        else:
            with self._held(np.asarray(value)) as current:
                copy = pool.call(np.array, current)
        if self.ranks > 1:
            self._checksum = zlib.crc32(copy.ravel("K").view(np.uint8), self._checksum)
        if int(name) % self.ranks == self.rank:
            self._expected += 1
            self._copies.put((name, where, [copy]))
        return ["array", name, "lazy" if kind is native.Array else kind.__name__]

    def _store_owned(self, name: str, data: Data, where: str) -> None:
        owner, copies = (data.owner or 0) % self.ranks, list[Any]()
        try:
            copied = _copy(data, Data((), np.dtype(bool), owner), Local(opaque(copies)))
        except AccessError:  # nothing has written it
            return
        if owner == self.rank:
            self._expected += 1
            copied.add_done_callback(partial(_put, self._copies, (name, where, copies)))


def _put(into: "queue.SimpleQueue[Any]", item: object, _: _core.Future[None]) -> None:
    into.put(item)


def _describe(array: Data | TiledArray) -> Tree:
    return [array.shape, repr(np.lib.format.dtype_to_descr(array.dtype))]
