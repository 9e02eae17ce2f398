"""CUDA devices, through CuPy. A ROCm build of CuPy takes the same path."""

import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from starloom.devices.base import Adopted, Buffer, Device, DeviceArray, Event, Rows, Unavailable

_PORTABLE = 1  # cudaHostRegisterPortable and cudaHostAllocPortable: pinned for every device
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PEER_ACCESS_ALREADY_ENABLED = 704

_opening = threading.Lock()


class CudaDevice(Device):
    kind = "cuda"
    copies_need_pinning = True
    used_by_default = True
    domain = "cuda"  # a stream may wait for an event of any device

    def __init__(self, ordinal: int) -> None:
        # The driver applies CUDA_VISIBLE_DEVICES, with its UUID and MIG forms, to the ordinals.
        self._ordinal = ordinal
        self._peers: dict[Device, bool] = {}
        self.stream: Any = None
        properties = runtime.getDeviceProperties(ordinal)
        self.name = properties["name"].decode()
        self.largest_buffer = properties["totalGlobalMem"]
        identity = properties.get("uuid", b"")
        self.details = {
            "uuid": str(uuid.UUID(bytes=identity[:16])) if len(identity) >= 16 else None,
            "pci_bus_id": runtime.deviceGetPCIBusId(ordinal),
            "memory_bytes": properties["totalGlobalMem"],
        }

    def _current(self) -> Any:
        return cupy.cuda.Device(self._ordinal)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._current(), self.stream:
            yield

    def open(self) -> int:
        with _opening, self._current():
            if self.stream is None:
                self._uploads = cupy.cuda.Stream(non_blocking=True)
                self._downloads = cupy.cuda.Stream(non_blocking=True)
                self.stream = cupy.cuda.Stream(non_blocking=True)
            return int(runtime.memGetInfo()[0])

    def enter_thread(self) -> None:
        self._current().use()
        self.stream.use()

    def allocate(self, nbytes: int) -> Buffer:
        with self._current():
            try:
                return cupy.cuda.MemoryPointer(cupy.cuda.Memory(nbytes), 0)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                cupy.get_default_memory_pool().free_all_blocks()  # what bodies left cached
                raise MemoryError(str(error)) from error

    def array(
        self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        with self._current():
            return cupy.ndarray(shape, dtype, buffer)

    def pinned_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        with self._current():
            memory = cupy.cuda.PinnedMemory(nbytes, _PORTABLE)
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)

    def pin(self, address: int, nbytes: int) -> bool:
        with self._current():
            try:
                runtime.hostRegister(address, nbytes, _PORTABLE)
            except runtime.CUDARuntimeError:  # over the limit, or pinned by someone else
                return False
        return True

    def unpin(self, address: int) -> None:
        with self._current():
            runtime.hostUnregister(address)

    def upload(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        ends = buffer.ptr, rows.width, rows.memory.ctypes.data, rows.pitch
        return self._copy(self._uploads, ends, rows, runtime.memcpyHostToDevice, after)

    def download(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        ends = rows.memory.ctypes.data, rows.pitch, buffer.ptr, rows.width
        return self._copy(self._downloads, ends, rows, runtime.memcpyDeviceToHost, after)

    def _copy(
        self, stream: Any, ends: tuple[int, ...], rows: Rows, direction: int, after: Sequence[Event]
    ) -> Event:
        with self._current():
            _follow(stream, after)
            if rows.height == 1:  # a 2-D copy limits the pitch even then
                runtime.memcpyAsync(ends[0], ends[2], rows.width, direction, stream.ptr)
            else:
                runtime.memcpy2DAsync(*ends, rows.width, rows.height, direction, stream.ptr)
            return _record(stream, timed=False)

    def reaches(self, other: Device) -> bool:
        if other not in self._peers:
            self._peers[other] = isinstance(other, CudaDevice) and self._enable_peer(other._ordinal)
        return self._peers[other]

    def _enable_peer(self, peer: int) -> bool:
        if not runtime.deviceCanAccessPeer(self._ordinal, peer):
            return False
        with self._current():
            try:
                runtime.deviceEnablePeerAccess(peer)
            except runtime.CUDARuntimeError as error:
                return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
        return True

    def copy_from(
        self, buffer: Buffer, other: Device, source: Buffer, nbytes: int, after: Sequence[Event]
    ) -> Event:
        with self._current():
            _follow(self._uploads, after)
            runtime.memcpyPeerAsync(
                buffer.ptr, self._ordinal, source.ptr, source.device_id, nbytes, self._uploads.ptr
            )
            return _record(self._uploads, timed=False)

    def order_after(self, events: Sequence[Event]) -> None:
        with self._current():
            _follow(self.stream, events)

    def mark(self) -> Event:
        with self._current():
            return _record(self.stream, timed=True)

    def wait(self, event: Event) -> None:
        with self._current():
            event.synchronize()

    def seconds_between(self, start: Event, end: Event) -> float:
        with self._current():
            return float(cupy.cuda.get_elapsed_time(start, end)) * 1e-3

    def is_array(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def read(self, array: DeviceArray) -> NDArray[Any]:
        with self._computing():
            values: NDArray[Any] = array.get()
        return values

    def write(self, array: DeviceArray, values: NDArray[Any]) -> None:
        with self._computing():
            if array.flags.c_contiguous:
                array.set(values)
            else:
                array[...] = cupy.asarray(values)
            self.stream.synchronize()

    def contiguous(self, array: DeviceArray) -> DeviceArray:
        with self._computing():
            return array if array.flags.c_contiguous else array.copy()

    def assign(self, array: DeviceArray, values: DeviceArray) -> None:
        with self._computing():
            array[...] = values


def _follow(stream: Any, events: Sequence[Event]) -> None:
    for event in events:
        stream.wait_event(event)


def _record(stream: Any, timed: bool) -> Event:
    event = cupy.cuda.Event(block=True, disable_timing=not timed)  # `block`: sleep, don't spin
    event.record(stream)
    return event


@cache
def devices() -> list[CudaDevice]:
    try:
        found = [CudaDevice(ordinal) for ordinal in range(runtime.getDeviceCount())]
        why = "CUDA reports no device"
    except RuntimeError as error:
        found, why = [], f"CUDA did not start ({error})"
    if found:
        return found
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        raise Unavailable(why, "Check that `nvidia-smi` works and that CuPy matches the driver")
    raise Unavailable(why, f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}, and `nvidia-smi`")


def adopt(array: Any) -> Adopted:
    """Take a CuPy array or, through DLPack, a tensor."""
    is_ours = isinstance(array, cupy.ndarray)
    home = devices()[array.device.id if is_ours else array.__dlpack_device__()[1]]
    if home.stream is None:
        home.open()
    if is_ours:
        with home._current():
            home.stream.wait_event(_record(cupy.cuda.get_current_stream(), timed=False))
    else:
        with home._computing():  # DLPack makes the current stream wait for the producer's
            array = cupy.from_dlpack(array)
    return Adopted(home, array, array.data.ptr)
