"""One rank's part in a runtime that has a communicator: opening, waiting and closing."""

import copy
import operator
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from mpi4py import MPI

from starloom import _core
from starloom._core import Future
from starloom.data.modes import MODES, In, Mode
from starloom.data.owned import Data
from starloom.devices.discovery import Counts
from starloom.errors import DeadlockError, DependencyError
from starloom.mpi import _ranks, clocks, hooks, resources, shutdown
from starloom.mpi._ranks import EVERYWHERE, NOWHERE, Router
from starloom.mpi.courier import Courier
from starloom.mpi.divergence import LEFT_WITH
from starloom.mpi.errors import Ending, RankError, Report, summary
from starloom.mpi.internal import internal_task, program_line
from starloom.mpi.mover import Mover, call_behind
from starloom.runtime.extension import Extension, Operations, Resources, Run
from starloom.runtime.hooks import Cause
from starloom.runtime.local import LocalOperations, StandIns
from starloom.runtime.stats import Stats
from starloom.signals import interruptible

_ranks.install(hooks, Data, Future, _core.state_lock, _core.surveyor)

# How long a rank that leaves with an exception waits to see whether all do.
PATIENCE_S = 5.0


def _snapshot(value: In) -> Any:
    return copy.deepcopy(value)


_SNAPSHOT = internal_task("gather", _snapshot)


class _Trouble(NamedTuple):
    """What one rank brings to an agreement when any is in trouble."""

    failure: tuple[int, Report] | None  # the earliest not yet seen, and the number of its call
    blocked: Report | None  # why this rank's part of the step could not be done


