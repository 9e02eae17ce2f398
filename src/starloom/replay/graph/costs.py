"""What each task of the graph costs on the machine of the replay."""

from pathlib import Path

import numpy as np

from starloom.models import Estimate, Footprint, Key
from starloom.replay.consistency import require_consistent
from starloom.replay.costs import footprint_of
from starloom.replay.graph.recorded import GraphRun
from starloom.simulation import Machine
from starloom.simulation.costs import KnownCall, way_on
from starloom.trace.arrays import Reals, number_keys
from starloom.trace.model import numbers, texts
from starloom.trace.recording.container import read_file


class GraphCosts:
    """The machine's costs come first, then a task's own time, then the mean of the like tasks.

    With `pinned`, a task stays on the kind of worker that ran it, if the machine has one.
    """

    def __init__(self, run: GraphRun, seconds: Reals, machine: Machine, pinned: bool) -> None:
        self.from_trace: set[str] = set()
        self._run, self._machine, self._pinned = run, machine, pinned
        tasks = run.trace.tasks
        self._name, self._names = texts(tasks, "name", "(unnamed)")
        self._bytes, self._cores = numbers(tasks["bytes"]).clip(0), numbers(tasks["cores"], 1)
        job = run.padded(number_keys(self._name, numbers(tasks["footprint"]), self._bytes))
        self._job, self._variant = job, job * len(run.kinds) + run.kind
        counts = np.bincount(self._variant, run.ran, (job.max() + 1) * len(run.kinds))
        sums = np.bincount(self._variant, seconds * run.ran, len(counts))
        means = np.divide(sums, counts, out=np.full(len(counts), np.nan), where=counts > 0)
        self._means = means.reshape(-1, len(run.kinds))
        self._places: dict[str, list[int]] = {"cpu": [0]} if machine.cpus else {}
        for place, device in enumerate(machine.devices, 1):
            self._places.setdefault(device.kind, []).append(place)
        self._shapes = _footprints(run) if run.is_ours and machine.costs.tasks() else {}
        self._calls: dict[int, tuple[KnownCall, int]] = {}

    def call(self, row: int) -> tuple[KnownCall, int]:
        """With a mask of the places where the task takes its own recorded time."""
        if (variant := int(self._variant[row])) not in self._calls:
            self._calls[variant] = self._call(row)
        return self._calls[variant]

    def _call(self, row: int) -> tuple[KnownCall, int]:
        run, machine, tasks = self._run, self._machine, self._run.trace.tasks
        name, own = self._names[self._name[row]], run.kinds[run.kind[row]]
        footprint = Footprint.of_size(int(self._bytes[row])).on_cores(int(self._cores[row]))
        footprint = self._shapes.get(tasks["arrays"][row].as_py(), footprint)
        label = tasks["implementation"][row].as_py()
        means = dict(zip(run.kinds, self._means[self._job[row]].tolist(), strict=True))
        ways, mask = [], 0
        for kind, places in self._places.items():
            if self._pinned and kind != own and own in self._places:
                continue
            mean = means.get(kind, np.nan)
            usual = None if np.isnan(mean) else Estimate(mean, 0.0, "trace")
            body = label if kind == own else None
            stated = [machine.cost(name, place, footprint, body) for place in places]
            for place, time in zip(places, stated, strict=True) if usual or all(stated) else ():
                energy = time and machine.cost(name, place, footprint, body, None, "energy")
                key = Key(name, body or name, "", machine.place_name(place), kind)
                ways.append(way_on(machine, place, 0, key, time or usual, energy))
                if time is None:
                    mask |= (kind == own) << place
                    self.from_trace.add(f"{name}() on {kind}")
        if not ways:
            raise ValueError(
                f"task {name}() has a time only on {own}, and the replay has no such worker"
            )
        return KnownCall(footprint, tasks["flops"][row].as_py(), ways), mask


def _footprints(run: GraphRun) -> dict[str, Footprint]:
    """By their words, which is all that the tables have of them. A machine's costs need shapes."""
    found = {}
    for path in run.trace.metadata.files:
        require_consistent(file := read_file(Path(path)))
        for way in file.declared("way").values():
            footprint = footprint_of(way)
            found[str(footprint)] = footprint
    return found
