"""A run as metering sees it: its devices, its kinds of task and its models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from starloom.costs.base import Hardware
from starloom.costs.calls import Call
from starloom.costs.learned import LearnedCosts
from starloom.devices.base import Device
from starloom.models import Footprint, Key, Summary, cpu_hardware, device_hardware
from starloom.runtime.extension import Run
from starloom.tasks.task import Task


class Kind(NamedTuple):
    """Calls that share a model's entry."""

    task: str
    implementation: str
    device: str  # "cpu", "cuda" or "opencl"
    footprint: str

    def __str__(self) -> str:
        label = "" if self.implementation in ("", self.task) else f" by {self.implementation}"
        return f"{self.task}({self.footprint}){label} on {self.device}"


class Variant(NamedTuple):
    """One way to run a call."""

    key: Key  # of its time model
    footprint: Footprint
    number: int  # among the task's implementations
    device: Device | None  # None for the CPUs


class MeteredRun:
    def __init__(self, run: Run) -> None:
        assert isinstance(run.costs, LearnedCosts)
        self.cpus, self.devices, self.trace = run.setup.cpus, run.devices, run.trace
        self.frozen = run.options.calibrate == "freeze"  # nothing is to be stored
        self._costs = run.costs
        self._kinds: dict[int, Kind] = {}

    def entry(self, number: int) -> tuple[Key, Footprint]:
        return self._costs.entries[number][:2]

    def kind_of(self, entry: int) -> Kind:
        if entry not in self._kinds:
            key, footprint = self.entry(entry)
            self._kinds[entry] = Kind(key.task, key.implementation, key.kind, str(footprint))
        return self._kinds[entry]

    def label(self, device: Device | None) -> str:
        """Such as "cpu" or "cuda:1"."""
        if device is None:
            return "cpu"
        return f"{device.kind}:{[d for d in self.devices if d.kind == device.kind].index(device)}"

    def choose(
        self,
        task: Task[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        on: str,
        number: int,
        implementation: str | None,
    ) -> Variant:
        call = Call.of(task, args, dict(kwargs))
        places = {self.label(d): d for d in (*[None] * bool(self.cpus), *self.devices)}
        label = "cpu" if (on, number) == ("cpu", 0) else f"{on}:{number}"
        if label not in places:
            raise ValueError(f"this runtime has no device {label!r}, only {', '.join(places)}")
        bodies = {
            i: body for i, body in enumerate(task.definition.implementations) if body.kind == on
        }
        if not bodies:
            raise ValueError(f"{task.name}() has no implementation on {on!r}")
        chosen = [i for i, body in bodies.items() if implementation in (None, body.label)]
        if len(chosen) != 1:
            labels = ", ".join(repr(body.label) for body in bodies.values())
            raise ValueError(f"name one implementation= of {task.name}() on {on!r}: {labels}")
        device = places[label]
        hardware = Hardware(on, cpu_hardware() if device is None else device_hardware(device))
        key = self._costs.key_of(call, bodies[chosen[0]], hardware)
        return Variant(key, call.footprint(), chosen[0], device)

    def save(self, entries: Sequence[tuple[Key, Footprint, Summary]], anew: bool) -> None:
        """Store joules beside these time models, and have this runtime predict from them."""
        if self.frozen:
            return
        updates = [
            (replace(key, quantity="energy"), footprint, summary, anew)
            for key, footprint, summary in entries
            if key.code  # else it is one of too many tasks to keep
        ]
        for key, footprint, summary, _ in updates:
            model = self._costs.model(key)
            old = None if anew else model.entries.get(footprint)
            model.set(footprint, old.merge(summary) if old else summary)
        self._costs.store.add(updates)

    def save_watts(self, device: Device | None, name: str, watts: float) -> None:
        if not self.frozen:
            self._costs.store.add_rate(_metered_hardware(device), name, watts)

    def idle_watts(self, device: Device | None) -> float | None:
        recent = sorted(self._costs.store.rates(_metered_hardware(device), "idle_watts")[-5:])
        return recent[len(recent) // 2] if recent else None


def _metered_hardware(device: Device | None) -> str:
    return cpu_hardware() if device is None or device.is_cpu else device_hardware(device)
