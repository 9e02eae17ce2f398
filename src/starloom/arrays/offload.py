"""What native/python/arrays calls to compile and launch kernels on a device."""

import atexit
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from starloom._core import arrays as native
from starloom.arrays.device_costs import KernelCosts, Recalled, store_of
from starloom.arrays.device_times import Label, Timeline, kernel_name, notes
from starloom.devices import discovery
from starloom.devices.base import Buffer, Device, Event
from starloom.devices.cpu import usable_cores
from starloom.devices.kernels import source
from starloom.devices.kernels.cache import KernelCache
from starloom.devices.kernels.description import Description, Unsupported
from starloom.devices.kernels.queue import Kernel, Queue
from starloom.devices.registry import back_ends
from starloom.memory.extension import DeviceMemory
from starloom.models import Store, StoreWarning
from starloom.runtime.extension import Run
from starloom.runtime.options import default_calibration
from starloom.runtime.stats import Stats
from starloom.signals import shielded
from starloom.termination import before_sigterm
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
    submitted_ns: int


class _Compiled(list[Kernel | None]):
    """It gets the kernel later, or None if the CPUs must do without it."""

    def __init__(self) -> None:
        self.pending = threading.Lock()
        self.pending.acquire()

    def wait(self, seconds: float) -> None:
        if not background.is_stopped and self.pending.acquire(timeout=seconds):
            self.pending.release()


class _Totals(NamedTuple):
    launches: int
    uploaded: int
    downloaded: int
    busy_s: float


class Driver:
    """One thread at a time calls it, and no signal's handler comes between."""

    def __init__(self, device: Device, queue: Queue, run: Run | None, is_forced: bool) -> None:
        self._device, self._queue, self._run, self._is_forced = device, queue, run, is_forced
        self._cache = KernelCache(Store().home / "kernels")
        calibrate = (run.options.calibrate or "auto") if run else default_calibration()
        self._costs = KernelCosts(device, store_of(run), calibrate)
        self._timeline = Timeline(device, queue)
        self._timed: list[_Timed] = []
        self._paced: tuple[Event, int] | None = None  # and how many of `_timed` came before it
        self._has_warned, self._process = False, os.getpid()
        self._span_ns = [0, 0]  # from the first launch to the end of the latest wait
        self._final: _Totals | None = None
        self.trace_in = self._timeline.trace_in

    @shielded
    def open(self, capacity: int) -> None:
        largest, link = self._device.largest_buffer, self._costs.link_bytes_per_s
        if not native.open_device(self, capacity, largest, link, self._is_forced):
            return
        _on_close.callback(before_sigterm(self._save))
        _on_close.callback(self._save)
        if self._run and (memory := self._run.find(DeviceMemory)):
            memory.array_queues.append(self._amend)

    def close(self) -> None:
        self._final, self._run = self._totals(), None
        _on_close.close()

    def _save(self) -> None:
        if os.getpid() == self._process:
            with suppress(StoreWarning):  # under `-W error`
                self._costs.save(self._is_forced)

    def _totals(self) -> _Totals:
        return self._final or _Totals(*native.device_counts(), native.device_busy_s())

    def _amend(self, stats: Stats) -> Stats:
        kind, (launches, uploaded, downloaded, busy_s) = self._device.kind, self._totals()
        return replace(
            stats,
            makespan_s=max(stats.makespan_s, (self._span_ns[1] - self._span_ns[0]) / 1e9),
            tasks_by_device=stats.tasks_by_device | {kind: stats.tasks_by_device[kind] + launches},
            bytes_moved=stats.bytes_moved + uploaded + downloaded,
            device_time_s=stats.device_time_s | {kind: stats.device_time_s[kind] + busy_s},
        )

    def recall(
        self, structure: int, elements: int, in_tile: int, code: CodeType | None, instruction: int
    ) -> Recalled:
        name = kernel_name(code, instruction)
        return self._costs.recall(name, f"{structure:016x}", elements, in_tile)

    def compile(self, fields: tuple[Any, ...]) -> _Compiled:
        def make() -> Kernel:
            description = Description.of(fields)
            return self._once(
                description, lambda: self._build(source.generate(description, self._queue.target))
            )

        return self._start_making(make)

    def compile_product(self, item_size: int) -> _Compiled:
        make = partial(self._queue.product, item_size, self._build)
        return self._start_making(partial(self._once, item_size, make))

    def _build(self, text: str) -> Kernel:
        return self._cache.kernel(self._queue, text)

    def _once(self, what: object, make: Callable[[], Kernel]) -> Kernel:
        if (key := (self._queue, what)) not in _kernels:
            _kernels[key] = make()
        return _kernels[key]

    def _start_making(self, make: Callable[[], Kernel]) -> _Compiled:
        result = _Compiled()

        def job() -> None:
            kernel = None
            try:
                kernel = make()
            except Unsupported as what:
                notes.add(
                    f"The device has no form of {what}, so kernels with that ran on the CPUs."
                )
            except Exception as error:  # each library has its own kinds
                self.failed("compile", error)
            finally:
                result.append(kernel)
                result.pending.release()

        job() if self._is_forced else background.add(job)
        return result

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
        now = time.monotonic_ns()
        if not self._span_ns[0]:  # the first launch is always timed
            self._span_ns = [now, now]
        start = end = self._queue.mark()
        self._queue.launch(kernel, groups, words, buffers)
        with suppress(Exception):  # it has started, so a failure is for the next wait to report
            end = self._queue.mark()
        self._timed.append(_Timed(start, end, label, now))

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
        began = time.monotonic_ns()
        self._queue.wait(event)
        self._span_ns[1] = time.monotonic_ns()
        over, self._timed = self._timed[:count], self._timed[count:]
        labelled = [(start, end, label, at) for start, end, label, at in over if label]
        self._timeline.add(labelled, event, began, self._span_ns[1])
        return [self._queue.seconds_between(each.start, each.end) for each in over]


background = _Background()
_queues: dict[Device, Queue] = {}
_kernels: dict[tuple[Queue, object], Kernel] = {}  # they outlast a runtime
_opening = threading.RLock()
_on_close = ExitStack()  # of the open driver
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
        _start(None, find, is_forced)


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


def _start(run: Run | None, find: Callable[[], Device | None], is_forced: bool) -> None:
    global _wanted
    wish = run or object()

    def open_it() -> None:
        if (device := find()) is None or background.is_stopped:
            return
        with _opening:
            capacity = int(_SHARE * device.open())
            if device not in _queues:
                _queues[device] = device.queue_for_arrays()
        driver = Driver(device, _queues[device], run, is_forced)
        if _wanted is wish:
            driver.open(capacity)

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


atexit.register(_on_close.close)
atexit.register(background.stop)
# A forked child can't use the driver.
os.register_at_fork(
    before=partial(native.fetch_from_device, False), after_in_child=background.abandon
)
