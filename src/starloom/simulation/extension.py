"""Runs a program on a described machine, in virtual time."""

from dataclasses import replace

from starloom._core.setup import NO_LIMIT, DeviceSetup
from starloom.runtime.extension import Extension, Run
from starloom.runtime.stats import Stats
from starloom.simulation.costs import SimulatedCosts
from starloom.simulation.machine import Machine

_LONGEST_S = 3.8e9  # the clock stops at 4e9, in native/sim/timeline.hpp


class Simulation(Extension):
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def configure(self, run: Run) -> None:
        machine, setup = self._machine, run.setup
        self._setup = setup
        is_default = run.options.scheduler == "auto"
        run.costs = self._costs = costs = SimulatedCosts(machine, run.options.objective, is_default)
        setup.simulated, setup.describe = machine, costs.describe
        setup.nodes, setup.network = machine.nodes, machine.network
        setup.peers_share_host_link = machine.peers_share_host_link
        setup.idle_watts = costs.idle_watts
        if machine.host_link is not None:
            setup.host_bytes_per_s = machine.host_link.bytes_per_s
        places = range(len(machine.devices) + 1)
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

    def start(self, run: Run) -> None:
        self._session = run.session

    def amend(self, stats: Stats) -> Stats:
        if stats.makespan_s >= _LONGEST_S:
            raise ValueError(
                "the simulated run takes over 120 years, which is beyond its clock. "
                "Are the machine's times in seconds, and its bandwidths in bytes per second?"
            )
        moved, messages, task_joules, (_, *by_place) = self._session.simulated_totals()
        setup, joules, busy_s = self._setup, None, dict(stats.device_time_s)
        if self._costs.knows_joules and (task_joules or setup.idle_watts):
            joules = task_joules + setup.idle_watts * setup.nodes * stats.makespan_s
        for device, seconds in zip(setup.devices, by_place, strict=True):
            busy_s[device.kind] += seconds
        return replace(
            stats, bytes_moved=moved, messages_sent=messages, device_time_s=busy_s, joules=joules
        )
