"""What a library routine, such as those of `sl.linalg`, needs from the runtime."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.devices.cpu import affinity
from starloom.runtime import _core
from starloom.runtime.data import Data
from starloom.runtime.errors import DeadlockError, DependencyError
from starloom.runtime.foreign import Resident, adopt
from starloom.runtime.modes import MODES
from starloom.runtime.runtime import Runtime, open_runtimes
from starloom.runtime.shelf import shelf
from starloom.signals import interruptible, shielded, shielded_contextmanager


class Routine:
    """One call of a routine that takes ordinary arrays and returns finished ones."""

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime  # None inside a task, where everything runs inline
        self.inputs: list[NDArray[Any]] = []

    @property
    def cpus(self) -> int:
        return self._runtime.cpus if self._runtime else 1

    def can_run(self, task_name: str) -> bool:
        """False only in a simulation whose CPUs have no cost for that task."""
        machine = self._runtime._machine if self._runtime else None
        return machine is None or machine.has_cost(task_name, 0)

    def capacity_of(self, kind: str) -> int:
        """The bytes that every active device of a kind can hold; 0 if there is none."""
        parts = self._runtime._parts if self._runtime else None
        devices = parts.setup.devices if parts else []
        return min((device.capacity for device in devices if device.kind == kind), default=0)

    @interruptible
    def take(self, operand: object) -> NDArray[Any]:
        """The array itself, without reading it: tasks may still be writing it."""
        if isinstance(operand, _core.Future):
            return self.take(operand.result())
        if isinstance(operand, np.ma.MaskedArray):
            raise TypeError("a masked array can't be used here; fill it first")
        array = operand._written_array() if isinstance(operand, Data) else adopt(operand)
        if isinstance(array, Resident):
            raise TypeError("this takes arrays in host memory, and moves their tiles itself")
        if array is None and self._runtime and not isinstance(operand, np.ndarray):
            with self._runtime.acquire(operand, MODES["In"]) as settled:
                array = np.array(settled)
        self.inputs.append(np.asarray(operand if array is None else array))
        return self.inputs[-1]

    @interruptible
    def finish(self, written: object, can_fail: Iterable[_core.Future[Any]] = ()) -> None:
        """Wait for these arrays alone, and raise only the failures that concern them."""
        runtime = self._runtime
        if runtime is None:
            return
        try:
            runtime._hand_back(written, MODES["InOut"])
        except DependencyError:
            runtime._hand_back(written, MODES["Out"])
            for future in can_fail:
                error = future.exception()
                if error is not None and not isinstance(error, DependencyError):
                    raise error from None
            raise
        finally:
            self._release_inputs(runtime)

    def stop(self, runtime: Runtime, session: _core.Session) -> None:
        """For Ctrl-C between two waits: it does what it would have done in one."""
        if not (runtime._cluster or session.interrupted_twice or session.closed):
            session.cancel_unstarted()
            with suppress(DeadlockError):  # what the caller's own `acquire` blocks is not running
                interruptible(session.drain)()
            self._release_inputs(runtime)

    @shielded
    def _release_inputs(self, runtime: Runtime) -> None:
        """The caller may change them now."""
        if runtime._offload:
            runtime._offload.forget_clean(self.inputs)
        if runtime._checker:
            runtime._checker.release(self.inputs)


def active_runtime() -> Runtime | None:
    """Where this thread's calls go; None inside a task."""
    session = _core.active_session()
    return None if session is None else open_runtimes.get(session)


@shielded_contextmanager
def private_runtime(**options: Any) -> Iterator[Runtime]:
    """Not shared: another thread's calls expect to run inline, and would never be waited for."""
    with ExitStack() as stack:
        yield stack.push(Runtime(**options)._start(shared=False))


@shielded_contextmanager
def cpu_runtime(cpus: int | None) -> Iterator[Runtime]:
    """A private one with no devices. Opening takes milliseconds, so it then rests on the shelf."""
    runtime = Runtime(cpus, cuda=0, opencl=0)
    options = runtime._options
    traits = options, runtime.cpus, affinity()  # workers have the affinity of their opener
    with ExitStack() as closing:
        runtime = closing.push(_resume(traits) or runtime._start(shared=False))
        yield runtime
        if runtime._parts and not (options.trace or options.sample_log or options.check):
            interruptible(runtime.wait)()
            runtime._parts.rest()
            closing.pop_all()
            shelf.keep("runtime", (traits, runtime), lambda kept: kept[1].close())


def _resume(traits: object) -> Runtime | None:
    kept: tuple[object, Runtime] | None = shelf.take("runtime")
    if kept is None:
        return None
    kept_traits, runtime = kept
    if kept_traits != traits or runtime._parts is None or runtime._parts.session.closed:
        runtime.close()
        return None
    runtime._parts.resume()
    return runtime


@shielded_contextmanager
def routine() -> Iterator[Routine]:
    """Use the active runtime, or else one for this thread and block alone."""
    if _core.in_task():
        yield Routine(None)
    elif (session := _core.active_session()) is not None:
        runtime = open_runtimes[session]
        try:
            yield (call := Routine(runtime))
        except KeyboardInterrupt:
            call.stop(runtime, session)
            raise
    else:
        with private_runtime() as runtime:
            yield Routine(runtime)
