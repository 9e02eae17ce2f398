"""The description of a machine that `Runtime(simulate=...)` takes."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from types import MappingProxyType
from typing import Any

from starloom.devices.discovery import Counts
from starloom.models import Estimate, Footprint, Link
from starloom.runtime.options import device_counts
from starloom.simulation.hardware import (
    MAX_CLUSTER_CPUS,
    MAX_DEVICES,
    MAX_NODES,
    MAX_WORKERS,
    MachineDevice,
    check_amounts,
    check_count,
    check_links,
)
from starloom.simulation.local_machine import describe_local
from starloom.simulation.machine_costs import Cost, CostTable
from starloom.simulation.machine_file import read_machine
from starloom.simulation.machine_writer import write_machine
from starloom.simulation.starpu_machine import read_starpu

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Machine:
    """What `Runtime(simulate=...)` runs on: `nodes` identical nodes. It is immutable.

    A *place* is 0 for a node's CPUs, and 1 upwards for its devices. The fields have the meanings of
    a machine file's keys. `cpus` counts a node's CPU workers, and `peer_links` has an `sl.Link` for
    each pair of devices' names. Leave `costs` to `local`, `from_starpu` and `load`.
    """

    cpus: int  # CPU workers of a node
    devices: tuple[MachineDevice, ...] = ()
    peer_links: Mapping[tuple[str, str], Link] = field(default_factory=dict, repr=False)
    host_link: Link | None = None  # shared by all copies to and from a node's host memory
    peers_share_host_link: bool = False  # whether copies between devices take it too
    cpu_idle_watts: float | None = None  # of one worker's core
    cpu_busy_watts: float | None = None
    nodes: int = 1
    network: Link | None = None
    task_overhead_s: float = 0.0
    noise: float = 0.0  # relative standard deviation of simulated durations
    seed: int = 0  # of that noise
    name: str = ""
    costs: CostTable = field(default_factory=CostTable, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", tuple(self.devices))
        for device in self.devices:
            if not isinstance(device, MachineDevice):
                raise TypeError(f"each of devices must be an sl.MachineDevice, not {device!r:.60}")
        names = {device.name for device in self.devices}
        if len(names) < len(self.devices):
            raise ValueError("two devices have the same name")
        check_count("the number of devices", len(names), 0, MAX_DEVICES)
        check_count("cpus", self.cpus, 0 if self.devices else 1, MAX_WORKERS)
        check_count("nodes", self.nodes, 1, MAX_NODES)
        check_count("nodes times cpus", self.nodes * self.cpus, 0, MAX_CLUSTER_CPUS)
        if self.nodes > 1 and self.network is None:
            raise ValueError("a machine of several nodes needs a network link")
        check_amounts(self, "cpu_idle_watts", "cpu_busy_watts", "task_overhead_s", "noise")
        check_count("seed", self.seed, 0, 2**63 - 1)
        check_links(host_link=self.host_link, network=self.network)
        peers = {ends: link for ends, link in self.peer_links.items() if names.issuperset(ends)}
        for link in peers.values():
            check_links(peer_links=link)
        object.__setattr__(self, "peer_links", MappingProxyType(peers))

    @staticmethod
    def from_starpu(models_dir: StrPath, bus_dir: StrPath, host: str) -> "Machine":
        """A host as StarPU measured it. Models match tasks by name and total bytes."""
        return Machine(**read_starpu(Path(models_dir), Path(bus_dir), host))

    @staticmethod
    def local(
        cpus: int | None = None,
        cuda: int | None = None,
        opencl: int | None = None,
        *,
        devices: Mapping[str, int | None] | None = None,
    ) -> "Machine":
        """This machine as a runtime with these arguments would use it, with the store's costs."""
        return Machine(**describe_local(cpus, device_counts(devices, cuda=cuda, opencl=opencl)))

    @staticmethod
    def load(path: StrPath) -> "Machine":
        """Read a machine file. A mistake in it is a ValueError that names the line or key."""
        return Machine(**read_machine(Path(path)))

    def save(self, path: StrPath) -> None:
        """Write a machine file that stands alone, with all costs.

        Costs from the store are those of each implementation's newest code.
        """
        write_machine(vars(self), Path(path))

    def replace(self, **changes: Any) -> "Machine":
        """A machine with other fields. `device_memory=` sets `memory_bytes` on every device."""
        if "device_memory" in changes:
            cap = changes.pop("device_memory")
            devices = changes.get("devices", self.devices)
            changes["devices"] = [dataclasses.replace(d, memory_bytes=cap) for d in devices]
        return dataclasses.replace(self, **changes)

    def using(self, cpus: int | None, counts: Counts, device_memory: int | None) -> "Machine":
        """The part of it that a runtime with these arguments uses."""
        devices = list(self.devices)
        for kind, wanted in counts.items():
            of_kind = [device for device in devices if device.kind == kind]
            if wanted > len(of_kind):
                raise ValueError(f"{kind}={wanted}, but the simulated machine has {len(of_kind)}")
            devices = [d for d in devices if d not in of_kind[wanted:]]
        if device_memory is not None:
            devices = [
                dataclasses.replace(d, memory_bytes=min(device_memory, d.memory_bytes or 2**62))
                for d in devices
            ]
        return self.replace(cpus=self.cpus if cpus is None else cpus, devices=devices)

    def place_name(self, place: int) -> str:
        """`"cpu"`, or the device's name."""
        return self._names(place)[0]

    def link(self, source: int, target: int) -> Link | None:
        """Between two places of a node. None if a copy has to stop in host memory."""
        ends = (self.place_name(source), self.place_name(target))
        if source == target or (source and target):
            return self.peer_links.get(ends)
        return self.devices[source - 1].download if source else self.devices[target - 1].upload

    def has_cost(self, task_name: str, place: int) -> bool:
        """Whether any call of the task has a time on this place."""
        names = self._names(place)
        return any(cost.on in names and cost.has_time for cost in self.costs.of(task_name))

    def cost(
        self,
        task_name: str,
        place: int,
        footprint: Footprint,
        implementation: str | None = None,
        code: str | None = None,
        quantity: str = "time",
    ) -> Estimate | None:
        """Seconds, or joules for "energy". None if the machine does not say.

        With no `implementation`, the fastest answers. `code` rules out stored models of other
        versions of the task.
        """
        if quantity not in ("time", "energy"):
            raise ValueError(f"quantity is 'time' or 'energy', not {quantity!r}")
        names = self._names(place)
        versions = self.costs.newest(task_name) if code is None else self.costs.of(task_name)
        times = {
            cost: cost.estimate(footprint, "time")
            for cost in versions
            if cost.on in names
            and (code is None or cost.code in (None, code))
            and (implementation is None or cost.implementation in (None, implementation))
        }

        def rank(cost: Cost) -> tuple[int, bool, float]:
            """The most specific place first, then an implementation's own, then the fastest."""
            time = times[cost]
            return names.index(cost.on), cost.implementation is None, time.mean if time else inf

        costs = sorted(times, key=rank)
        timed = next(filter(times.get, costs), None)
        time = times[timed] if timed else None
        if quantity == "time":
            return time
        if implementation is None and timed is not None:
            costs = [cost for cost in costs if cost.implementation in (None, timed.implementation)]
        for cost in costs:
            if energy := cost.estimate(footprint, quantity) or _at_power(time, cost.watts):
                return energy
        return _at_power(time, self.devices[place - 1].busy_watts if place else self.cpu_busy_watts)

    def _names(self, place: int) -> list[str]:
        """What a cost may be `on`, the most specific first."""
        if not 0 <= place <= len(self.devices):
            raise IndexError(f"place {place} is not among this machine's 0 to {len(self.devices)}")
        if place == 0:
            return ["cpu"]
        device = self.devices[place - 1]
        return [device.name, device.hardware or device.name, device.kind]


def _at_power(time: Estimate | None, watts: float | None) -> Estimate | None:
    if time is None or watts is None:
        return None
    return Estimate(time.mean * watts, time.std * watts, "watts")
