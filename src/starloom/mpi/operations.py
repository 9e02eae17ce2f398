"""`wait`, `drain`, `acquire` and `gather` on many ranks, and what library routines need there."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom import _core
from starloom._core import Future
from starloom.data.modes import MODES, In, Mode
from starloom.data.owned import Data
from starloom.data.tiled import TiledArray
from starloom.errors import DependencyError
from starloom.mpi._ranks import EVERYWHERE, NOWHERE, BlockedCalls
from starloom.mpi.collective import Collective
from starloom.mpi.copying import assign
from starloom.mpi.internal import call_number, internal_task
from starloom.runtime.extension import Run
from starloom.runtime.hooks import deadlock
from starloom.runtime.local import LocalOperations, Substitutes


def _snapshot(value: In) -> Any:
    return copy.deepcopy(value)


_SNAPSHOT = internal_task("gather", _snapshot)
_COPY_TILE = internal_task("copy tile", assign)


class ClusterOperations:
    def __init__(
        self, run: Run, ranks: Collective, finish: Callable[[BaseException | None, bool], None]
    ) -> None:
        self.ranks, self._finish = ranks, finish
        self._session, self._local, self._router = run.session, LocalOperations(run), ranks.router
        run.session.watch_futures(self._before_outcome, ranks.note_handled)

    def wait(self, data: tuple[object, ...]) -> None:
        if not data:
            self._refuse_if_calls_are_blocked()
        substitutes = self.ranks.step("wait()", NOWHERE, data or None, action=lambda found: found)
        hand_back = partial(self._local.settle, data, substitutes)
        try:
            self.ranks.barrier(hand_back, failures_from=0, forgives=True, all_done=not data)
        finally:
            if not data:
                self._router.forget_hashes(is_settled=True)

    def drain(self) -> None:
        self._refuse_if_calls_are_blocked()
        self.ranks.step("drain()", NOWHERE)
        self.ranks.barrier(self._session.drain, failures_from=0)

    @contextmanager
    def acquire(self, data: object, mode: Mode) -> Iterator[Any]:
        has_owner, blocked = self._router.prepare_access("acquire()", data, mode)
        with ExitStack() as stack:

            def hold(substitutes: Substitutes) -> tuple[Any, DependencyError | None]:
                try:
                    holding = self._local.acquire(data, mode, substitutes)
                    return stack.enter_context(holding), None
                except DependencyError as error:  # on every rank alike
                    return None, error

            if has_owner:
                value, error = self.ranks.step("acquire()", EVERYWHERE, data, mode, hold)
            else:
                value, error = hold(None)
            if error:
                raise error
            self._verify(self._router.last_with_hashes, alone=not has_owner)
            stack.callback(self._end_hold, blocked)
            self._router.holds.append(blocked)
            yield value

    def gather(self, data: object, root: int) -> Any:
        root = self.ranks.require_rank("root", root)
        if isinstance(data, TiledArray):  # a tile at a time, so that the root needs no second copy
            whole = np.empty(data.shape, data.dtype) if self.ranks.rank == root else None
            self.copy_tiles(data, whole, root, gathers=True)
            return whole
        future = self.ranks.step(
            "gather()", root, data, action=partial(self._submit, _SNAPSHOT, (data,))
        )
        self.ranks.barrier(None if future is None else future.result)
        return None if future is None else future.result()

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        self._finish(error, at_exit)

    def copy_tiles(
        self, tiled: TiledArray, whole: NDArray[Any] | None, root: int, gathers: bool
    ) -> None:
        """Copy the tiles to or from an array that only `root` has."""
        name, mode = ("gather()", MODES["In"]) if gathers else ("scatter()", MODES["Out"])
        copies = []
        for index in tiled.indices():
            where: Any = (*tiled.slices(*index), ...)
            tile, part = tiled[index], None if whole is None else whole[where]
            action = partial(self._submit, _COPY_TILE, (tile, part) if gathers else (part, tile))
            copies.append(self.ranks.step(name, root, tile, mode, action))
        self.ranks.barrier(lambda: [each.result() for each in copies if each is not None])

    def finish_routine(self, written: list[Data], first_call: int) -> None:
        """For a library routine: wait for its result, and raise only if that is not good."""
        self.ranks.step("a library routine", NOWHERE, written)
        own = [data for data in written if data.owner == self.ranks.rank]
        wait = partial(self._local.wait_for, own, MODES["InOut"])
        self.ranks.barrier(wait, failures_from=first_call, only_if_blocked=True)

    def return_inputs(self, name: str, inputs: object) -> None:
        """For a library routine that has read plain data. It raises if that differs by rank."""
        self.ranks.step(name, NOWHERE, inputs)
        self.ranks.barrier(None)

    def on_every_rank(self, operand: object, written: bool) -> object:
        """For a library routine that takes plain arrays: a copy of an operand that has an owner."""
        mode = MODES["InOut" if written else "In"]
        if not self._router.prepare_access("an operand", operand, mode)[0]:
            return operand
        if written:
            raise TypeError("data that has an owner can't be overwritten; use a TiledArray")
        with self.acquire(operand, mode) as value:
            return copy.deepcopy(value)

    @contextmanager
    def on_this_rank_alone(self) -> Iterator[None]:
        """Hide this thread's calls, which must use plain arrays only, from the other ranks."""
        outer, self._router.local_thread = self._router.local_thread, threading.get_ident()
        try:
            yield
        finally:
            self._router.local_thread = outer
            self._router.forget_hashes(is_settled=False)

    def _submit(self, task: Any, args: tuple[object, ...], substitutes: Substitutes) -> Future[Any]:
        return self._session.submit_here(task, args, None, substitutes)

    def _end_hold(self, blocked: BlockedCalls) -> None:
        if blocked in self._router.holds:  # Ctrl-C may have come first
            self._router.holds.remove(blocked)

    def _refuse_if_calls_are_blocked(self) -> None:
        if self._router.blocks_own_calls:
            raise deadlock(False, False)

    def _verify(self, call: int, alone: bool, timeout_s: float | None = None) -> None:
        """Check that the ranks agree up to this call, before the program reads a result.

        If this thread's own `acquire` blocks the task that finds a hash, the check comes later.
        """
        if call > self.ranks.progress.verified and not self._router.blocks_own_calls:
            self.ranks.progress.verify(call, alone, timeout_s)

    def _before_outcome(self, future: Future[Any], timeout_s: float | None) -> None:
        if self._router.blocks_own_future(future):
            raise deadlock(False, timeout_s is not None)
        # The other hashes are part of the messages' keys, so no data came from a rank that differs.
        call = min(call_number(future), self._router.last_with_contents)
        if call > self.ranks.progress.verified:
            _core.wait_for(future, timeout_s)
            self._verify(call, True, timeout_s)
