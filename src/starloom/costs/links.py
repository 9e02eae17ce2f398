"""Measures the links between memories, once for each pair of hardware."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from starloom.devices.base import Device, Event, Rows
from starloom.models import Link, Store, cpu_hardware, device_hardware

_SMALL, _LARGE = 256, 16 << 20


class Links:
    """A link that can't be measured is None: it only steers placement."""

    def __init__(self, store: Store, calibrate: str) -> None:
        self._store = store
        self._keeps = calibrate != "freeze"
        self._known: dict[tuple[str, str], Link | None] = (
            {} if calibrate == "force" else dict(store.links())
        )

    def upload(self, device: Device) -> Link | None:
        ends = (cpu_hardware(), device_hardware(device))
        return self._link(ends, device, lambda size: _with_host(device, device.upload, size))

    def download(self, device: Device) -> Link | None:
        ends = (device_hardware(device), cpu_hardware())
        return self._link(ends, device, lambda size: _with_host(device, device.download, size))

    def direct(self, source: Device, target: Device) -> Link | None:
        if source is target or not target.reaches(source):
            return None

        def prepare(size: int) -> Callable[[], Event]:
            here, there = source.allocate(size), target.allocate(size)
            return lambda: target.copy_from(there, source, here, size, [])

        return self._link((device_hardware(source), device_hardware(target)), target, prepare)

    def _link(
        self, ends: tuple[str, str], device: Device, prepare: Callable[[int], Callable[[], Event]]
    ) -> Link | None:
        if ends not in self._known:
            link = None
            with suppress(Exception):
                size = min(_LARGE, device.largest_buffer)
                latency_s = _seconds(device, prepare(_SMALL), 7)
                large_s = _seconds(device, prepare(size), 3)
                link = Link(latency_s, size / max(large_s - latency_s, large_s / 2))
            if link is not None and self._keeps:
                self._store.set_link(*ends, link)
            self._known[ends] = link
        return self._known[ends]


def _with_host(
    device: Device, copy: Callable[[object, Rows, Sequence[Event]], Event], size: int
) -> Callable[[], Event]:
    buffer, rows = device.allocate(size), Rows(device.pinned_buffer(size), size, 1, size)
    return lambda: copy(buffer, rows, [])


def _seconds(device: Device, copy: Callable[[], Event], repeats: int) -> float:
    device.wait(copy())  # the first touch of new memory is slow
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        device.wait(copy())
        times.append(time.perf_counter() - start)
    return statistics.median(times)
