"""The costs of a real run: read from the store, improved by every task, and written back."""

from __future__ import annotations

import math
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from starloom.costs.base import Costs, Hardware, Way, from_cost_function
from starloom.costs.calls import Call
from starloom.costs.flop_rates import FlopRates
from starloom.costs.serial_times import Measured, serial_updates
from starloom.devices import discovery
from starloom.devices.registry import ALL_KINDS, number_of
from starloom.models import (
    Estimate,
    Footprint,
    Key,
    Model,
    Prediction,
    Store,
    Summary,
    cpu_hardware,
    device_hardware,
)
from starloom.models.model import size_family
from starloom.signals import shielded

if TYPE_CHECKING:
    from starloom.tasks.definition import Implementation

# A program that makes tasks without end, such as one closure for each call, can't have a model for
# each. Those beyond this many are known by name alone, and are not stored.
_MOST_MODELS = 2048
_UNSTORED = ""
_SAVE_EVERY_S = 10.0
_ROUGH_SOURCES = ("proportional", "flops", "imported", "other cores")
_NOTHING = Summary(0, 0.0)


class LearnedCosts(Costs):
    # The extension bounds those of each task object, but a program may define one for each call.
    most_profiles_of_a_name = 4096

    def __init__(
        self, hardware: Sequence[Hardware | None], store: Store, calibrate: str, objective: str
    ) -> None:
        super().__init__(hardware, learns=calibrate != "freeze")
        self.store = store
        self._afresh = calibrate == "force"
        self._wants_joules = objective != "time"
        self._models: dict[Key, Model] = {}
        self._stored_sizes: dict[object, list[tuple[int, float]]] = {}
        self._rates: dict[tuple[str, str], float | None] = {}
        self._flop_rates = FlopRates(store)
        self._replaced: set[tuple[Key, Footprint]] = set()
        self._saving = threading.RLock()
        self._saved_at = time.monotonic()
        self.serial_cpus = 0  # the CPU workers of a run that has a serial queue
        self._measured: dict[int, Summary] = {}  # in this run, by entry

    def key_of(self, call: Call, implementation: Implementation, hardware: Hardware) -> Key:
        name, label = call.task.name, implementation.label
        return self._bounded(Key(name, label, implementation.code, hardware.name, hardware.kind))

    def describe_native(self, name: str, code: str, footprint: Footprint) -> int:
        key = self._bounded(Key(name, "native", code, cpu_hardware(), "cpu"))
        model = self.model(key)
        way = Way(0, 0, key, model.predict(footprint), stored=model.entries.get(footprint))
        return self.add_profile([way], footprint, None, self._learns, 1 << number_of("cpu"))

    def _bounded(self, key: Key) -> Key:
        if key in self._models or len(self._models) < _MOST_MODELS:
            return key
        return replace(key, code=_UNSTORED)

    def model(self, key: Key) -> Model:
        if key not in self._models:
            is_new = key.code == _UNSTORED or (self._afresh and key.quantity == "time")
            self._models[key] = Model() if is_new else self.store.load(key)
        return self._models[key]

    def rate(self, hardware: str, name: str) -> float | None:
        if (hardware, name) not in self._rates:
            import statistics  # slow to import

            recent = self.store.rates(hardware, name)[-5:]
            self._rates[hardware, name] = statistics.median(recent) if recent else None
        return self._rates[hardware, name]

    def predict(self, call: Call, kind: str) -> Prediction | None:
        if call.awaits_a_result:
            return None
        footprint = self.footprint_to_predict(call)
        predictions = []
        for hardware in self._hardware_of(kind):
            for implementation in call.task.definition.implementations:
                if implementation.kind != kind:
                    continue
                key = self.key_of(call, implementation, hardware)
                self._catch_up(key)
                known = from_cost_function(call, implementation) or self._time(call, key, footprint)
                if known is not None:
                    joules = self._joules(key, footprint)
                    predictions.append(Prediction(known.mean, known.std, joules, known.source))
        return min(predictions, key=lambda prediction: prediction.seconds, default=None)

    def save(self, last: bool = True) -> None:
        """Short of the `last` time, it does nothing if it ran a moment ago."""
        if last or time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._save(last)

    @shielded  # or the samples that it has taken would be lost
    def _save(self, last: bool) -> None:
        with self._saving:
            self._saved_at = time.monotonic()
            updates = []
            for number, count, mean, m2, replaces in self.session.take_updates(last):
                key, footprint, _ = self.entries[number]
                if self._afresh and (key, footprint) not in self._replaced:
                    self._replaced.add((key, footprint))
                    replaces = True
                if key.code != _UNSTORED:
                    summary = Summary(round(count), mean, m2)
                    updates.append((key, footprint, summary, replaces))
                    self._measured[number] = summary.merge(self._measured.get(number, _NOTHING))
            if last and self.serial_cpus > 1:  # one worker can't compare the two ways
                updates += self._serial_updates()
            if updates:
                self.store.add(updates)

    def _serial_updates(self) -> list[tuple[Key, Footprint, Summary, bool]]:
        measured = [
            Measured(key, footprint, summary, self.session.is_serial(self.ways[number]["profile"]))
            for number, summary in self._measured.items()
            for key, footprint, _ in [self.entries[number]]
            if key.kind == "cpu"
        ]
        self._measured.clear()
        _, tasks, _, makespan_s = self.session.counts()
        return list(serial_updates(self.store, measured, makespan_s, tasks, self.serial_cpus))

    def ways_to_run(self, call: Call, footprint: Footprint, kinds: int) -> list[Way]:
        # Calls that `on=` restricts still teach the same profile.
        ways = []
        for number, index, implementation in self.placements(call.task, ALL_KINDS):
            hardware = self.hardware[number]
            assert hardware is not None
            key = self.key_of(call, implementation, hardware)
            way = Way(number, index, key, from_cost_function(call, implementation))
            way.fixed = way.time is not None
            if not way.fixed:
                way.time = self._time(call, key, footprint)
                way.stored = self.model(key).entries.get(footprint)
                way.least_s = self._least_s(key, footprint, way.time)
            if self._wants_joules:
                way.joules = self._joules(key, footprint)
            ways.append(way)
        return ways

    def core_counts(self, call: Call, footprint: Footprint) -> Iterator[int]:
        for number, _, implementation in self.placements(call.task, ALL_KINDS):
            if (hardware := self.hardware[number]) and hardware.kind == "cpu":
                key = self.key_of(call, implementation, hardware)
                if implementation.cost is None:
                    yield from self.model(key).core_counts(footprint)

    def _time(self, call: Call, key: Key, footprint: Footprint) -> Estimate | None:
        estimate = self.model(key).predict(footprint)
        return estimate or self._flop_rates.estimate(call, footprint, key.hardware)

    def _joules(self, key: Key, footprint: Footprint) -> float | None:
        estimate = self.model(replace(key, quantity="energy")).predict(footprint)
        return None if estimate is None else estimate.mean

    def _least_s(self, key: Key, footprint: Footprint, time: Estimate | None) -> float:
        """A call is taken to be no faster than a smaller one, nor far below a sure prediction."""
        family = size_family(footprint)
        if (key, family) not in self._stored_sizes:
            self._stored_sizes[key, family] = sorted(
                (other.size_bytes, summary.mean)
                for other, summary in self.model(key).entries.items()
                if size_family(other) == family
            )
        sizes = self._stored_sizes[key, family]
        below = bisect_right(sizes, (footprint.size_bytes, math.inf))
        least = min((mean for _, mean in sizes[max(below - 2, 0) : below]), default=0.0)
        is_fitted = time is not None and time.source not in _ROUGH_SOURCES
        return max(least, time.mean - 3 * time.std) if time and is_fitted else least

    def _catch_up(self, key: Key) -> None:
        """Bring into the model what this run has measured."""
        for number, entry in list(self.entries.items()):
            if entry.key == key:
                count, mean, m2 = self.session.recent(number)
                self.model(key).set(entry.footprint, Summary(round(count), mean, m2))

    def _hardware_of(self, kind: str) -> list[Hardware]:
        if active := [h for h in self.hardware if h is not None and h.kind == kind]:
            return active
        if kind == "cpu":
            return [Hardware(kind, cpu_hardware())]
        devices = discovery.find(kind) if discovery.exists(kind) else []
        return [Hardware(kind, device_hardware(device)) for device in devices]
