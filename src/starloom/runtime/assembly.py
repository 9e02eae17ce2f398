"""Puts together the parts of a runtime that is opening, and arranges their clean-up."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from starloom.devices.base import Device
from starloom.devices.launchers import warn_if_bound
from starloom.models import Store, cpu_hardware, device_hardware
from starloom.runtime import _core, metering
from starloom.runtime.cluster import Cluster
from starloom.runtime.costs.base import Costs, Hardware
from starloom.runtime.costs.learned import LearnedCosts
from starloom.runtime.library_threads import limits
from starloom.runtime.observers import Observed, Observer, Pump
from starloom.runtime.options import Options
from starloom.runtime.policy import Decider
from starloom.runtime.setup import NO_LIMIT, OBJECTIVES, DeviceSetup, Setup
from starloom.runtime.stalls import StallWatch

if TYPE_CHECKING:
    from starloom.runtime.offload.facade import Offload
    from starloom.simulation import Machine
    from starloom.trace.recording.writer import Writer

_LAUNCH_S = 30e-6  # roughly what a device's worker spends on a task that it has to prepare


class Assembly:
    """Close `cleanup` once the session has closed, and `records` after that."""

    def __init__(
        self,
        options: Options,
        cpus: int,
        devices: Sequence[Device],
        sharers: int,
        machine: "Machine | None",
        cluster: Cluster | None,
    ) -> None:
        self._options = options
        self.offload: Offload | None = None
        self.trace: Writer | None = None
        self.observers: list[Observer] = []
        self.costs: Costs
        with ExitStack() as records, ExitStack() as cleanup, ExitStack() as abandon:
            if machine is None:
                self.setup = self._real(cpus, devices, sharers, cleanup)
            else:
                self.setup = self._simulated(machine)
            self._open_trace(cluster, records)
            if machine is None:
                self._prepare_observers(devices, sharers, cluster, records)
            self.session = session = self._open_session()
            abandon.callback(session.close, cancel=True, at_exit=False)
            records.callback(self.costs.save)
            run = Observed(session, self.setup, devices, self.costs, self.trace)
            for observer in self.observers:
                observer.start(run)
            if self.trace or self.observers:
                records.callback(Pump(run, self.observers).stop)
            if options.progress and sys.stderr is not None and sys.stderr.isatty():
                from starloom.runtime.progress import ProgressBar  # Rich is slow to import

                cleanup.callback(ProgressBar(lambda: session.counts()[:2]).stop)
            if options.stall_s is not None and machine is None:
                workers = [name for name, _, _ in self.setup.workers()]
                rank = cluster.rank if cluster else None
                cleanup.callback(StallWatch(session, workers, options.stall_s, rank).stop)
            abandon.pop_all()
            self.cleanup, self.records = cleanup.pop_all(), records.pop_all()

    def rest(self) -> None:
        """Until `resume`, the program is as if this idle, private runtime had closed."""
        self.session.set_resting(True)
        limits.release(self)

    def resume(self) -> None:
        self.session.set_resting(False)
        limits.acquire(self)
        limits.apply(on_worker=False)

    def _real(
        self, cpus: int, devices: Sequence[Device], sharers: int, cleanup: ExitStack
    ) -> Setup:
        options, store = self._options, Store()
        calibrate = options.calibrate or "auto"
        warn_if_bound(options.cpus)
        limits.acquire(self)
        cleanup.callback(limits.release, self)
        setup = Setup(cpus=cpus, limit_threads=limits.apply)
        hardware = [Hardware("cpu", cpu_hardware()) if cpus else None]
        if devices:
            from starloom.runtime.costs.links import Links
            from starloom.runtime.offload.facade import Offload

            setup.offload = self.offload = Offload(devices, options.device_memory, sharers)
            cleanup.callback(self.offload.close)
            links = Links(store, calibrate)
            for device, worker in zip(devices, self.offload.workers, strict=True):
                own = Hardware(device.kind, device_hardware(device))
                hardware += [] if own in hardware else [own]
                described = DeviceSetup(
                    kind=device.kind,
                    name=device.name,
                    hardware=hardware.index(own),
                    upload=links.upload(device),
                    download=links.download(device),
                    direct=[None, *(links.direct(device, other) for other in devices)],
                    capacity=worker.capacity,
                    largest_buffer=device.largest_buffer,
                    refused_dtypes=device.refused_dtypes,
                    launch_s=_LAUNCH_S,
                    worker=worker,
                )
                setup.devices.append(described)
        self.costs = costs = LearnedCosts(hardware, store, calibrate, options.objective)
        if options.objective != "time":
            names = [cpu_hardware(), *map(device_hardware, devices)]
            idle = [costs.rate(name, "idle_watts") for name in names]
            setup.idle_watts = sum(watts or 0.0 for watts in idle)
            if not setup.idle_watts:
                warnings.warn(
                    f"objective={options.objective!r} has no energy measurements to go by yet, so "
                    "this run is scheduled for time. Call rt.calibrate_energy() once for each "
                    "implementation; `starloom info` shows the meters.",
                    stacklevel=6,
                )
        return setup

    def _simulated(self, machine: "Machine") -> Setup:
        from starloom.runtime.costs.simulated import SimulatedCosts

        self.costs = costs = SimulatedCosts(machine, self._options.objective)
        places = range(len(machine.devices) + 1)
        setup = Setup(
            cpus=machine.cpus,
            peers_share_host_link=machine.peers_share_host_link,
            nodes=machine.nodes,
            network=machine.network,
            idle_watts=costs.idle_watts,
            simulated=machine,
            limit_threads=lambda on_worker: None,
        )
        if machine.host_link is not None:
            setup.host_bytes_per_s = machine.host_link.bytes_per_s
        for place, device in enumerate(machine.devices, 1):
            described = DeviceSetup(
                kind=device.kind,
                name=device.name,
                hardware=place,
                upload=device.upload,
                download=device.download,
                direct=[machine.link(place, other) if other else None for other in places],
                capacity=device.memory_bytes or NO_LIMIT,
            )
            setup.devices.append(described)
        return setup

    def _open_trace(self, cluster: Cluster | None, records: ExitStack) -> None:
        options, setup = self._options, self.setup
        if options.trace is None:
            return
        from starloom.trace.recording.writer import Writer

        scheduler = options.scheduler
        metadata: dict[str, object] = {
            "scheduler": scheduler if isinstance(scheduler, str) else type(scheduler).__name__,
            "objective": options.objective,
            "simulated": setup.simulated is not None,
            "window": options.window,
            "nodes": setup.nodes,
            "hardware": [0, *(d.hardware for d in setup.devices)],
            "links": [
                [None if link is None else [link.latency_s, link.bytes_per_s] for link in links]
                for links in ((d.upload, d.download, *d.direct[1:]) for d in setup.devices)
            ],
        }
        if (machine := setup.simulated) is not None:
            metadata["host_bytes_per_s"] = machine.host_link and machine.host_link.bytes_per_s
            metadata["peers_share_host_link"] = machine.peers_share_host_link
            metadata["task_overhead_s"] = machine.task_overhead_s
        rank, size, run = (cluster.rank, cluster.size, cluster.run_id) if cluster else (0, 1, None)
        self.trace = trace = records.enter_context(Writer(options.trace, rank, size, run, metadata))
        memories: list[tuple[str, int | None]] = [("host", None)]
        memories += [
            (d.name, None if d.capacity == NO_LIMIT else d.capacity) for d in setup.devices
        ]
        prefixes = [f"node{node} " for node in range(setup.nodes)] if setup.nodes > 1 else [""]
        trace.memories((prefix + name, size) for prefix in prefixes for name, size in memories)
        trace.workers(
            (prefix + name, kind, node * len(memories) + place)
            for node, prefix in enumerate(prefixes)
            for name, kind, place in setup.workers()
        )
        if self.offload:
            self.offload.record_to(trace)

    def _prepare_observers(
        self, devices: Sequence[Device], sharers: int, cluster: Cluster | None, records: ExitStack
    ) -> None:
        def add(observer: Observer) -> None:
            self.observers.append(observer)
            records.callback(observer.close)

        if self._options.sample_log is not None:
            from starloom.runtime.costs.sample_log import SampleLog

            add(SampleLog(self._options.sample_log))
        if metering.is_needed(self._options, devices):
            from starloom.runtime.metering.observer import Metering

            neighbours = getattr(cluster, "ranks_on_node", cluster.size) if cluster else 1
            add(Metering(self._options, shares_cpus=neighbours > 1, shares_devices=sharers > 1))

    def _open_session(self) -> _core.Session:
        options, setup = self._options, self.setup
        if isinstance(options.scheduler, str):
            setup.policy = options.scheduler
        else:
            setup.policy, setup.decide = "outside", Decider(options.scheduler, setup.workers())
        if options.objective != "time" and (setup.idle_watts or setup.simulated):
            setup.objective = OBJECTIVES.index(options.objective)
            self.costs.weigh_energy(options.objective, setup.idle_watts / len(setup.workers()))
        setup.window = options.window * setup.nodes
        setup.records, setup.traces = bool(self.observers), self.trace is not None
        setup.describe = self.costs.describe if setup.simulated else _limiting(self.costs.describe)
        self.costs.session = session = _core.Session(setup)
        if self.offload:
            self.offload.session = session
        return session


def _limiting(describe: Callable[..., int]) -> Callable[..., int]:
    """A new kind of task may call a library that came with no import, as through ctypes."""

    def limit_and_describe(*arguments: object) -> int:
        limits.apply()
        return describe(*arguments)

    return limit_and_describe


def costs_before_opening(machine: "Machine | None") -> Costs:
    if machine is None:
        return LearnedCosts([], Store(), "freeze", "time")
    from starloom.runtime.costs.simulated import SimulatedCosts

    return SimulatedCosts(machine, "time")
