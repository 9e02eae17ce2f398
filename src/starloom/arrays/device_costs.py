"""The stored costs of array kernels. A kernel's CPU and device forms are two implementations of one
task, whose code is the kernel's structure and whose name is its line.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from starloom._core import arrays as native
from starloom.costs.learned import LearnedCosts
from starloom.devices.base import Device
from starloom.models import Footprint, Key, Store, Summary, cpu_hardware, device_hardware
from starloom.models.records import GAIN
from starloom.models.store import Update
from starloom.runtime.extension import Run

ON_CPUS, ON_DEVICE = "native", "generated"  # the implementations
_LINK = "array_bytes_per_s"  # of memory that is not pinned


def footprint_of(elements: int) -> Footprint:
    return Footprint((((elements,), "|u1"),))


def store_of(run: Run | None) -> Store:
    return run.costs.store if run and isinstance(run.costs, LearnedCosts) else Store()


class Entry(NamedTuple):
    key: Key  # on the device
    launch: Footprint
    tile: Footprint


class Recalled(NamedTuple):
    """As native/python/arrays/device_costs.cpp wants it."""

    entry: Entry
    tile_s: float | None = None
    launch_s: float | None = None
    gain_s: float = 0.0
    has_run: bool = False  # on the device, at any size


class _Index:
    """Finds models by their code, since a kernel's name changes when its file is edited."""

    def __init__(self, store: Store) -> None:
        self._keys = defaultdict[str, list[Key]](list)
        for key in store.keys_of([ON_CPUS, ON_DEVICE]):
            self._keys[key.code].append(key)

    def like(self, wanted: Key) -> list[Key]:
        """That of the same name comes first, and then the newest."""
        keys = self._keys.get(wanted.code, ())
        alike = [key for key in keys if replace(key, task=wanted.task) == wanted]
        return sorted(alike, key=lambda key: key.task != wanted.task)

    def gains(self, name: str, code: str) -> list[Key]:
        """Only from files of this name: the same kernel need not pay in another program."""
        keys, file = self._keys.get(code, ()), name.rpartition(":")[0]
        return [key for key in keys if key.quantity == GAIN and key.task.rpartition(":")[0] == file]


@cache
def _first_index(home: object) -> _Index:
    return _Index(Store(str(home)))


def earlier_gain_s(store: Store, name: str, code: str, elements: int) -> float:
    """What a run with this kernel, at about this size, gained on any device."""
    size = footprint_of(int(2 ** (round(4 * math.log2(elements)) / 4)))
    return _mean(store, _first_index(store.home).gains(name, code), size) or 0.0


def _mean(store: Store, keys: list[Key], footprint: Footprint) -> float | None:
    found = (store.entries(key).get(footprint) for key in keys)
    return next((summary.mean for summary in found if summary), None)


class KernelCosts:
    def __init__(self, device: Device, store: Store, calibrate: str) -> None:
        self._store, self._calibrate = store, calibrate
        self._hardware, self._kind = device_hardware(device), device.kind
        self._replaced: set[tuple[Key, Footprint]] = set()
        self._index = _Index(store)
        rates = sorted([] if calibrate == "force" else store.rates(self._hardware, _LINK)[-5:])
        self.link_bytes_per_s = rates[len(rates) // 2] if rates else 0.0

    def recall(self, name: str, code: str, elements: int, in_tile: int) -> Recalled:
        key = Key(name, ON_DEVICE, code, self._hardware, self._kind)
        entry = Entry(key, footprint_of(elements), footprint_of(in_tile))
        if self._calibrate == "force":
            return Recalled(entry)
        models = map(self._store.load, self._index.like(_on_cpus(key)))
        tile = next(filter(None, (model.predict(entry.tile) for model in models)), None)
        # A small launch is all latency, so another size says too little to deny the device a trial.
        launch_s = _mean(self._store, known := self._index.like(key), entry.launch)
        gains = [each for each in self._index.gains(name, code) if each.hardware == self._hardware]
        gain_s = _mean(self._store, gains, entry.launch)
        return Recalled(entry, tile.mean if tile else None, launch_s, gain_s or 0.0, bool(known))

    def save(self, is_forced: bool) -> None:
        """The engine stores the times of the tiles that it has profiles for."""
        samples, gain_s, bytes_per_s = native.device_lessons()
        if self._calibrate == "freeze":
            return
        updates: list[Update] = []
        for (key, launch, tile), of_tiles, of_launches, has_run in samples:
            for where, new in ((_on_cpus(key), tile), of_tiles), ((key, launch), of_launches):
                if new[0]:
                    replaces = self._calibrate == "force" and where not in self._replaced
                    self._replaced.add(where)
                    updates.append((where[0], where[1], Summary(*new), replaces))
            if has_run and not is_forced:
                gain = Summary(1, max(gain_s, 0.0))
                updates.append((replace(key, quantity=GAIN), launch, gain, True))
        self._store.add(updates)
        if bytes_per_s:
            self._store.add_rate(self._hardware, _LINK, bytes_per_s)


def _on_cpus(key: Key) -> Key:
    return replace(key, implementation=ON_CPUS, hardware=cpu_hardware(), kind="cpu")
