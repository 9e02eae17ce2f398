"""Gives a run its accelerators, and keeps their copies of arrays in step with the program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from starloom import _core
from starloom._core.setup import DeviceSetup
from starloom.costs.links import Links
from starloom.data.foreign import Resident, is_foreign
from starloom.data.modes import Mode
from starloom.devices import discovery
from starloom.memory.coherence import Coherence
from starloom.memory.replicas import Memory
from starloom.memory.worker import DeviceWorker
from starloom.models import Store
from starloom.runtime.extension import Extension, Run
from starloom.runtime.stats import Stats
from starloom.signals import interruptible

_DEFAULT_SHARE = 0.85  # of free memory; the rest is for what bodies allocate themselves
_LAUNCH_S = 30e-6  # roughly what a device's worker spends on a task that it has to prepare


class DeviceMemory(Extension):
    def __init__(self, counts: discovery.Counts, capacity: int | None, store: Store) -> None:
        self._counts, self._capacity, self._store = counts, capacity, store
        self._coherence = Coherence()
        self._workers: list[DeviceWorker] = []
        self.array_queues: list[Callable[[Stats], Stats]] = []  # each adds the work of its kernels

    def configure(self, run: Run) -> None:
        _core.arrays.fetch_from_device(True)  # array kernels may have filled its memory
        free = discovery.open_devices(run.resources.devices, self._counts)
        run.devices = devices = list(free)
        if not devices:
            if not run.cpus:
                raise RuntimeError("cpus=0 needs an accelerator, and none could be opened")
            return
        run.setup.coherence = coherence = self._coherence

        @run.on_stop.callback
        def close() -> None:
            run.loss = coherence.loss_at_closing
            for worker in self._workers:
                worker.close()
            coherence.close()

        links = Links(self._store, run.options.calibrate or "auto")
        for place, device in enumerate(devices, 1):
            if not (issubclass(held := device.array_type, np.ndarray) or is_foreign(held)):
                # Otherwise a body's result could keep pointing into a buffer that is reused.
                raise TypeError(f"the {device.kind} back end must name {held} in its array_types")
            share = int(_DEFAULT_SHARE * free[device] / run.resources.ranks_on_device)
            capacity = min(self._capacity, free[device]) if self._capacity else share
            coherence.memories.append(memory := Memory(device, place, capacity))
            self._workers.append(worker := DeviceWorker(memory, coherence))
            described = DeviceSetup(
                kind=device.kind,
                name=device.name,
                upload=links.upload(device),
                download=links.download(device),
                direct=[None, *(links.direct(device, other) for other in devices)],
                capacity=capacity,
                largest_buffer=device.largest_buffer,
                refused_dtypes=device.refused_dtypes,
                launch_s=_LAUNCH_S,
                worker=worker,
            )
            run.setup.devices.append(described)

    def start(self, run: Run) -> None:
        if self._workers:
            self._coherence.session = run.session
        for memory in self._coherence.memories:
            memory.trace = run.trace

    @contextmanager
    def hold(self, held: _core.Hold, mode: Mode) -> Iterator[None]:
        if residents := [array for array in held.arrays if isinstance(array, Resident)]:
            interruptible(self.fetch)(residents)
        yield

    def fetch(self, arrays: Sequence[Any]) -> None:
        """Make the host's bytes current, and leave the devices their copies."""
        self._coherence.settle(arrays, hand_back=False)

    def hand_back(self, arrays: Sequence[Any] | None, written: bool) -> None:
        if written:
            self._coherence.settle(arrays, hand_back=True)
        else:
            self._coherence.forget_clean(list(arrays or ()))

    def amend(self, stats: Stats) -> Stats:
        busy_s = dict(stats.device_time_s)
        for worker in self._workers:
            busy_s[worker.device.kind] += worker.busy_s
        moved = stats.bytes_moved + self._coherence.transfers.bytes_moved
        stats = replace(stats, bytes_moved=moved, device_time_s=busy_s)
        for add in self.array_queues:
            stats = add(stats)
        return stats
