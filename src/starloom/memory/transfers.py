"""Copies between memories. They are enqueued here and never waited for."""

import time
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom._core import is_spilled
from starloom.data.host_view import HostView
from starloom.devices.base import Device, Rows
from starloom.memory.replicas import Memory, Replica
from starloom.memory.steps import Step, events_to_follow
from starloom.signals import shielded

# Larger allocations are mapped on their own, so they share no page with another array.
_SMALLEST_PINNED = 32 << 20
_SPARE_STAGING_BYTES = 512 << 20


class Transfers:
    """Guarded by the coherence lock.

    A view goes by a 2-D copy if it can. Otherwise the CPU packs it into pinned staging memory.
    """

    def __init__(self) -> None:
        self.bytes_moved = 0
        self.for_task = 0  # the task whose arguments are being placed, for the trace
        # By the owner's id: its device, its address, and a reference that unpins it when it ends.
        self._pinned: dict[int, tuple[Device, int, object]] = {}
        self._staging: dict[tuple[Device, int], deque[NDArray[np.uint8]]] = {}

    def upload(self, memory: Memory, replica: Replica, downloads: list[Step], reads: bool) -> Step:
        """The host memory is waiting for `downloads`, whose failure concerns only a reader."""
        device, host = memory.device, replica.datum.host
        owner = host.live_owner()
        if (rows := self._direct_rows(device, host, owner)) is None:
            for step in downloads:
                step.wait()
            rows, items = self._stage(device, host)
            items[...] = host.items(owner)
        after = events_to_follow(replica.blockers + downloads, device)
        event = device.upload(replica.buffer, rows, after)
        step = Step(memory.uploads, event, downloads if reads else (), held=rows)
        return self._started(step, host.nbytes, None, memory)

    def download(self, memory: Memory, replica: Replica, after: list[Step]) -> Step | None:
        """None if the host array is gone."""
        device, host = memory.device, replica.datum.host
        owner = host.owner()
        if owner is None:
            return None
        unpack = None
        if (rows := self._direct_rows(device, host, owner)) is None:
            rows, items = self._stage(device, host)
            unpack = partial(np.copyto, host.items(owner), items)
        needs = [replica.source] if replica.source else []
        event = device.download(replica.buffer, rows, events_to_follow(after + needs, device))
        step = Step(memory.downloads, event, needs, on_host=unpack, held=rows)
        return self._started(step, host.nbytes, memory, None)

    def copy_across(
        self, memory: Memory, replica: Replica, other: Memory, source: Replica, reads: bool
    ) -> Step:
        device, nbytes = memory.device, replica.datum.host.nbytes
        after = events_to_follow(replica.blockers + source.needs(reads=True), device)
        event = device.copy_from(replica.buffer, other.device, source.buffer, nbytes, after)
        step = Step(memory.uploads, event, source.needs(reads))
        return self._started(step, nbytes, other, memory)

    def close(self) -> None:
        for owner_id in list(self._pinned):
            self._unpin(owner_id)
        self._staging.clear()

    def _started(
        self, step: Step, nbytes: int, source: Memory | None, target: Memory | None
    ) -> Step:
        self.bytes_moved += nbytes
        device_end = source or target
        if device_end and (trace := device_end.trace) is not None:
            ends = (source.place if source else 0, target.place if target else 0)
            asked, task = time.monotonic_ns(), self.for_task if target else None
            step.report = lambda free, end: trace.transfer(
                *ends, nbytes, min(max(asked, free), end), end, task
            )
        step.watcher.add(step)
        return step

    def _direct_rows(self, device: Device, host: HostView, owner: NDArray[Any]) -> Rows | None:
        rows = host.rows(owner)
        if rows is None or not device.copies_need_pinning or id(owner) in self._pinned:
            return rows
        # Pinning takes about as long as a copy, so it must be a fair part of the whole.
        worthwhile = owner.flags.owndata and _SMALLEST_PINNED < owner.nbytes <= 1024 * host.nbytes
        worthwhile = worthwhile and not is_spilled(owner.ctypes.data)  # it could never leave
        if not (worthwhile and device.pin(owner.ctypes.data, owner.nbytes)):
            return None
        owner_id = id(owner)
        reference = weakref.ref(owner, shielded(lambda _: self._unpin(owner_id)))
        self._pinned[owner_id] = device, owner.ctypes.data, reference
        return rows

    def _unpin(self, owner_id: int) -> None:
        if pinned := self._pinned.pop(owner_id, None):
            device, address, _ = pinned
            device.unpin(address)

    def _stage(self, device: Device, host: HostView) -> tuple[Rows, NDArray[Any]]:
        """The buffer goes back to its pool when the rows are dropped, so the step holds them."""
        size = max(1 << (host.nbytes - 1).bit_length(), 4096)
        spare = self._staging.setdefault((device, size), deque(maxlen=_SPARE_STAGING_BYTES // size))
        buffer = spare.pop() if spare else device.pinned_buffer(size)
        memory = buffer[: host.nbytes]
        weakref.finalize(memory, spare.append, buffer)
        items = memory.view(f"V{host.dtype.itemsize}").reshape(host.shape)
        return Rows(memory, host.nbytes, 1, host.nbytes), items
