"""The program's operations within one process, which extensions wrap or build on."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from starloom.data.foreign import Resident, adopt
from starloom.data.modes import MODES, Mode
from starloom.data.tiled import TiledArray
from starloom.errors import DataLostError
from starloom.runtime.extension import Run
from starloom.runtime.failures import first_of, raise_unseen_failure, report_unseen_failures
from starloom.runtime.registry import open_runs
from starloom.signals import interruptible, shielded, shielded_contextmanager

Substitutes = dict[int, Any] | None  # see `_core.Session`


class LocalOperations:
    def __init__(self, run: Run) -> None:
        self._run, self._session = run, run.session

    def wait(self, data: tuple[object, ...]) -> None:
        self.settle(data)
        raise_unseen_failure(self._session)

    def settle(self, data: tuple[object, ...], substitutes: Substitutes = None) -> None:
        """`wait`, but the tasks' failures stay unseen."""
        try:
            if data:
                self.wait_for(data, MODES["Out"], substitutes)
                self._session.wait_for_callbacks()
            else:
                self._drain()
                self._session.hand_back()
                self.hand_back(None)
        except DataLostError as loss:
            raise first_of(self._session.take_failure(), loss)  # noqa: B904

    def wait_for(self, data: object, mode: Mode, substitutes: Substitutes = None) -> None:
        """Wait as a task would, and hand the data back. Bad data raises, but Out makes it good."""
        held = self._session.hold(data, mode, "the result", checked=False, substitutes=substitutes)
        try:
            self.hand_back(held.arrays)
        finally:
            held.release()

    def hand_back(self, arrays: Sequence[Any] | None, written: bool = True) -> None:
        for extension in reversed(self._run.extensions):
            extension.hand_back(arrays, written)

    def drain(self) -> None:
        self._drain()
        raise_unseen_failure(self._session)

    def _drain(self) -> None:
        self._session.drain()
        if not self._session.closed:  # a runtime may stay open for days
            self._run.costs.save(last=False)

    @shielded_contextmanager
    def acquire(self, data: object, mode: Mode, substitutes: Substitutes = None) -> Iterator[Any]:
        held = interruptible(self._session.hold)(
            data, mode, "acquire()", checked=True, substitutes=substitutes
        )
        with ExitStack() as stack:
            stack.callback(held.release)
            for array in held.arrays:
                if isinstance(array, Resident):  # waiting tasks must follow what the block enqueued
                    stack.callback(adopt, array.original)
            for extension in self._run.extensions:
                stack.enter_context(extension.hold(held, mode))
            yield held.value

    def gather(self, data: object, root: int) -> Any:
        if root != 0:
            raise ValueError(f"root={root!r} is not a rank of this run, which has only rank 0")
        with self.acquire(data, MODES["In"]) as value:
            if not isinstance(value, TiledArray):
                return copy.deepcopy(value) if self._run.runs_bodies else value
            if self._run.runs_bodies:
                return np.array(value)
            return np.broadcast_to(np.zeros((), value.dtype), value.shape)

    @shielded
    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        session = self._session
        if session.closed:
            return
        interrupted = isinstance(error, KeyboardInterrupt)
        if interrupted and session.interrupted_twice and not at_exit:
            return  # a task is stuck, and the user wants out; exit will try again
        try:
            interruptible(session.close)(cancel=interrupted, at_exit=at_exit)
        except BaseException:
            # A signal ended the wait. Still, nothing may run once the block has been left.
            if not (interrupted or session.interrupted_twice):
                interruptible(session.close)(cancel=True, at_exit=at_exit)
            raise
        finally:
            if session.closed and open_runs.pop(session, None) and not session.inherited:
                self._run.on_stop.close()
        if not session.inherited:
            report_unseen_failures(session, self._run.loss, error)
