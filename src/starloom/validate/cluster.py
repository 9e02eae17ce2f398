"""The ranks of a run: one, or all that `mpiexec` started."""

import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from starloom.mpi.launch import world
from starloom.validate.engines.base import Engine
from starloom.validate.errors import BadInput

Item = TypeVar("Item")

_POLL_S = 0.02


class Cluster:
    def __init__(self) -> None:
        self.host = socket.gethostname()
        try:
            self._world = world()
        except (ImportError, RuntimeError) as error:
            raise BadInput(str(error)) from None
        self.rank: int = self._world.rank if self._world else 0
        self.size: int = self._world.size if self._world else 1

    def exchange(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order."""
        if not self._world:
            return [item]
        arrival = self._world.Ibarrier()
        while not arrival.Test():  # MPI's own wait would spin on a core that is being measured
            time.sleep(_POLL_S)
        return list(self._world.allgather(item))

    def everywhere(self, step: Callable[[], Item]) -> Item:
        """Take a step on every rank. If one finds bad input, all raise it."""
        failure = None
        try:
            value = step()
        except BadInput as error:
            failure = self.host, str(error)
        errors = self.exchange(failure)
        for rank, found in enumerate(errors):
            if found:
                local = not all(other and other[1] == found[1] for other in errors)
                raise BadInput(f"{found[0]} rank {rank}: {found[1]}" if local else found[1])
        return value

    def abort(self) -> None:
        """Ends every rank after a bug on this one, for which the others would wait for ever."""
        if self._world:
            self._world.Abort(1)

    def close(self) -> None:
        if self._world:
            from mpi4py import MPI

            MPI.Finalize()


class Host(NamedTuple):
    """The devices that the ranks on this host see between them."""

    ids: set[int]
    devices: int


def host_of(cluster: Cluster, visible: Sequence[Engine]) -> Host:
    """A launcher may show each rank one GPU, which each then numbers 0."""
    own = [(e.kind, "" if e.kind == "cpu" else e.identity, e.gpu_id, e.index) for e in visible]
    views = cluster.exchange((cluster.host, own))
    seen = [device for host, devices in views if host == cluster.host for device in devices]
    count = max(len({device[:2] for device in seen}), len(visible))
    ids = {gpu_id for _, _, gpu_id, _ in seen}
    if all(gpu_id == index for _, _, gpu_id, index in seen):
        ids.update(range(count))
    return Host(ids, count)


class Share(NamedTuple):
    """This rank's part of its host."""

    engines: list[Engine]
    ranks_on_host: int
    first_on_host: bool
    cpu_turn: int  # ranks that outnumber their cores take turns
    cpu_turns: int  # the most on any host
    warnings: list[str]


def share(cluster: Cluster, visible: Sequence[Engine]) -> Share:
    """Give each accelerator to one of the ranks that see it, and divide shared cores."""
    seen = cluster.exchange((cluster.host, [(e.kind, e.identity, e.threads) for e in visible]))
    viewers = defaultdict[tuple[str, str, str], list[int]](list)
    cores = {}
    for rank, (host, devices) in enumerate(seen):
        for kind, identity, threads in dict.fromkeys(devices):
            viewers[host, kind, identity].append(rank)
            cores[host, kind, identity] = threads or 1

    assigned = Counter[int]()
    owners = {}
    turns = 1
    for key, ranks in viewers.items():
        if key[1] == "cpu":
            turns = max(turns, -(-len(ranks) // cores[key]))
        else:
            owners[key] = owner = min(ranks, key=lambda rank: assigned[rank])
            assigned[owner] += 1

    mine, turn = [], 0
    for engine in visible:
        key = cluster.host, engine.kind, engine.identity
        if engine.kind == "cpu":
            engine.threads = max(1, cores[key] // len(viewers[key]))
            turn = viewers[key].index(cluster.rank) // cores[key]
        if owners.get(key, cluster.rank) == cluster.rank:
            mine.append(engine)

    counts = Counter({host: 0 for host, _ in seen})
    counts.update(host for host, _, _ in owners)
    most = max(counts.values())
    warnings = [
        f"{host} has {count} accelerator(s), where another host has {most}"
        for host, count in counts.items()
        if count < most
    ]
    neighbours = [rank for rank, (host, _) in enumerate(seen) if host == cluster.host]
    return Share(mine, len(neighbours), neighbours[0] == cluster.rank, turn, turns, warnings)
