"""A run as metering sees it: its devices, its kinds of task, its models and its trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.costs.learned import LearnedCosts
from starloom.devices.base import Device
from starloom.models import Footprint, Key, Summary, cpu_hardware, device_hardware
from starloom.runtime.extension import Run
from starloom.signals import RLock
from starloom.trace.recording.layout import RECORDS


class Kind(NamedTuple):
    """Calls that share a model's entry."""

    task: str
    implementation: str
    device: str  # "cpu", "cuda" or "opencl"
    footprint: str

    def __str__(self) -> str:
        label = "" if self.implementation in ("", self.task) else f" by {self.implementation}"
        return f"{self.task}({self.footprint}){label} on {self.device}"


class MeteredRun:
    def __init__(self, run: Run) -> None:
        assert isinstance(run.costs, LearnedCosts)
        self.cpus, self.devices, self.trace = run.setup.cpus, run.devices, run.trace
        self.frozen = run.options.calibrate == "freeze"  # nothing is to be stored
        self.costs = run.costs
        self._kinds: dict[int, Kind] = {}
        self._lock = RLock()  # guards the metrics' numbers
        self._metrics: dict[str, int] = {}

    def entry(self, number: int) -> tuple[Key, Footprint]:
        return self.costs.entries[number][:2]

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

    def write_metric(self, name: str, unit: str, tasks: NDArray[Any], values: NDArray[Any]) -> None:
        """Give these tasks a value each in the trace, if there is one."""
        if self.trace is None or not len(tasks):
            return
        with self._lock:
            if name not in self._metrics:
                self.trace.metric(self._metrics.setdefault(name, len(self._metrics)), name, unit)
        records = np.zeros(len(tasks), RECORDS["metrics"][1])
        records["task"], records["metric"], records["value"] = tasks, self._metrics[name], values
        self.trace.write_records("metrics", records.view(np.uint8))

    def write_sample(self, name: str, unit: str, time_ns: int, value: float) -> None:
        if self.trace is not None:
            self.trace.track(name, unit, time_ns, float(value))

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
            model = self.costs.model(key)
            old = None if anew else model.entries.get(footprint)
            model.set(footprint, old.merge(summary) if old else summary)
        self.costs.store.add(updates)

    def save_watts(self, device: Device | None, name: str, watts: float) -> None:
        if not self.frozen:
            self.costs.store.add_rate(_metered_hardware(device), name, watts)

    def idle_watts(self, device: Device | None) -> float | None:
        recent = sorted(self.costs.store.rates(_metered_hardware(device), "idle_watts")[-5:])
        return recent[len(recent) // 2] if recent else None


def _metered_hardware(device: Device | None) -> str:
    return cpu_hardware() if device is None or device.is_cpu else device_hardware(device)
