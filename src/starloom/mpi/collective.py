"""Steps that all ranks take together, and how they agree on which failure to raise."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from starloom import _core
from starloom._core import Future, Session
from starloom.data.modes import MODES
from starloom.errors import DeadlockError
from starloom.mpi._ranks import Router
from starloom.mpi.errors import RankError, Report
from starloom.mpi.internal import call_number, failed_call, program_line
from starloom.mpi.progress import ProgressThread
from starloom.mpi.transfers import Transfers
from starloom.runtime.hooks import Cause
from starloom.runtime.local import Substitutes


class _Failures(NamedTuple):
    """What one rank tells the others when any has had a failure."""

    task: tuple[int, Report] | None  # the earliest not yet seen, and the number of its call
    step: Report | None  # why this rank could not do its part of the step


class Collective:
    def __init__(
        self, session: Session, router: Router, progress: ProgressThread, transfers: Transfers
    ) -> None:
        self.rank, self.size = progress.rank, router.ranks
        self.router, self.progress, self.transfers = router, progress, transfers
        self._session = session
        # The calls whose failures the program has been given: here, and as far as all ranks know.
        self._newly_handled: list[int] = []
        self._handled: set[int] = set()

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
            own = None if failures_from is None else self._earliest_failure(failures_from)
            found: dict[int, _Failures] = self.progress.allgather(
                _Failures(
                    None
                    if own is None
                    else (call_number(own), Report.of(_core.outcome_of(own), self.rank)),
                    None if blocked is None else Report.of(blocked, self.rank),
                )
            )
        if forgives:  # what now counts as good may differ from rank to rank
            self.router.drop_copies()
            self.transfers.futures.drop_copies()
        tasks = sorted(each.task for each in found.values() if each.task)
        steps = sorted(each.step for each in found.values() if each.step)
        if tasks and (steps or not only_if_blocked):
            call, report = tasks[0]
            if own is None or call_number(own) != call:
                raise report.exception()
            original = own.exception()
            assert original is not None
            raise self.with_rank(original)
        if steps:
            raise blocked or steps[0].exception()

    def note_handled(self, cause: Cause) -> None:
        """The session calls this when it gives the program a failure."""
        if call := failed_call(cause, self._session):
            self._newly_handled.append(call)

    def with_rank(self, error: BaseException) -> BaseException:
        note = f"This is rank {self.rank} of {self.size}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def _any_rank_failed(self, is_blocked: bool, all_done: bool) -> bool:
        """The same message tells the others which failures this rank's program has handled."""
        mailbox = self.progress.mailbox
        failed = bool(is_blocked or mailbox.saw_failure or self._session.failure_count())
        handled = [self._newly_handled.pop() for _ in range(len(self._newly_handled))]
        news = self.progress.allgather((failed, handled) if failed or handled else None)
        for _, calls in news.values():
            self._handled.update(calls)
        for future in self._session.failed_futures() if self._handled else ():
            if call_number(future) in self._handled:
                self._session.mark_seen(future)
        any_failed = any(failed for failed, _ in news.values())
        if all_done:
            self._handled.clear()
            if any_failed:
                mailbox.saw_failure = False
        return any_failed

    def _earliest_failure(self, first_call: int) -> Future[Any] | None:
        failed = self._session.failed_futures()
        return next((future for future in failed if call_number(future) >= first_call), None)
