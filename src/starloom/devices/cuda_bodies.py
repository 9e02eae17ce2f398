"""Looks after what task bodies do with CuPy: the streams that they use, and their allocations."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import cupy
from cupy.cuda import runtime

from starloom.devices.base import Worker

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class _Thread(threading.local):
    streams: "_Streams | None" = None


_thread = _Thread()


def enter(ordinal: int, compute: Any, worker: Worker | None, undo: ExitStack) -> None:
    """The device must be current."""
    _watch_streams()
    runtime.setDevice(ordinal)
    undo.callback(cupy.cuda.get_current_stream().use)
    # Not `use()`: leaving any `with stream:` goes back to the stream of the enclosing `with`.
    undo.enter_context(compute)
    undo.callback(setattr, _thread, "streams", _thread.streams)
    _thread.streams = _Streams(ordinal, compute, worker)
    if worker is not None:
        undo.enter_context(_RoomMaker(ordinal, worker))


def finish(compute: Any) -> None:
    """If this thread runs bodies on that stream, make it cover all that the last one enqueued."""
    if (streams := _thread.streams) is not None and streams.compute is compute:
        streams.gather()


class _Streams:
    """Keeps a body's work in the order of its statements, whatever stream it is on.

    Only the compute stream waits for a task's inputs, and only its events mark a task's end. The
    driver itself keeps the null stream in order with it.
    """

    def __init__(self, ordinal: int, compute: Any, worker: Worker | None) -> None:
        self._ordinal, self.compute, self._worker = ordinal, compute, worker
        self._others: dict[int, Any] = {}

    def switched(self, before: Any, after: Any) -> None:
        if before is not after and runtime.getDevice() == self._ordinal:
            with _unwatched():
                _order(before, after)
                self._remember(after)

    def named(self, stream: Any, ptr: int) -> None:
        """Someone wants its handle, perhaps to launch a kernel without switching to it."""
        is_new = ptr and stream is not self.compute and ptr not in self._others
        if is_new and stream.device_id in (-1, self._ordinal):
            self.switched(cupy.cuda.get_current_stream(), stream)

    def _remember(self, stream: Any) -> None:
        if stream is not self.compute:
            self._others[stream.ptr] = stream
            if self._worker is not None:
                self._worker.needs_finishing(always=False)

    def gather(self) -> None:
        if runtime.getDevice() != self._ordinal:
            runtime.setDevice(self._ordinal)
            if self._worker is not None:  # nothing tells us when a body does this
                self._worker.needs_finishing(always=True)
        if self._others:
            others, self._others = self._others, {}
            with _unwatched():
                self.compute.use()
                for other in others.values():
                    _order(other, self.compute)


def _order(first: Any, second: Any) -> None:
    if not (first.is_capturing() or second.is_capturing()):  # a graph's work runs when launched
        second.wait_event(first.record(cupy.cuda.Event(disable_timing=True)))


@contextmanager
def _unwatched() -> Iterator[None]:
    streams, _thread.streams = _thread.streams, None
    try:
        yield
    finally:
        _thread.streams = streams


@cache
def _watch_streams() -> None:
    """CuPy has no hook for streams. On other threads, its classes do just what they did."""

    def watched(method: Callable[..., Any], switches: bool) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, thread: _Thread = _thread) -> Any:  # it also runs at exit
            if (streams := thread.streams) is None:
                return method(*args)
            before = cupy.cuda.get_current_stream() if switches else None
            with _unwatched():
                result = method(*args)
            if switches:
                streams.switched(before, cupy.cuda.get_current_stream())
            return result

        return call

    def get_ptr(stream: Any, thread: _Thread = _thread) -> int:
        ptr: int = stream.__dict__["ptr"]
        if (streams := thread.streams) is not None:
            streams.named(stream, ptr)
        return ptr

    def set_ptr(stream: Any, ptr: int) -> None:
        stream.__dict__["ptr"] = ptr

    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        for name in ("__enter__", "__exit__", "use"):
            setattr(kind, name, watched(getattr(kind, name), switches=True))
        if "ptr" in vars(cupy.cuda.Stream.null):
            kind.ptr = property(get_ptr, set_ptr)
    cupy.cuda.Stream.__del__ = watched(cupy.cuda.Stream.__del__, switches=False)


class _RoomMaker(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """When the driver refuses a pool's request, the pool asks again. This frees memory in between.

    The body never sees the failure, so nothing that it has done is done twice.
    """

    name = "starloom"

    def __init__(self, ordinal: int, worker: Worker) -> None:
        self._ordinal, self._worker = ordinal, worker

    def alloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int) -> None:
        if mem_ptr or runtime.getDevice() != self._ordinal or mem_size > runtime.memGetInfo()[1]:
            return
        cupy.get_default_memory_pool().free_all_blocks()
        while True:
            with suppress(MemoryError):
                runtime.free(malloc(mem_size))
                return
            # Free memory may be in pieces, so there can seem to be enough.
            lacking = max(mem_size - runtime.memGetInfo()[0], mem_size // 8)
            if not self._worker.make_room(lacking):
                return


def malloc(nbytes: int) -> int:
    """Straight from the driver, and not from CuPy's pool."""
    try:
        return int(runtime.malloc(nbytes))
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(str(error)) from error
