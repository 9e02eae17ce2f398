"""The costs of a simulated run, which its machine gives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from starloom.costs.base import Costs, Hardware, Way, from_cost_function
from starloom.costs.calls import Call, Sizes
from starloom.costs.flop_rates import FlopRates
from starloom.devices.registry import ALL_KINDS, mask_of
from starloom.models import Estimate, Footprint, Key, Prediction, Store, cpu_hardware
from starloom.simulation.machine import Machine
from starloom.tasks.definition import Implementation
from starloom.tasks.signature import Outline
from starloom.tasks.task import Task

_LONGEST_TASK_S = 1e7  # the clock counts nanoseconds in 64 bits


@dataclass(eq=False)
class KnownCall:
    """A call whose costs are settled beforehand, whatever its arguments look like."""

    footprint: Footprint
    flops: float | None
    ways: list[Way]


class StandIn(Task[None]):
    """A recorded task in a replay. Its first argument is an index into `calls`."""

    calls: list[KnownCall]


class SimulatedCosts(Costs):
    """Each place is hardware of its own, since imported devices differ one from another."""

    def __init__(self, machine: Machine, objective: str, has_serial_queue: bool = False) -> None:
        host = Hardware("cpu", "cpu") if machine.cpus else None
        super().__init__([host, *(Hardware(d.kind, d.name) for d in machine.devices)], learns=False)
        self._machine = machine
        self._known_profiles: dict[KnownCall, int] = {}
        self._objective = objective
        self._has_serial_queue = has_serial_queue and machine.nodes == 1
        self._flop_rates = FlopRates(Store())

    @property
    def idle_watts(self) -> float:
        """The idle power of one node."""
        host, *devices = _idle_watts(self._machine)
        return host * self._machine.cpus + sum(devices)

    def describe(
        self,
        task: Task[Any],
        outline: Outline,
        sizes: Sizes,
        kinds: int,
        pinned: int,
        by_size_only: bool,
        threads: int,
    ) -> int:
        if not isinstance(task, StandIn):
            return super().describe(task, outline, sizes, kinds, pinned, by_size_only, threads)
        known = task.calls[cast(int, sizes[0][0])]
        if known not in self._known_profiles:
            self.knows_joules &= all(way.joules is not None for way in known.ways)
            self._known_profiles[known] = self.add_profile(
                known.ways, known.footprint, known.flops, False, ALL_KINDS
            )
        return self._known_profiles[known]

    def add_profile(
        self, ways: list[Way], footprint: Footprint, flops: float | None, learns: bool, kinds: int
    ) -> int:
        number = super().add_profile(ways, footprint, flops, learns, kinds)
        if any(way.serial for way in ways):
            self.session.simulate_as_serial(number)
        return number

    def can_run_on_cpu(self, task_name: str) -> bool:
        return self._machine.has_cost(task_name, 0)

    def predict(self, call: Call, kind: str) -> Prediction | None:
        footprint = self.footprint_to_predict(call)
        pairs = self.placements(call.task, mask_of([kind]))
        ways = [self._way(call, footprint, *pair) for pair in pairs]
        known = [
            Prediction(w.time.mean, w.time.std, w.joules, w.time.source) for w in ways if w.time
        ]
        return min(known, key=lambda prediction: prediction.seconds, default=None)

    def ways_to_run(self, call: Call, footprint: Footprint, kinds: int) -> list[Way]:
        ways = [self._way(call, footprint, *pair) for pair in self.placements(call.task, kinds)]
        known = [way for way in ways if way.time is not None]
        for way in ways:
            if all(other.hardware != way.hardware for other in known):
                raise self._missing("time", way, footprint)
        for way in known:
            if way.joules is None:
                self.knows_joules = False
                if self._objective != "time":
                    raise self._missing("energy", way, footprint)
        return known

    def core_counts(self, call: Call, footprint: Footprint) -> Iterator[int]:
        codes = {None, *(body.code for body in call.task.definition.implementations)}
        for cost in self._machine.costs.of(call.task.name):
            if cost.on == "cpu" and cost.code in codes and "time" in cost.models:
                yield from cost.models["time"].core_counts(footprint)

    def _way(
        self, call: Call, footprint: Footprint, place: int, index: int, body: Implementation
    ) -> Way:
        machine, name = self._machine, call.task.name
        key = Key(name, body.label, body.code, machine.place_name(place), body.kind)
        time = machine.cost(name, place, footprint, body.label, body.code)
        energy = machine.cost(name, place, footprint, body.label, body.code, "energy")
        time = time or from_cost_function(call, body) or self._from_flops(call, footprint, place)
        if not (serial_s := self._serial_s(key, footprint)):
            return way_on(machine, place, index, key, time, energy)
        time = Estimate(max(serial_s - machine.task_overhead_s, 0.0), 0.0, "history")
        return replace(way_on(machine, place, index, key, time, energy), serial=True)

    def _serial_s(self, key: Key, footprint: Footprint) -> float | None:
        """With its overhead, if a real run with the default scheduler found the call serial."""
        wanted = (key.hardware, key.implementation, key.code)
        for cost in self._machine.costs.of(key.task) if self._has_serial_queue else ():
            if (cost.on, cost.implementation, cost.code) == wanted:
                return cost.serial_s.get(footprint)
        return None

    def _from_flops(self, call: Call, footprint: Footprint, place: int) -> Estimate | None:
        if not self._machine.costs.from_store:
            return None
        hardware = self._machine.devices[place - 1].hardware if place else cpu_hardware()
        return self._flop_rates.estimate(call, footprint, hardware or "")

    def _missing(self, quantity: str, way: Way, footprint: Footprint) -> LookupError:
        key = way.key
        device = key.kind if key.hardware == key.kind else f"{key.hardware} ({key.kind})"
        remedy = (
            "Add it to the machine, give the task a cost=, or keep the call off that device with "
            ".options(on=...). A local machine knows only what this version of the task has run."
            if quantity == "time"
            else "Give the machine busy_watts for it."
        )
        return LookupError(
            f"the simulated machine has no {quantity} for task {key.task}() on {device}, with "
            f"{footprint}. {remedy}"
        )


def way_on(
    machine: Machine,
    place: int,
    index: int,
    key: Key,
    time: Estimate | None,
    energy: Estimate | None,
) -> Way:
    """A way with fixed costs. With no `energy`, the task draws its worker's busy power."""
    if time is None:
        return Way(place, index, key, None, fixed=True)
    if time.mean > _LONGEST_TASK_S:
        raise ValueError(
            f"{key.task}() would take {time.mean:g} s on {key.hardware}, and a simulated task may "
            f"take {_LONGEST_TASK_S:g} s at most. Is its cost in seconds?"
        )
    watts = machine.devices[place - 1].busy_watts if place else machine.cpu_busy_watts
    joules = energy.mean if energy else None if watts is None else watts * time.mean
    if joules is not None:
        joules = max(joules - _idle_watts(machine)[place] * time.mean, 0.0)
    return Way(place, index, key, time, fixed=True, joules=joules)


def _idle_watts(machine: Machine) -> list[float]:
    """The idle power of one worker at each place."""
    return [machine.cpu_idle_watts or 0.0, *(d.idle_watts or 0.0 for d in machine.devices)]
