"""Runs one implementation over and over, on private copies of a call's arguments."""

import copy
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom import _core
from starloom.data.arguments.wrappers import Opaque
from starloom.data.foreign import adopt
from starloom.data.modes import MODES
from starloom.data.owned import Data
from starloom.devices import cpu
from starloom.devices.base import Device
from starloom.runtime.extension import Run
from starloom.runtime.local import LocalOperations
from starloom.signals import interruptible, shielded
from starloom.tasks.decorator import task
from starloom.tasks.native_body import NativeBody
from starloom.tasks.task import Task

_COPIES_BYTES = 2 << 30  # for all CPU workers together; beyond it, fewer of them take part
_LAUNCHES_S = 0.02  # of a device's work between two waits for it


class Batch:
    """What a body updates is reset before each run: a factorisation can't take its own output.

    `number` is the implementation's among the task's, and `device` is None for the CPUs.
    """

    def __init__(
        self,
        owner: Task[Any],
        number: int,
        device: Device | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Run,
    ) -> None:
        self._device = device
        self._acquire, self._name = LocalOperations(run).acquire, owner.name
        self._submit = run.session.submit_here  # not to other ranks
        self._body: Any = _core.functions_of(owner)[number]
        if isinstance(self._body, NativeBody):  # inside a task, this call runs at once
            self._body = task(
                self._body, name=owner.name, modes=owner.definition.planner.modes_by_position()
            )
        plan, given = owner.definition.planner(len(args), tuple(kwargs)), [*args, *kwargs.values()]
        self._keywords = plan.outline.keywords
        self._modes = [slot.mode for slot in plan.slots]
        self._written_bytes, self.restores = 0, any(map(_updates, self._modes))
        self._values = [
            _core.replace_arrays(
                given[slot.source] if slot.source >= 0 else slot.default,
                partial(self._snapshot, mode=slot.mode),
            )
            for slot in plan.slots
        ]
        room = max(1, _COPIES_BYTES // max(self._written_bytes, 1))
        self._worker_count = 1 if device else min(run.cpus, room)
        self.fills_the_device = device is not None or self._worker_count == cpu.usable_cores()
        self._arguments: list[_Arguments] = []

    def _snapshot(self, value: Any, mode: object) -> Any:
        if isinstance(value, Data) and mode is MODES["Out"]:
            value = np.empty(value.shape, value.dtype)
        elif isinstance(value, np.ndarray | Data | _core.Future):
            with self._acquire(value, MODES["In"]) as current:
                value = np.array(current) if isinstance(current, np.ndarray) else current
                if not isinstance(value, np.ndarray):
                    return _core.replace_arrays(value, partial(self._snapshot, mode=mode))
        elif adopt(value) is not None:
            raise TypeError(f"to calibrate {self._name}(), give it NumPy arrays, not {type(value)}")
        if _writes(mode):
            self._written_bytes += value.nbytes if isinstance(value, np.ndarray) else 0
        return value

    @shielded
    def run(self, seconds: float, only_restore: bool = False) -> int:
        """Each worker runs at least once. Returns the number of runs."""
        while len(self._arguments) < self._worker_count:
            self._arguments.append(_Arguments(self._values, self._modes, self._device))
        until_s, stopped = time.monotonic() + seconds, threading.Event()
        ended = SimpleQueue[None]()  # Ctrl-C in an event's wait can leave its lock held

        def loop(own: _Arguments) -> int:
            try:
                return self._loop(own, until_s, stopped, only_restore)
            finally:
                stopped.set()
                ended.put(None)

        with ExitStack() as stack:
            futures: list[Any]
            if self._device is None:
                on_worker = task(loop, name="calibrate_energy")
                _core.make_internal(on_worker)
                futures = [self._submit(on_worker, (own,)) for own in self._arguments]
            else:
                thread = stack.enter_context(ThreadPoolExecutor(1))
                futures = [thread.submit(loop, self._arguments[0])]
            stack.callback(stopped.set)
            with suppress(Empty):  # in a future's wait, Ctrl-C would let the loops run to their end
                interruptible(ended.get)(timeout=seconds)
            for future in futures:
                future.exception()  # so that the runtime does not raise any of them again
        return sum(future.result() for future in futures)

    def _loop(
        self, own: "_Arguments", until_s: float, stopped: threading.Event, only_restore: bool
    ) -> int:
        if self._device is not None:
            self._device.enter_thread()
        count, stride = 0, 1
        first_keyword = len(own.values) - len(self._keywords)
        while not count or (time.monotonic() < until_s and not stopped.is_set()):
            started_s = time.monotonic()
            for _ in range(stride):
                values = own.restore()
                if not only_restore:
                    named = dict(zip(self._keywords, values[first_keyword:], strict=True))
                    self._body(*values[:first_keyword], **named)
            count += stride
            if self._device is not None:
                self._device.wait(self._device.mark())
                stride *= 2 if time.monotonic() - started_s < _LAUNCHES_S else 1
        return count


class _Arguments:
    """One worker's arguments."""

    def __init__(self, values: list[Any], modes: Sequence[object], device: Device | None) -> None:
        self._device = device
        self._resets: list[Callable[[], object]] = []
        self._objects: list[int] = []  # arguments that are copied anew for each run
        self._originals = values
        if device is not None:
            device.open()
        self.values: list[Any] = []
        for index, (value, mode) in enumerate(zip(values, modes, strict=True)):
            # A body may update a container itself, and not only the arrays in it.
            if device is None and _updates(mode) and not isinstance(value, np.ndarray):
                self._objects.append(index)
                self.values.append(None)
            else:
                own = copy.deepcopy(value) if _writes(mode) else value
                self.values.append(_core.replace_arrays(own, partial(self._place, mode=mode)))

    def _place(self, value: Any, mode: object) -> Any:
        if not isinstance(value, np.ndarray):
            return _unmarked(value)
        resets = _updates(mode)
        if (device := self._device) is None:
            if not _writes(mode):
                value.flags.writeable = False
                return value
            own = np.array(value)
            if resets:
                self._resets.append(lambda: np.copyto(own, value))
            return own
        buffer, array = _upload(device, value)
        if resets and value.nbytes:
            source, nbytes = _upload(device, value)[0], value.nbytes

            def reset() -> None:
                copied = device.copy_from(buffer, device, source, nbytes, [device.mark()])
                device.order_after([copied])

            self._resets.append(reset)
        return array

    def restore(self) -> list[Any]:
        for reset in self._resets:
            reset()
        for index in self._objects:
            self.values[index] = _core.replace_arrays(
                copy.deepcopy(self._originals[index]), _unmarked
            )
        return self.values


def _upload(device: Device, values: NDArray[Any]) -> tuple[Any, Any]:
    buffer = device.allocate(values.nbytes) if values.nbytes else None
    array = device.array(buffer, values.shape, values.dtype)
    if buffer is not None:
        device.write(array, np.asarray(values, order="C"))
    return buffer, array


def _unmarked(value: object) -> object:
    return value.value if isinstance(value, Opaque) else value


def _writes(mode: object) -> bool:
    return mode is not None and mode is not MODES["In"]


def _updates(mode: object) -> bool:
    return _writes(mode) and mode is not MODES["Out"]
