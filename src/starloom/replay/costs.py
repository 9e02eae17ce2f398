"""What each recorded kind of call costs on the machine of the replay."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from starloom.costs.base import Way
from starloom.models import Estimate, Footprint, Key
from starloom.replay.recorded import RecordedRun
from starloom.simulation import Machine
from starloom.simulation.costs import KnownCall, way_on


def footprint_of(way: dict[str, Any]) -> Footprint:
    return Footprint(
        tuple((tuple(shape), dtype) for shape, dtype in way["arrays"]),
        tuple(map(tuple, way["scalars"])),
        tuple(map(tuple, way["terms"])),
    )


class ReplayCosts:
    """The machine's costs come first, and the trace's fill the gaps."""

    def __init__(self, run: RecordedRun, machine: Machine) -> None:
        self.from_trace: set[str] = set()  # where the trace had to fill one
        # By entry, a mask of the places where a task takes its own recorded time. `call` fills it.
        self.recorded_places = defaultdict[int, int](int)
        self.has_cpus = machine.cpus > 0
        self._run = run
        self._machine = machine
        self._kinds = ["cpu", *(device.kind for device in machine.devices)]
        self._recorded_kinds = {device.kind for device in run.machine.devices}
        self._recorded_kinds |= {"cpu"} if run.cpus else set()
        entries, rows = np.unique(run.ran["entry"], return_inverse=True)
        lengths = (run.ran["end"] - run.ran["start"]).clip(0)
        means = np.bincount(rows, lengths) / np.bincount(rows) / 1e9
        measured = dict(zip(entries.tolist(), means.tolist(), strict=True))

        self._ways: dict[int, dict[str, Any]] = {}
        self._profiles: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        for entry, declared in sorted(run.file.declared("way").items()):
            self._ways[entry] = way = {**run.file.declared("entry").get(entry, {}), **declared}
            if entry in measured and not run.simulated:
                way["seconds"] = measured[entry]
            if entry in measured or way.get("allowed", True):
                self._profiles[way["profile"]].append(way)
        self._serial = set(run.tasks["entry"][run.serial].tolist())
        self._calls: dict[int, KnownCall] = {}

    def call(self, entry: int) -> KnownCall | None:
        """None for one of the runtime's own jobs, which take no time and only order others."""
        if (way := self._ways.get(entry)) is None:
            return None
        if way["profile"] not in self._calls:
            self._calls[way["profile"]] = self._call(way)
        return self._calls[way["profile"]]

    def _call(self, sample: dict[str, Any]) -> KnownCall:
        name, recorded = sample["name"], self._profiles[sample["profile"]]
        footprint = footprint_of(sample)
        ways: list[Way] = []
        lacking = []
        for place in range(0 if self._machine.cpus else 1, len(self._kinds)):
            own = [way for way in recorded if way["kind"] == self._kinds[place]]
            if not own and self._kinds[place] in self._recorded_kinds:
                continue  # it was there, and the task could not use it
            found = list(self._from_machine(name, footprint, place, own))
            for way in [] if found else self._most_alike(place, own):
                time = Estimate(way["seconds"], 0.0, "trace")
                found.append(self._way(name, way["implementation"], place, time, None))
                self.recorded_places[way["id"]] |= 1 << place
                self.from_trace.add(f"{name}() on {self._kinds[place]}")
            ways += found
            lacking += [] if found else [place]
        kinds = {way.key.kind for way in ways}
        if missing := [place for place in lacking if not ways or self._kinds[place] in kinds]:
            raise ValueError(
                f"neither the trace nor the machine has a time for task {name}() on "
                f"{self._machine.place_name(missing[0])}, with {footprint}"
            )
        if not ways:
            only = " or ".join(sorted({way["kind"] for way in recorded}))
            raise ValueError(
                f"task {name}() runs only on {only}, and the replay has no such worker"
            )
        for found_way in ways:
            found_way.serial = any(way["id"] in self._serial for way in recorded)
        return KnownCall(footprint, sample.get("flops"), ways)

    def _from_machine(
        self, name: str, footprint: Footprint, place: int, own: list[dict[str, Any]]
    ) -> Iterator[Way]:
        for label in dict.fromkeys(way["implementation"] for way in own) or [None]:
            if time := self._machine.cost(name, place, footprint, label):
                energy = self._machine.cost(name, place, footprint, label, None, "energy")
                yield self._way(name, label or name, place, time, energy)

    def _most_alike(self, place: int, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The timed ways of the recorded place with this name, or else of the last of its kind."""
        timed = [way for way in own if way["seconds"] is not None]
        hardware = self._run.hardware.get(self._machine.place_name(place))
        if all(way["hardware"] != hardware for way in timed):
            hardware = max((way["hardware"] for way in timed), default=None)
        return [way for way in timed if way["hardware"] == hardware]

    def _way(
        self, name: str, label: str, place: int, time: Estimate, energy: Estimate | None
    ) -> Way:
        key = Key(name, label, "", self._machine.place_name(place), self._kinds[place])
        return way_on(self._machine, place, 0, key, time, energy)
