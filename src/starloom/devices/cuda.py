"""CUDA devices, through CuPy. A ROCm build of CuPy takes the same path."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from starloom.devices import cuda_bodies
from starloom.devices.base import (
    AFTER_FORK,
    Adopted,
    Buffer,
    Device,
    DeviceArray,
    Event,
    Rows,
    Unavailable,
    Worker,
)
from starloom.devices.cuda_context import Context, Resource

_PORTABLE = 1  # cudaHostRegisterPortable and cudaHostAllocPortable: pinned for every device
_NOT_INITIALIZED = 3
_NO_DEVICE = 100
_PEER_ACCESS_ALREADY_ENABLED = 704

_opening = threading.Lock()


class CudaDevice(Device):
    kind = "cuda"
    copies_need_pinning = True
    refused_dtypes = "gGSUMm"  # CuPy has no long doubles, strings or times
    runs_array_kernels = not runtime.is_hip  # AMD's GPUs run them through OpenCL

    def __init__(self, ordinal: int) -> None:
        # The driver applies CUDA_VISIBLE_DEVICES, with its UUID and MIG forms, to the ordinals.
        self._ordinal, self._context = ordinal, Context(ordinal)
        self._current = self._context.current
        self._peers: dict[Device, bool] = {}
        self.stream: Any = None
        properties = runtime.getDeviceProperties(ordinal)
        self.name = properties["name"].decode()
        self.largest_buffer = properties["totalGlobalMem"]
        self._longest_pitch = properties.get("memPitch", 2**31 - 1)
        self.details = {
            "uuid": self._context.uuid(),
            "pci_bus_id": runtime.deviceGetPCIBusId(ordinal),
            "memory_bytes": properties["totalGlobalMem"],
        }

    @contextmanager
    def _computing(self) -> Iterator[None]:
        cuda_bodies.finish(self.stream)
        with self._current():
            previous = cupy.cuda.get_current_stream()  # `with stream:` would forget a `use()`
            self.stream.use()
            try:
                yield
            finally:
                previous.use()

    def open(self) -> int:
        if self._context.inherited:
            raise RuntimeError(AFTER_FORK)
        with _opening:
            self._context.create()
            with self._current():
                if self.stream is None:
                    self._uploads = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
                    self._downloads = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
                    # In order with the null stream, which a body's other libraries use by default.
                    self.stream = cupy.cuda.Stream(non_blocking=False)
                cupy.get_default_memory_pool().free_all_blocks(self.stream)  # of earlier bodies
                return int(runtime.memGetInfo()[0])

    def enter_thread(self, worker: Worker | None = None) -> ExitStack:
        with ExitStack() as undo:
            undo.enter_context(self._current())
            cuda_bodies.enter(self._ordinal, self.stream, worker, undo)
            return undo.pop_all()

    def queue_for_arrays(self) -> Any:
        from starloom.devices.kernels.cuda_queue import CudaQueue

        return CudaQueue(self.name, self._context)

    def finish_body(self) -> None:
        cuda_bodies.finish(self.stream)

    def allocate(self, nbytes: int) -> Buffer:
        with self._current():
            try:
                ptr = cuda_bodies.malloc(nbytes)
            except MemoryError:
                cupy.get_default_memory_pool().free_all_blocks()  # what bodies left cached
                ptr = cuda_bodies.malloc(nbytes)
        owner = Resource(self._context, ptr, runtime.free)
        memory = cupy.cuda.UnownedMemory(ptr, nbytes, owner, self._ordinal)
        return cupy.cuda.MemoryPointer(memory, 0)

    def array(
        self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> DeviceArray:
        with self._current():
            return cupy.ndarray(shape, dtype, buffer)

    def pinned_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        with self._current():
            owner = Resource(self._context, runtime.hostAlloc(nbytes, _PORTABLE), runtime.freeHost)
        memory: Any = (ctypes.c_uint8 * nbytes).from_address(owner.ptr)
        memory.owner = owner
        return np.frombuffer(memory, np.uint8)

    def pin(self, address: int, nbytes: int) -> bool:
        with self._current():
            try:
                runtime.hostRegister(address, nbytes, _PORTABLE)
            except runtime.CUDARuntimeError:  # over the limit, or pinned by someone else
                return False
        return True

    def unpin(self, address: int) -> None:
        if not self._context.inherited:
            with suppress(RuntimeError), self._current():  # it fails after a kernel's fault
                runtime.hostUnregister(address)

    def upload(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        ends = buffer.ptr, rows.width, rows.memory.ctypes.data, rows.pitch
        return self._copy(self._uploads, ends, rows, runtime.memcpyHostToDevice, after)

    def download(self, buffer: Buffer, rows: Rows, after: Sequence[Event]) -> Event:
        ends = rows.memory.ctypes.data, rows.pitch, buffer.ptr, rows.width
        return self._copy(self._downloads, ends, rows, runtime.memcpyDeviceToHost, after)

    def _copy(
        self, stream: int, ends: tuple[int, ...], rows: Rows, direction: int, after: Sequence[Event]
    ) -> Event:
        with self._current():
            _follow(stream, after)
            if rows.height > 1 and rows.pitch <= self._longest_pitch:
                runtime.memcpy2DAsync(*ends, rows.width, rows.height, direction, stream)
            else:
                target, target_pitch, source, source_pitch = ends
                for row in range(rows.height):
                    places = target + row * target_pitch, source + row * source_pitch
                    runtime.memcpyAsync(*places, rows.width, direction, stream)
            return self._record(stream, timed=False)

    def shares_events_with(self, other: Device) -> bool:
        return isinstance(other, CudaDevice)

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
                buffer.ptr, self._ordinal, source.ptr, source.device_id, nbytes, self._uploads
            )
            return self._record(self._uploads, timed=False)

    def order_after(self, events: Sequence[Event]) -> None:
        with self._current():
            _follow(self.stream.ptr, events)

    def mark(self) -> Event:
        with self._current():
            return self._record(self.stream.ptr, timed=True)

    def _record(self, stream: int, timed: bool) -> Event:
        flags = runtime.eventBlockingSync  # a wait sleeps, and does not spin
        flags |= 0 if timed else runtime.eventDisableTiming
        event = Resource(self._context, runtime.eventCreateWithFlags(flags), runtime.eventDestroy)
        runtime.eventRecord(event.ptr, stream)
        return event

    def wait(self, event: Event) -> None:
        with self._current():
            runtime.eventSynchronize(event.ptr)

    def seconds_between(self, start: Event, end: Event) -> float:
        with self._current():
            return float(runtime.eventElapsedTime(start.ptr, end.ptr)) * 1e-3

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


def _follow(stream: int, events: Sequence[Event]) -> None:
    for event in events:
        runtime.streamWaitEvent(stream, event.ptr)


@cache
def devices() -> list[CudaDevice]:
    why, is_fault = "CUDA reports no device", False
    remedy = "Check that `nvidia-smi` works and that CuPy matches the driver"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        remedy = f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}, and `nvidia-smi`"
    try:
        if found := [CudaDevice(ordinal) for ordinal in range(runtime.getDeviceCount())]:
            return found
    except RuntimeError as error:
        why, status = f"CUDA did not start ({error})", getattr(error, "status", None)
        is_fault = status != _NO_DEVICE and _has_driver()
        if status == _NOT_INITIALIZED:
            remedy = f"Perhaps {AFTER_FORK}"
    raise Unavailable(why, remedy, is_fault)


def _has_driver() -> bool:
    try:
        return bool(runtime.driverGetVersion())
    except RuntimeError:
        return True


def adopt(array: Any) -> Adopted:
    """Take a CuPy array or, through DLPack, a tensor."""
    is_ours = isinstance(array, cupy.ndarray)
    home = devices()[array.device.id if is_ours else array.__dlpack_device__()[1]]
    if home.stream is None:
        home.open()
    if is_ours:
        with home._current():
            produced = home._record(cupy.cuda.get_current_stream().ptr, timed=False)
            _follow(home.stream.ptr, [produced])
    else:
        with home._computing():  # DLPack makes the current stream wait for the producer's
            array = cupy.from_dlpack(array)
    return Adopted(home, array, array.data.ptr)
