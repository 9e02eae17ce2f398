"""What a library routine, such as those of `sl.linalg`, needs from the runtime."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.foreign import Resident, adopt
from starloom.data.modes import MODES
from starloom.data.owned import Data, array_of
from starloom.errors import DeadlockError, DependencyError
from starloom.runtime.extension import Run
from starloom.runtime.local import LocalOperations
from starloom.signals import interruptible, shielded, shielded_contextmanager


class Routine:
    """One call of a routine that takes ordinary arrays and returns finished ones."""

    def __init__(self, run: Run | None) -> None:
        self._run = run  # None if calls run inline
        self.cpus = run.cpus if run else 1
        self.inputs: list[np.ndarray] = []

    def can_run(self, task_name: str) -> bool:
        return self._run is None or self._run.costs.can_run_on_cpu(task_name)

    def capacity_of(self, kind: str) -> int:
        """The bytes that every active device of a kind can hold; 0 if there is none."""
        devices = self._run.setup.devices if self._run else []
        return min((device.capacity for device in devices if device.kind == kind), default=0)

    @interruptible
    def take(self, operand: object) -> np.ndarray:
        """The array itself, without reading it: tasks may still be writing it."""
        if isinstance(operand, _core.Future):
            return self.take(operand.result())
        if isinstance(operand, np.ma.MaskedArray):
            raise TypeError("a masked array can't be used here; fill it first")
        if type(operand) is _core.arrays.Array:
            operand = np.asarray(operand)
        array = array_of(operand) if isinstance(operand, Data) else adopt(operand)
        if isinstance(array, Resident):
            raise TypeError("this takes arrays in host memory, and moves their tiles itself")
        if array is None and self._run and not isinstance(operand, np.ndarray):
            with self._run.operations.acquire(operand, MODES["In"]) as settled:
                array = np.array(settled)
        self.inputs.append(np.asarray(operand if array is None else array))
        return operand if isinstance(operand, np.ndarray) else self.inputs[-1]

    @interruptible
    def finish(self, written: object, can_fail: Iterable[_core.Future[Any]] = ()) -> None:
        """Wait for these arrays alone, and raise only the failures that concern them."""
        if self._run is None:
            return
        local = LocalOperations(self._run)
        try:
            local.wait_for(written, MODES["InOut"])
        except DependencyError:
            local.wait_for(written, MODES["Out"])
            for future in can_fail:
                error = future.exception()
                if error is not None and not isinstance(error, DependencyError):
                    raise error from None
            raise
        finally:
            self.return_inputs()

    @shielded
    def return_inputs(self) -> None:
        """The program may change them from now on."""
        if self._run and not self._run.session.closed:
            LocalOperations(self._run).hand_back(self.inputs, written=False)


@shielded_contextmanager
def routine_in(run: Run | None) -> Iterator[Routine]:
    """Ctrl-C between two of its waits does what it would have done in one."""
    call = Routine(run)
    try:
        yield call
    except KeyboardInterrupt:
        if run and not (run.is_distributed or run.session.interrupted_twice or run.session.closed):
            run.session.cancel_unstarted()
            with suppress(DeadlockError):  # what the caller's own `acquire` blocks is not running
                interruptible(run.session.drain)()
            call.return_inputs()
        raise
