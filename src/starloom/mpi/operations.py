"""Steps that all ranks take together, and how they agree on which failure to raise."""

import copy
import operator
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
from starloom.errors import DeadlockError, DependencyError
from starloom.mpi._ranks import EVERYWHERE, NOWHERE, BlockedCalls, Router
from starloom.mpi.copying import assign
from starloom.mpi.errors import RankError, Report
from starloom.mpi.internal import call_number, failed_call, internal_task, program_line
from starloom.mpi.meetings import Meetings
from starloom.mpi.progress import ProgressThread
from starloom.mpi.transfers import Transfers
from starloom.runtime.extension import Run
from starloom.runtime.hooks import Cause, deadlock
from starloom.runtime.local import LocalOperations, Substitutes


def _snapshot(value: In) -> Any:
    return copy.deepcopy(value)


_SNAPSHOT = internal_task("gather", _snapshot)
_COPY_TILE = internal_task("copy tile", assign)


class ClusterOperations:
    """The program's `Operations` under MPI. `finish` is that of the cluster."""

    def __init__(
        self,
        run: Run,
        router: Router,
        progress: ProgressThread,
        transfers: Transfers,
        finish: Callable[[BaseException | None, bool], None],
        least_budget: int,
    ) -> None:
        self._least_budget = least_budget
        self.rank, self.size, self.finish = progress.rank, progress.size, finish
        self.router, self.progress, self.transfers = router, progress, transfers
        self._session, self._local = run.session, LocalOperations(run)
        self.meetings = Meetings(router, progress, transfers)
        # The calls whose failures the program has been given: here, and as far as all ranks know.
        self._newly_handled: list[int] = []
        self._handled: set[int] = set()
        run.session.watch_futures(self._before_outcome, self._note_handled)

    def wait(self, data: tuple[object, ...]) -> None:
        if not data:
            self._refuse_if_calls_are_blocked()
        substitutes = self.step("wait()", NOWHERE, data or None, action=lambda found: found)
        hand_back = partial(self._local.settle, data, substitutes)
        try:
            self.barrier(hand_back, failures_from=0, forgives=True, all_done=not data)
        finally:
            if not data:
                self.router.forget_hashes(is_settled=True)

    def drain(self) -> None:
        self._refuse_if_calls_are_blocked()
        self.step("drain()", NOWHERE)
        self.barrier(self._session.drain, failures_from=0)

    @contextmanager
    def acquire(self, data: object, mode: Mode) -> Iterator[Any]:
        has_owner, blocked = self.router.prepare_access("acquire()", data, mode)
        if not has_owner and self.router.wrote_local:
            raise self._unchecked("what a pruned call has written")
        with ExitStack() as stack:

            def hold(substitutes: Substitutes) -> tuple[Any, DependencyError | None]:
                try:
                    holding = self._local.acquire(data, mode, substitutes)
                    return stack.enter_context(holding), None
                except DependencyError as error:  # on every rank alike
                    return None, error

            if has_owner:
                value, error = self.step("acquire()", EVERYWHERE, data, mode, hold)
            else:
                value, error = hold(None)
            if error:
                raise error
            self._verify(self.router.last_with_hashes, alone=not has_owner)
            stack.callback(self._end_hold, blocked)
            self.router.holds.append(blocked)
            yield value

    def gather(self, data: object, root: int) -> Any:
        root = self.require_rank("root", root)
        if isinstance(data, TiledArray):  # a tile at a time, so that the root needs no second copy
            whole = np.empty(data.shape, data.dtype) if self.rank == root else None
            self.copy_tiles(data, whole, root, gathers=True)
            return whole
        future = self.step("gather()", root, data, action=partial(self._submit, _SNAPSHOT, (data,)))
        self.barrier(None if future is None else future.result)
        return None if future is None else future.result()

    def copy_tiles(
        self, tiled: TiledArray, whole: NDArray[Any] | None, root: int, gathers: bool
    ) -> None:
        """Copy the tiles to or from an array that only `root` has."""
        name, mode = ("gather()", MODES["In"]) if gathers else ("scatter()", MODES["Out"])
        copies = []
        with self.meetings.paused():
            for index in tiled.indices():
                where: Any = (*tiled.slices(*index), ...)
                tile, part = tiled[index], None if whole is None else whole[where]
                args = (tile, part) if gathers else (part, tile)
                action = partial(self._submit, _COPY_TILE, args)
                copies.append(self.step(name, root, tile, mode, action))
        self.barrier(lambda: [each.result() for each in copies if each is not None])

    def finish_routine(self, written: list[Data], first_call: int) -> None:
        """For a library routine: wait for its result, and raise only if that is not good."""
        self.step("a library routine", NOWHERE, written)
        own = [data for data in written if data.owner == self.rank]
        wait = partial(self._local.wait_for, own, MODES["InOut"])
        self.barrier(wait, failures_from=first_call, only_if_blocked=True)

    def can_prune(self, peers: int, bytes_from_each: int) -> bool:
        """For a library routine: whether pruning would keep the copies that a rank needs at once.

        No rank may be inside an acquire either, since it must then see every call.
        """
        shares = self.router.pair_shares
        fits = (
            min(peers, self.size - 1) <= shares and bytes_from_each * shares <= self._least_budget
        )
        return fits and not self.allgather(len(self.router.holds) or None)

    def return_inputs(self, name: str, inputs: object) -> None:
        """For a library routine that has read plain data. It raises if that differs by rank."""
        self.step(name, NOWHERE, inputs)
        self.barrier(None)

    def on_every_rank(self, operand: object, written: bool) -> object:
        """For a library routine that takes plain arrays: a copy of an operand that has an owner."""
        mode = MODES["InOut" if written else "In"]
        if not self.router.prepare_access("an operand", operand, mode)[0]:
            return operand
        if written:
            raise TypeError("data that has an owner can't be overwritten; use a TiledArray")
        with self.acquire(operand, mode) as value:
            return copy.deepcopy(value)

    @contextmanager
    def on_this_rank_alone(self) -> Iterator[None]:
        """Hide this thread's calls, which must use plain arrays only, from the other ranks."""
        outer, self.router.local_thread = self.router.local_thread, threading.get_ident()
        try:
            yield
        finally:
            self.router.local_thread = outer
            self.router.forget_hashes(is_settled=False)

    def require_rank(self, name: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{name}={rank} is not a rank of this run, which has {self.size}")
        return operator.index(rank)

    def step(
        self,
        name: str,
        rank: int,
        value: object = None,
        mode: object = MODES["In"],
        action: Callable[[Substitutes], Any] | None = None,
    ) -> Any:
        """Log a call that is no task, and bring `value` to `rank`. See the router's `perform`."""
        return self.router.perform(name, f"{name} at {program_line()}", rank, value, mode, action)

    def allgather(self, value: object) -> dict[int, Any]:
        """Every rank's value other than None."""
        with self.progress.ending_run_on_error():
            return self.progress.allgather(value)

    def barrier(
        self,
        own_part: Callable[[], object] | None,
        failures_from: int | None = None,
        forgives: bool = False,
        all_done: bool = False,
        only_if_blocked: bool = False,
    ) -> None:
        """Do this rank's part of a wait, meet the others, and raise the same thing on all.

        That is the earliest unseen failure from call `failures_from` on, or else whatever kept a
        rank from doing its part. With `only_if_blocked`, nothing is raised if all did their parts.
        `forgives` says that failed data counts as good afterwards, and `all_done` that no task is
        left.
        """
        blocked = None
        with self.progress.ending_run_on_error():
            try:
                if own_part:
                    own_part()
            except (DeadlockError, RankError):
                raise
            except Exception as error:
                blocked = error
            if not self.router.blocks_own_calls:
                self.transfers.wait_for_hashes()
            if not self._any_rank_failed(blocked is not None, all_done):
                return
            # Only now is it certain that each failure which some rank has heard of has happened.
            own, task = None, None
            if failures_from is not None:
                failed = self._session.failed_futures()
                own = next((each for each in failed if call_number(each) >= failures_from), None)
            if own is not None:
                task = _core.origin_of(own), Report.of(_core.outcome_of(own), self.rank)
            step = None if blocked is None else Report.of(blocked, self.rank)
            found = self.progress.allgather((task, step)).values()
        if forgives:  # what now counts as good may differ from rank to rank
            self.router.drop_copies()
            self.transfers.futures.drop_copies()
        tasks = sorted(task for task, _ in found if task)
        steps = sorted(step for _, step in found if step)
        if tasks and (steps or not only_if_blocked):
            call, report = tasks[0]
            if own is None or _core.origin_of(own) != call:
                raise report.exception()
            original = own.exception()
            assert original is not None
            raise self.with_rank(original)
        if steps:
            raise blocked or steps[0].exception()

    def with_rank(self, error: BaseException) -> BaseException:
        note = f"This is rank {self.rank} of {self.size}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def _note_handled(self, cause: Cause) -> None:
        """The session calls this when it gives the program a failure."""
        if call := failed_call(cause, self._session):
            self._newly_handled.append(call)

    def _any_rank_failed(self, is_blocked: bool, all_done: bool) -> bool:
        """The same message tells the others which failures this rank's program has handled."""
        mailbox = self.progress.mailbox
        failed = bool(is_blocked or mailbox.saw_failure or self._session.failure_count())
        handled = [self._newly_handled.pop() for _ in range(len(self._newly_handled))]
        news = self.progress.allgather((failed, handled) if failed or handled else None)
        for _, calls in news.values():
            self._handled.update(calls)
        for future in self._session.failed_futures() if self._handled else ():
            if _core.origin_of(future) in self._handled:
                self._session.mark_seen(future)
        any_failed = any(failed for failed, _ in news.values())
        if all_done:
            self._handled.clear()
            if any_failed:
                mailbox.saw_failure = False
        return any_failed

    def _submit(self, task: Any, args: tuple[object, ...], substitutes: Substitutes) -> Future[Any]:
        return self._session.submit_here(task, args, None, substitutes)

    def _end_hold(self, blocked: BlockedCalls) -> None:
        if blocked in self.router.holds:  # Ctrl-C may have come first
            self.router.holds.remove(blocked)

    def _refuse_if_calls_are_blocked(self) -> None:
        if self.router.blocks_own_calls:
            raise deadlock(False, False)

    def _verify(self, call: int, alone: bool, timeout_s: float | None = None) -> None:
        """Check that the ranks agree up to this call, before the program reads a result.

        If this thread's own `acquire` blocks the task that finds a hash, the check comes later.
        """
        if call > self.progress.verified and not self.router.blocks_own_calls:
            self.progress.verify(call, alone, timeout_s)

    def _unchecked(self, what: str) -> BaseException:
        if early_end := self.progress.early_end:
            return early_end.exception()
        return RuntimeError(
            f"{what} can't be read until the ranks have compared their calls. Read it after "
            "sl.mpi.pruning() has ended, or after rt.wait() or rt.drain()."
        )

    def _before_outcome(self, future: Future[Any], timeout_s: float | None) -> None:
        if self.router.blocks_own_future(future):
            raise deadlock(False, timeout_s is not None)
        if 0 < self.router.unchecked_from <= call_number(future):
            raise self._unchecked("the outcome of a pruned call")
        # The other hashes are part of the messages' keys, so no data came from a rank that differs.
        call = min(call_number(future) - self.router.skipped, self.router.last_with_contents)
        if call > self.progress.verified:
            _core.wait_for(future, timeout_s)
            self._verify(call, True, timeout_s)
