"""OpenCL devices, through PyOpenCL."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array
from numpy.typing import NDArray

from starloom.devices.base import (
    AFTER_FORK,
    Adopted,
    Buffer,
    Device,
    DeviceArray,
    Event,
    Rows,
    Unavailable,
)
from starloom.devices.opencl_events import OpenCLEvents

cl: Any = pyopencl

_opening = threading.Lock()
_contexts: dict[Any, Any] = {}  # by platform: one context lets its devices share buffers and events
_foreign: dict[tuple[Any, Any], "OpenCLDevice"] = {}  # in the program's own contexts


class OpenCLDevice(OpenCLEvents, Device):
    kind = "opencl"
    runs_array_kernels = True

    def __init__(self, device: Any, context: Any = None) -> None:
        self._device, self._process = device, os.getpid()
        self._context = context
        self.queue: Any = None
        self._gates: deque[Event] = deque()
        self.name = device.name.strip()
        self.is_cpu = bool(device.type & cl.device_type.CPU)
        self.largest_buffer = device.max_mem_alloc_size
        self.refused_dtypes = "" if _has_double_precision(device) else "dD"
        self.details = {
            "platform": device.platform.name,
            "vendor": device.vendor,
            "pci_bus_id": _pci_address(device),
            "memory_bytes": device.global_mem_size,
        }

    def open(self) -> int:
        if os.getpid() != self._process:
            raise RuntimeError(AFTER_FORK)
        with _opening:
            if self.queue is None:
                platform = self._device.platform
                if self._context is None and platform not in _contexts:
                    _contexts[platform] = cl.Context(platform.get_devices())
                self._context = self._context or _contexts[platform]
                self._uploads = cl.CommandQueue(self._context, self._device)
                self._downloads = cl.CommandQueue(self._context, self._device)
                self._maps = cl.CommandQueue(self._context, self._device)
                profiling = cl.command_queue_properties.PROFILING_ENABLE
                self.queue = cl.CommandQueue(self._context, self._device, profiling)
        return int(self._device.global_mem_size)  # OpenCL does not say how much is in use

    def queue_for_arrays(self) -> Any:
        from starloom.devices.kernels.opencl_queue import OpenCLQueue

        return OpenCLQueue(self._device, _has_double_precision(self._device))

    def allocate(self, nbytes: int) -> Buffer:
        try:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        except cl.MemoryError as error:
            raise MemoryError(str(error)) from error

    def array(
        self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        return cl.array.Array(self.queue, shape, dtype, data=buffer)

    def pinned_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        access = cl.map_flags.READ | cl.map_flags.WRITE
        buffer = cl.Buffer(self._context, flags, nbytes)
        mapped, _ = cl.enqueue_map_buffer(self._maps, buffer, access, 0, (nbytes,), np.uint8)
        return np.asarray(mapped)

    def upload(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        return _copy(self._uploads, buffer, rows.memory, after, **_host_copy(rows))

    def download(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        return _copy(self._downloads, rows.memory, buffer, after, **_host_copy(rows))

    def shares_events_with(self, other: Device) -> bool:
        return isinstance(other, OpenCLDevice) and other._context is self._context

    reaches = shares_events_with

    def copy_from(
        self, buffer: Buffer, other: Device, source: Buffer, nbytes: int, after: Sequence[Event]
    ) -> Event:
        return _copy(self._uploads, buffer, source, after, byte_count=nbytes)

    def order_after(self, events: Sequence[Event]) -> None:
        cl.enqueue_barrier(self.queue, wait_for=list(events))

    def defer(self) -> None:
        # A CPU driver starts each command at once, and waking its threads for every small kernel
        # costs twice what the kernel does. Behind a gate they get a whole batch.
        if self.is_cpu:
            gate = cl.UserEvent(self._context)
            self._gates.append(gate)
            cl.enqueue_barrier(self.queue, wait_for=[gate])

    def mark(self) -> Event:
        try:
            event = cl.enqueue_marker(self.queue)
        finally:
            with suppress(IndexError):
                while True:
                    self._gates.popleft().set_status(cl.command_execution_status.COMPLETE)
        self.queue.flush()
        return event

    def read(self, array: DeviceArray) -> NDArray[Any]:
        values: NDArray[Any] = array.get(self.queue)
        return values

    def write(self, array: DeviceArray, values: NDArray[Any]) -> None:
        array.set(values, self.queue)


def _has_double_precision(device: Any) -> bool:
    """It is optional in every version of OpenCL. Apple's GPUs and many of Intel's lack it."""
    return not {"cl_khr_fp64", "cl_amd_fp64"}.isdisjoint(device.extensions.split())


def _pci_address(device: Any) -> str | None:
    """For finding its energy meter. Each vendor has its own query, and AMD's has no domain."""
    with suppress(cl.Error, AttributeError):
        if "cl_nv_device_attribute_query" in device.extensions:
            slot, domain = device.pci_slot_id_nv, ""
            with suppress(cl.Error):
                domain = f"{device.pci_domain_id_nv:04x}:"
            return f"{domain}{device.pci_bus_id_nv:02x}:{slot >> 3:02x}.{slot & 7}"
        if "cl_amd_device_attribute_query" in device.extensions:
            place = device.topology_amd
            return f"{place.bus & 0xFF:02x}:{place.device & 0xFF:02x}.{place.function}"
    return None