class Cluster(Extension):
    def __init__(self, comm: object, comm_memory: int | None) -> None:
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator, as MPI.COMM_WORLD, not {comm!r}")
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise RuntimeError("comm= needs MPI to be initialised, and not yet finalised")
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RuntimeError(
                "Starloom calls MPI from its own threads, so it needs at least "
                "MPI_THREAD_SERIALIZED. Leave mpi4py.rc.thread_level at its default."
            )
        self.rank, self.size, self.run_id = comm.rank, comm.size, ""
        self._comm, self._budget = comm, comm_memory
        # The calls whose failures the program has been given: here, and as far as all ranks know.
        self._newly_handled: list[int] = []
        self._handled: set[int] = set()

    def share(self, cpus: int | None, counts: Counts) -> Resources:
        """This rank's part of its node, from the numbers that the user gave."""
        devices, problem = [], None
        try:
            if cpus == 0:
                raise ValueError("cpus must be at least 1 under MPI, for the sends and receives")
            devices = resources.candidates(counts)
        except Exception as error:
            problem = error
        node: Any = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        claims, me = node.allgather(resources.claim(devices, counts)), node.rank
        node.Free()
        budget = self._budget or resources.default_copy_bytes(len(claims))
        budgets, run_ids = zip(
            *self._start_together((budget, uuid.uuid4().hex), problem), strict=True
        )
        self._budgets, self.run_id = list(budgets), run_ids[0]
        positions, sharers = resources.share_devices(claims, me)
        shutdown.unopened.add(self.run_id)
        return Resources(
            cpus or resources.share_cores(claims, me),
            [devices[position] for position in positions],
            self.rank,
            self.size,
            self.run_id,
            len(claims),
            sharers,
        )

    def start(self, run: Run) -> None:
        self._session = session = run.session
        self._local, self._trace = LocalOperations(run), run.trace
        shutdown.unopened.discard(self.run_id)
        self._synchronised = any(self._start_together(self._trace is not None, None))
        self._comm = self._comm.Dup()
        if self._synchronised:
            clocks.synchronise(self._comm, self._trace, 0)
        self.courier = Courier(self._comm, session, self._trace)
        budget = self._budgets[self.rank]
        self._mover = Mover(
            session,
            self.courier.mailbox,
            self.rank,
            self.size,
            budget,
            self.courier.end,
            self._break_off,
        )
        self.router = session.router = Router(self.rank, self._budgets, self._mover)
        self.courier.start(self.router)
        session.watch_futures(self._before_outcome, self._note_handled)

    def wrap(self, inner: Operations) -> Operations:
        self._inner = inner
        return self

    def amend(self, stats: Stats) -> Stats:
        mailbox = self.courier.mailbox
        moved = stats.bytes_moved + mailbox.bytes_sent
        return replace(stats, bytes_moved=moved, messages_sent=mailbox.messages_sent)

    def abort(self, error: BaseException) -> None:
        """The other ranks raise it too, in `start`."""
        shutdown.unopened.discard(self.run_id)
        self._start_together(None, error)

    def wait(self, data: tuple[object, ...]) -> None:
        if not data:
            self._refuse_if_calls_are_held_up()
        stand_ins = self.step("wait()", NOWHERE, data or None, action=lambda found: found)

        def hand_back() -> None:
            self._local.settle(data, stand_ins)

        try:
            self.settle(hand_back, failures_from=0, forgives=True, all_done=not data)
        finally:
            if not data:
                self.router.forget_hashes(is_settled=True)

    def drain(self) -> None:
        self._refuse_if_calls_are_held_up()
        self.step("drain()", NOWHERE)
        self.settle(self._session.drain, failures_from=0)

    @contextmanager
    def acquire(self, data: object, mode: Mode) -> Iterator[Any]:
        has_owner, held_up = self.router.prepare_access("acquire()", data, mode)
        with ExitStack() as stack:

            def hold(stand_ins: StandIns) -> tuple[Any, DependencyError | None]:
                try:
                    holding = self._local.acquire(data, mode, stand_ins)
                    return stack.enter_context(holding), None
                except DependencyError as error:  # on every rank alike
                    return None, error

            if has_owner:
                value, error = self.step("acquire()", EVERYWHERE, data, mode, hold)
            else:
                value, error = hold(None)
            if error:
                raise error
            self._verify(self.router.last_with_facts, alone=not has_owner)
            stack.callback(self._end_hold, held_up)
            self.router.holds.append(held_up)
            yield value

    def gather(self, data: object, root: int) -> Any:
        root = self.require_rank("root", root)
        if (assemble := getattr(data, "_gather_across", None)) is not None:
            return assemble(self, root)
        future = self.step("gather()", root, data, action=self.submitter(_SNAPSHOT, data))
        self.settle(future.result if future is not None else None)
        return None if future is None else future.result()

    def finish_routine(self, written: list[Data], first_call: int) -> None:
        """For a library routine: wait for its result, and raise only if that is not good."""
        self.step("a library routine", NOWHERE, written)
        owned = [data for data in written if data.owner == self.rank]

        def check() -> None:
            self._local.wait_for(owned, MODES["InOut"])

        self.settle(check, failures_from=first_call, only_if_blocked=True)

    def return_inputs(self, name: str, inputs: object) -> None:
        """For a library routine whose tasks have read plain data, which its caller may change."""
        self.step(name, NOWHERE, inputs)
        self.settle(None)

    def on_every_rank(self, operand: object, written: bool) -> object:
        """For a library routine that takes plain arrays: a copy of an operand that has an owner."""
        mode = MODES["InOut" if written else "In"]
        if not self.router.prepare_access("an operand", operand, mode)[0]:
            return operand
        if written:
            raise TypeError("data that has an owner can't be overwritten; use a TiledMatrix")
        with self.acquire(operand, mode) as value:
            return copy.deepcopy(value)

    def require_rank(self, name: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{name}={rank} is not a rank of this run, which has {self.size}")
        return operator.index(rank)

    def submitter(self, task: Any, *arguments: object) -> Callable[[StandIns], Future[Any]]:
        return lambda stand_ins: self._session.submit_here(task, arguments, None, stand_ins)

    def step(
        self,
        name: str,
        rank: int,
        value: object = None,
        mode: object = MODES["In"],
        action: Callable[[StandIns], Any] | None = None,
    ) -> Any:
        """Something other than a task that all ranks do; see the router's `perform`."""
        return self.router.perform(name, f"{name} at {program_line()}", rank, value, mode, action)

    def settle(
        self,
        own_part: Callable[[], object] | None,
        failures_from: int | None = None,
        forgives: bool = False,
        all_done: bool = False,
        only_if_blocked: bool = False,
    ) -> None:
        """Do this rank's part of a wait, meet the others, and raise the same thing on all.

        That is the earliest unseen failure from call `failures_from` on, or else whatever kept a
        rank from doing its part.
        """
        blocked = None
        with self._as_one():
            try:
                if own_part:
                    own_part()
            except (DeadlockError, RankError):
                raise
            except Exception as error:
                blocked = error
            if not self._holds_up_calls():
                self._mover.wait_for_hashes()
            mailbox = self.courier.mailbox
            troubled = bool(blocked or mailbox.troubled or self._session.failure_count())
            handled = [self._newly_handled.pop() for _ in range(len(self._newly_handled))]
            news = self.courier.agree((troubled, handled) if troubled or handled else None)
            for _, calls in news.values():
                self._handled.update(calls)
            for future in self._session.failed_futures() if self._handled else ():
                if _ranks.call_of(_core.origin_of(future)) in self._handled:
                    self._session.mark_seen(future)
            if all_done:
                self._handled.clear()
            if not any(is_troubled for is_troubled, _ in news.values()):
                return
            # Only now is it certain that the failure behind any rank's trouble has happened.
            if all_done:
                mailbox.troubled = False
            failed = self._earliest_failure(failures_from)
            troubles: dict[int, _Trouble] = self.courier.agree(
                _Trouble(
                    failed and (failed[0], Report.of(_core.outcome_of(failed[1]), self.rank)),
                    None if blocked is None else Report.of(blocked, self.rank),
                )
            )
        if forgives:  # what now counts as good may differ from rank to rank
            self.router.drop_copies()
            self._mover.values.drop_copies()
        failures = sorted(t.failure for t in troubles.values() if t.failure)
        reports = sorted(t.blocked for t in troubles.values() if t.blocked)
        if failures and (reports or not only_if_blocked):
            if not failed or failed[0] != failures[0][0]:
                raise failures[0][1].exception()
            own = failed[1].exception()
            assert own is not None
            raise self._with_rank(own)
        if reports:
            raise blocked or reports[0].exception()

    def exchange(self, value: object) -> dict[int, Any]:
        """Every rank's value other than None."""
        with self._as_one():
            return self.courier.agree(value)

    @contextmanager
    def on_this_rank_alone(self) -> Iterator[None]:
        """This thread's calls, which must use plain arrays only, are no business of the others."""
        outer, self.router.local_thread = self.router.local_thread, threading.get_ident()
        try:
            yield
        finally:
            self.router.local_thread = outer
            self.router.forget_hashes(is_settled=False)

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        session = self._session
        if session.closed or session.inherited or session.runs_this_thread:  # the last is refused
            self._inner.finish(error, at_exit)
        else:
            self._finish_together(error, at_exit)

    @interruptible
    def _finish_together(self, error: BaseException | None, at_exit: bool) -> None:
        leaving = error or (getattr(sys, "last_value", None) if at_exit else None)
        raised = None
        try:
            if not self.courier.closing:  # else Ctrl-C cut an earlier attempt short
                self._meet_at_the_end(leaving)
        except BaseException as problem:
            raised = problem
        self.courier.close()
        ending = self.courier.ending
        if ending:
            self._session.cancel_unstarted()
            raised = _outcome(ending, self.rank, leaving, raised)
        elif raised and leaving and not isinstance(raised, KeyboardInterrupt):
            leaving.add_note(f"A task failed too: {summary(raised)}")
            raised = None
        try:
            if self._synchronised and not ending:
                clocks.synchronise(self._comm, self._trace, 1)
            self._inner.finish(raised or leaving, at_exit)
        finally:
            self._release(bool(ending), at_exit)
        if raised:
            raise self._with_rank(raised)
        if leaving:
            self._with_rank(leaving)

    def _start_together(self, value: object, problem: BaseException | None) -> list[Any]:
        """Every rank's value, unless one has a problem, which all then raise."""
        report = None if problem is None else Report.of(problem, self.rank)
        values, reports = zip(*self._comm.allgather((value, report)), strict=True)
        if any(reports):
            raise problem or next(filter(None, reports)).exception()
        return list(values)

    def _meet_at_the_end(self, leaving: BaseException | None) -> None:
        """Leaving is a call like any other. If all ranks leave alike, their tasks still finish."""
        with self._as_one():
            if leaving is None:
                self.step("the end of the block", NOWHERE)
            elif isinstance(leaving, KeyboardInterrupt):
                return self._break_off(leaving)
            else:
                site = LEFT_WITH + summary(leaving)
                self.router.perform("leaving", site, NOWHERE, None, MODES["In"], None)
                try:
                    self.courier.agree(timeout_s=PATIENCE_S)
                except TimeoutError:
                    return self._break_off(leaving)
            self.router.stop(hooks.closed)
        self.settle(self._session.drain, failures_from=0)

    def _release(self, ended_early: bool, at_exit: bool) -> None:
        self.router.close()
        del self._mover
        if not ended_early:
            return self._comm.Free()
        shutdown.note_departure(self._comm)
        if at_exit:
            shutdown.abort_unless_all_have_left()

    @contextmanager
    def _as_one(self) -> Iterator[None]:
        """The others are in the same step, and can't finish it without this rank."""
        try:
            yield
        except BaseException as error:
            self._break_off(error)
            raise

    def _end_hold(self, held_up: _ranks.HeldUp) -> None:
        if held_up in self.router.holds:  # Ctrl-C may have come first
            self.router.holds.remove(held_up)

    def _own_holds(self) -> Iterator[_ranks.HeldUp]:
        return (hold for hold in list(self.router.holds) if hold.thread == threading.get_ident())

    def _holds_up_calls(self) -> bool:
        return any(hold.blocks_calls for hold in self._own_holds())

    def _refuse_if_calls_are_held_up(self) -> None:
        if self._holds_up_calls():
            raise hooks.deadlock(False, False)

    def _verify(self, call: int, alone: bool, timeout_s: float | None = None) -> None:
        """Before the program reads a result. A hash that its own acquire holds up comes later."""
        if call > self.courier.verified and not self._holds_up_calls():
            self.courier.verify(call, alone, timeout_s)

    def _before_outcome(self, future: Future[Any], timeout_s: float | None) -> None:
        if any(hold.blocks_future(future) for hold in self._own_holds()):
            raise hooks.deadlock(False, timeout_s is not None)
        # Other facts are in the keys of messages, so nothing has come from a rank that differs.
        call = min(_ranks.call_of(_core.origin_of(future)), self.router.last_with_contents)
        if call > self.courier.verified:
            _core.wait_for(future, timeout_s)
            self._verify(call, True, timeout_s)

    def _note_handled(self, cause: Cause) -> None:
        if call := call_behind(cause, self._session):
            self._newly_handled.append(call)

    def _break_off(self, error: BaseException) -> None:
        self.courier.end(Ending(self.rank, f"rank {self.rank} {LEFT_WITH}{summary(error)}"))

    def _earliest_failure(self, first_call: int | None) -> tuple[int, Future[Any]] | None:
        if first_call is None:
            return None
        for future in self._session.failed_futures():
            if (call := _ranks.call_of(_core.origin_of(future))) >= first_call:
                return call, future
        return None

    def _with_rank(self, error: BaseException) -> BaseException:
        note = f"This is rank {self.rank} of {self.size}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error


def _outcome(
    ending: Ending, rank: int, leaving: BaseException | None, raised: BaseException | None
) -> BaseException | None:
    """What a rank raises when the run has ended early; None to let `leaving` go on."""
    if raised and (isinstance(raised, KeyboardInterrupt) or not leaving):
        return raised
    # These are only the ending's effects on this rank's tasks.
    if not leaving or (
        ending.rank != rank and isinstance(leaving, DependencyError | CancelledError)
    ):
        return ending.exception()
    if ending.rank != rank and not isinstance(leaving, RankError):
        leaving.add_note(f"Also, {ending.text}")
    return None
