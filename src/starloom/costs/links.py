"""Measures the links between memories, once for each pair of hardware."""

import statistics
import timeit
from collections.abc import Callable
from contextlib import suppress

from starloom.devices.base import Device, Event, Rows
from starloom.models import Link, Store, cpu_hardware, device_hardware

_SMALL, _LARGE = 256, 16 << 20
_Ends = tuple[str, str]  # the hardware of the source and of the target
_Copy = Callable[[], Event]


class Links:
    """A link that can't be measured is None: it only steers placement."""

    def __init__(self, store: Store, calibrate: str) -> None:
        self._store = store
        self._keeps = calibrate != "freeze"
        self._known: dict[_Ends, Link | None] = {} if calibrate == "force" else dict(store.links())

    def upload(self, device: Device) -> Link | None:
        return self._with_host((cpu_hardware(), device_hardware(device)), device, device.upload)

    def download(self, device: Device) -> Link | None:
        return self._with_host((device_hardware(device), cpu_hardware()), device, device.download)

    def direct(self, source: Device, target: Device) -> Link | None:
        if source is target or not target.reaches(source):
            return None

        def prepare(size: int) -> _Copy:
            here, there = source.allocate(size), target.allocate(size)
            return lambda: target.copy_from(there, source, here, size, [])

        return self._link((device_hardware(source), device_hardware(target)), target, prepare)

    def _with_host(self, ends: _Ends, device: Device, copy: Callable[..., Event]) -> Link | None:
        def prepare(size: int) -> _Copy:
            buffer, rows = device.allocate(size), Rows(device.pinned_buffer(size), size, 1, size)
            return lambda: copy(buffer, rows, [])

        return self._link(ends, device, prepare)

    def _link(self, ends: _Ends, device: Device, prepare: Callable[[int], _Copy]) -> Link | None:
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


def _seconds(device: Device, copy: _Copy, repeats: int) -> float:
    times = timeit.repeat(lambda: device.wait(copy()), number=1, repeat=1 + repeats)
    return statistics.median(times[1:])  # the first touch of new memory is slow
