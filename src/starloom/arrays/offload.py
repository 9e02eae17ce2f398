"""What native/python/arrays/device.cpp calls to compile and launch kernels on a device."""

import atexit
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from starloom._core import arrays as native
from starloom.arrays.device_times import Label, Timeline, notes
from starloom.devices import discovery
from starloom.devices.base import Buffer, Device, Event
from starloom.devices.cpu import usable_cores
from starloom.devices.kernels import source
from starloom.devices.kernels.cache import KernelCache
from starloom.devices.kernels.description import Description, Unsupported
from starloom.devices.kernels.queue import Kernel, Queue
from starloom.devices.registry import back_ends
from starloom.models import Store
from starloom.runtime.extension import Run
from starloom.signals import shielded
from starloom.threads import start_daemon

_SHARE = 0.85  # of the device's free memory
_CORES_PER_COMPILER, _MOST_COMPILERS = 4, 4


class _Background:
    """Threads that last only while there is work."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._most = min(max(usable_cores() // _CORES_PER_COMPILER, 1), _MOST_COMPILERS)

    @shielded
    def add(self, job: Callable[[], None]) -> None:
        if self.is_stopped:
            return
        with self._lock, suppress(RuntimeError):  # no thread can start at exit
            self._jobs.append(job)
            if len(self._threads) < self._most:
                self._threads.add(start_daemon("compiler", self._work))

    def _work(self) -> None:
        while True:
            with self._lock:
                if self.is_stopped or not self._jobs:
                    return self._threads.discard(threading.current_thread())
                job = self._jobs.popleft()
            job()

    def join(self) -> None:
        for thread in self._threads.copy():
            thread.join()

    def stop(self) -> None:
        """A compiler that is still running would crash when its library is unloaded."""
        self.is_stopped = True
        self.join()

    def abandon(self) -> None:
        self.is_stopped, self._threads = True, set()


class _Timed(NamedTuple):
    start: Event
    end: Event
    label: Label | None


class Driver:
    """One thread at a time calls it, and no signal's handler comes between."""

    def __init__(self, device: Device, queue: Queue, is_forced: bool) -> None:
        self._device, self._queue, self._is_forced = device, queue, is_forced
        self._cache = KernelCache(Store().home / "kernels")
        self._timeline = Timeline(device, queue)
        self._timed: list[_Timed] = []
        self._paced: tuple[Event, int] | None = None  # and how many of `_timed` came before it
        self._has_warned = False
        self.trace_in = self._timeline.trace_in

    def compile(self, fields: tuple[Any, ...]) -> list[Kernel | None]:
        """The list gets the kernel later, or None if the CPUs must do without it."""
        result: list[Kernel | None] = []

        def job() -> None:
            result.append(self._kernel(Description.of(fields)))

        job() if self._is_forced else background.add(job)
        return result

    def _kernel(self, description: Description) -> Kernel | None:
        try:
            key = self._queue, description
            if key not in _kernels:
                text = source.generate(description, self._queue.target)
                _kernels[key] = self._cache.kernel(self._queue, text)
            return _kernels[key]
        except Unsupported as what:
            notes.add(f"The device has no form of {what}, so kernels with that ran on the CPUs.")
        except Exception as error:  # each library has its own kinds
            self.failed("compile", error)
        return None

    def failed(self, action: str, error: Exception) -> str:
        why = f"{self._device.name} failed to {action}: {str(error).strip():.300}"
        if not self._has_warned:
            self._has_warned = True
            _warn(f"{why}. The CPUs take over")
        return why

    def allocate(self, nbytes: int) -> tuple[Buffer, int] | None:
        try:
            return self._queue.allocate(nbytes)
        except MemoryError:
            return None

    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        with self._timeline.transfer(nbytes, is_upload=True):
            self._queue.upload(buffer, offset, address, nbytes)

    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None:
        with self._timeline.transfer(nbytes, is_upload=False):
            self._queue.download(buffer, offset, address, nbytes)

    def launch(
        self,
        kernel: Kernel,
        groups: int,
        words: bytes,
        buffers: Sequence[Buffer],
        is_timed: bool,
        label: Label | None,
    ) -> None:
        if not is_timed:
            return self._queue.launch(kernel, groups, words, buffers)
        start = end = self._queue.mark()
        self._queue.launch(kernel, groups, words, buffers)
        with suppress(Exception):  # it has started, so a failure is for the next wait to report
            end = self._queue.mark()
        self._timed.append(_Timed(start, end, label))

    def pace(self) -> list[float]:
        """Waits for the launches before the previous call. Gives the seconds of the timed ones."""
        previous, event = self._paced, self._queue.mark()
        seconds = self._collect(*previous) if previous else []
        self._paced = event, len(self._timed)
        return seconds

    def finish(self) -> list[float]:
        self._paced = None
        return self._collect(self._queue.mark(), len(self._timed))

    def _collect(self, event: Event, count: int) -> list[float]:
        self._queue.wait(event)
        over, self._timed = self._timed[:count], self._timed[count:]
        self._timeline.add([(start, end, label) for start, end, label in over if label], event)
        return [self._queue.seconds_between(start, end) for start, end, _ in over]


background = _Background()
_queues: dict[Device, Queue] = {}
_kernels: dict[tuple[Queue, Description], Kernel] = {}  # they outlast a runtime
_opening = threading.RLock()
_wanted: object = None  # stands for the latest wish for a device, or is the run that has it


def open_default(kinds: Sequence[str], is_asked: bool, is_forced: bool) -> None:
    """Unless `is_asked`, a device that is only the host's own cores does not count."""

    def find() -> Device | None:
        for kind in kinds:
            if is_asked:
                return discovery.find(kind)[0]
            if back_ends()[kind].may_have_devices() and discovery.exists(kind):
                for device in discovery.find(kind):
                    if not device.is_cpu and device.runs_array_kernels:
                        return device
        return None

    if _wanted is None:
        _start(object(), find, is_forced)


def open_for(run: Run, device: Device, is_forced: bool) -> None:
    if _wanted is not run:
        close()
        run.on_stop.callback(close)
        _start(run, lambda: device if device.runs_array_kernels else None, is_forced)


def close() -> None:
    """Brings all arrays back, and frees the device's memory. It is opened again when needed."""
    global _wanted
    _wanted = None
    native.close_device()


def _start(wish: object, find: Callable[[], Device | None], is_forced: bool) -> None:
    global _wanted

    def open_it() -> None:
        if (device := find()) is None or background.is_stopped:
            return
        with _opening:
            capacity = int(_SHARE * device.open())
            if device not in _queues:
                _queues[device] = device.queue_for_arrays()
        driver = Driver(device, _queues[device], is_forced)
        if _wanted is wish:
            native.open_device(driver, capacity, device.largest_buffer, is_forced)

    def try_to_open() -> None:
        try:
            open_it()
        except Exception as error:
            _warn(f"array operations can't use a device: {error}. They stay on the CPUs")

    _wanted = wish
    try:
        open_it() if is_forced else background.add(try_to_open)
    except BaseException:
        _wanted = None
        raise


def _warn(text: str) -> None:
    notes.add(f"{text}.")
    try:
        warnings.warn(f"{text}.", RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # under `-W error`; losing the device must not lose the run
        print(f"RuntimeWarning: {text}.", file=sys.stderr)


atexit.register(background.stop)
# A forked child can't use the driver.
os.register_at_fork(
    before=partial(native.fetch_from_device, False), after_in_child=background.abandon
)
