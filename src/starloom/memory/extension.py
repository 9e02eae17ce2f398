"""Gives a run its accelerators, and keeps their copies of arrays in step with the program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from starloom import _core
from starloom._core.setup import DeviceSetup
from starloom.costs.links import Links
from starloom.data.foreign import Resident
from starloom.data.modes import Mode
from starloom.devices import discovery
from starloom.memory.facade import Offload
from starloom.models import Store
from starloom.runtime.extension import Extension, Run
from starloom.runtime.stats import Stats
from starloom.signals import interruptible

_LAUNCH_S = 30e-6  # roughly what a device's worker spends on a task that it has to prepare


class DeviceMemory(Extension):
    def __init__(
        self, counts: Mapping[str, int | None], capacity: int | None, store: Store
    ) -> None:
        self._counts, self._capacity, self._store = counts, capacity, store
        self.offload: Offload | None = None  # stays None if no device opens

    def configure(self, run: Run) -> None:
        run.devices = devices = discovery.open_devices(run.resources.devices, **self._counts)
        if not devices:
            if not run.cpus:
                raise RuntimeError("cpus=0 needs an accelerator, and none could be opened")
            return
        offload = Offload(devices, self._capacity, run.resources.ranks_on_device)
        run.setup.offload = self.offload = offload

        @run.on_stop.callback
        def close() -> None:
            run.loss = offload.final_loss
            offload.close()

        links = Links(self._store, run.options.calibrate or "auto")
        for device, worker in zip(devices, offload.workers, strict=True):
            described = DeviceSetup(
                kind=device.kind,
                name=device.name,
                upload=links.upload(device),
                download=links.download(device),
                direct=[None, *(links.direct(device, other) for other in devices)],
                capacity=worker.capacity,
                largest_buffer=device.largest_buffer,
                refused_dtypes=device.refused_dtypes,
                launch_s=_LAUNCH_S,
                worker=worker,
            )
            run.setup.devices.append(described)

    def start(self, run: Run) -> None:
        if self.offload:
            self.offload.session = run.session
            if run.trace:
                self.offload.record_to(run.trace)

    @contextmanager
    def hold(self, held: _core.Hold, mode: Mode) -> Iterator[None]:
        if residents := [array for array in held.arrays if isinstance(array, Resident)]:
            interruptible(self.fetch)(residents)
        yield

    def fetch(self, arrays: Sequence[Any]) -> None:
        """Make the host's bytes current, and leave the devices their copies."""
        if self.offload:
            self.offload.settle(arrays, hand_back=False)

    def hand_back(self, arrays: Sequence[Any] | None, written: bool) -> None:
        if self.offload and written:
            self.offload.settle(arrays, hand_back=True)
        elif self.offload:
            self.offload.forget_clean(list(arrays or ()))

    def amend(self, stats: Stats) -> Stats:
        if not self.offload:
            return stats
        busy_s = dict(stats.device_time_s)
        for worker in self.offload.workers:
            busy_s[worker.device.kind] += worker.busy_s
        moved = stats.bytes_moved + self.offload.bytes_moved
        return replace(stats, bytes_moved=moved, device_time_s=busy_s)