def _host_copy(rows: Rows) -> dict[str, Any]:
    if rows.height == 1:
        return {"is_blocking": False}
    return {
        "is_blocking": False,
        "buffer_origin": (0, 0),
        "host_origin": (0, 0),
        "region": (rows.width, rows.height),
        "buffer_pitches": (rows.width,),
        "host_pitches": (rows.pitch,),
    }


def _copy(queue: Any, target: Any, source: Any, after: Sequence[Event], **how: Any) -> Event:
    event = cl.enqueue_copy(queue, target, source, wait_for=list(after), **how)
    queue.flush()  # another queue may wait only for commands that were flushed
    return event


@cache
def devices() -> list[OpenCLDevice]:
    """All OpenCL devices, those that are the CPU itself last."""
    remedy = "Install your device's OpenCL driver, or PoCL: pip install 'pyopencl[pocl]'"
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unavailable(f"no OpenCL platform was found ({error})", remedy) from None
    found: list[OpenCLDevice] = []
    for platform in platforms:
        with suppress(cl.Error):  # one broken driver must not hide the others
            found += map(OpenCLDevice, platform.get_devices())
    if not found:
        raise Unavailable("no OpenCL platform has a device", remedy)
    # PoCL names the CPU "generic" if it is newer than its compiler, and then builds no kernel.
    usable = [each for each in found if not each._device.version.endswith("-gnu-generic")]
    if not usable:
        newer = "Install a newer one, such as conda-forge's pocl"
        raise Unavailable("this PoCL is too old to compile for this CPU", newer)
    return sorted(usable, key=lambda device: device.is_cpu)


def adopt(array: Any) -> Adopted:
    if array.queue is None:
        raise ValueError("a PyOpenCL array needs a queue: use array.with_queue(queue)")
    if not array.flags.c_contiguous:
        raise ValueError("a PyOpenCL array must be C-contiguous to be given to a task")
    place = (array.context, array.queue.device)
    home = next((d for d in devices() if (d._context, d._device) == place), None)
    if home is None:
        home = _foreign.get(place) or _foreign.setdefault(place, OpenCLDevice(place[1], place[0]))
    home.open()
    if array.queue != home.queue:
        produced = [*array.events, cl.enqueue_marker(array.queue)]
        array.queue.flush()
        home.order_after(produced)
    # Buffers have no addresses, so each gets a range far above the host's. A collision between
    # two only adds an order.
    handle = array.base_data.int_ptr if array.base_data is not None else 0
    address = 2**61 + (handle >> 4) % 2**24 * 2**36 + array.offset
    return Adopted(home, array.with_queue(home.queue), address)
