"""One rank's part in a runtime that has a communicator: opening, waiting and closing."""

import copy
import operator
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from mpi4py import MPI

from starloom.devices.base import Device
from starloom.mpi import _ranks, clocks, hooks, resources, shutdown
from starloom.mpi._ranks import EVERYWHERE, NOWHERE, Router
from starloom.mpi.courier import Courier
from starloom.mpi.divergence import LEFT_WITH
from starloom.mpi.errors import Ending, RankError, Report, summary
from starloom.mpi.internal import internal_task, program_line
from starloom.mpi.mover import Mover
from starloom.runtime import Data, DeadlockError, DependencyError, Future, In, Runtime
from starloom.runtime.cluster import Session, state_lock
from starloom.runtime.modes import MODES, Reduction, require_mode

_ranks.install(hooks, Data, Future, state_lock)

# How long a rank that leaves with an exception waits to see whether all do.
PATIENCE_S = 5.0
_MOST_NESTING = 100  # beyond it, the router raises


def _snapshot(value: In) -> Any:
    return copy.deepcopy(value)


_SNAPSHOT = internal_task("gather", _snapshot)


class _Trouble(NamedTuple):
    """What one rank brings to an agreement when any is in trouble."""

    failure: tuple[int, Report] | None  # the earliest not yet seen, and the number of its call
    blocked: Report | None  # why this rank's part of the step could not be done


class Cluster:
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
        self._courier: Courier | None = None

    @property
    def messages_sent(self) -> int:
        return self._courier.mailbox.messages_sent if self._courier else 0

    @property
    def bytes_sent(self) -> int:
        return self._courier.mailbox.bytes_sent if self._courier else 0

    def share(
        self, cpus: int | None, cuda: int | None, opencl: int | None
    ) -> tuple[int, Sequence[Device], int]:
        devices, problem = [], None
        try:
            if cpus == 0:
                raise ValueError("cpus must be at least 1 under MPI, for the sends and receives")
            devices = resources.candidates(cuda, opencl)
        except Exception as error:
            problem = error
        node: Any = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        claims, me = node.allgather(resources.claim(devices, cuda, opencl)), node.rank
        node.Free()
        self.ranks_on_node = len(claims)
        budget = self._budget or resources.default_copy_bytes(len(claims))
        budgets, run_ids = zip(
            *self._start_together((budget, uuid.uuid4().hex), problem), strict=True
        )
        self._budgets, self.run_id = list(budgets), run_ids[0]
        positions, sharers = resources.share_devices(claims, me)
        shutdown.unopened.add(self.run_id)
        return cpus or resources.share_cores(claims, me), [devices[p] for p in positions], sharers

    def attach(self, runtime: Runtime, session: Session) -> None:
        self._runtime, self._session, self._trace = runtime, session, runtime._trace
        shutdown.unopened.discard(self.run_id)
        self._synchronised = any(self._start_together(self._trace is not None, None))
        self._comm = self._comm.Dup()
        if self._synchronised:
            clocks.synchronise(self._comm, self._trace, 0)
        self._courier = self.courier = Courier(self._comm, session, self._trace)
        budget = self._budgets[self.rank]
        self._mover = Mover(
            session, self.courier.mailbox, self.rank, self.size, budget, self._post, self._break_off
        )
        self.router = session.router = Router(self.rank, self._budgets, self._mover)
        self.courier.start(self.router)

    def refuse(self, error: BaseException) -> None:
        shutdown.unopened.discard(self.run_id)
        self._start_together(None, error)

    def wait(self, arrays: tuple[object, ...]) -> None:
        local = self.step("wait()", NOWHERE, arrays, action=lambda *local: local)

        def hand_back() -> None:
            self._runtime._settle_here(*local)

        self.settle(hand_back, failures_from=0, forgives=True, all_done=not arrays)
        self._mover.spares.free_idle()

    def drain(self) -> None:
        self.step("drain()", NOWHERE, ())
        self.settle(self._session.drain, failures_from=0)

    @contextmanager
    def acquire(self, data: object, mode: object) -> Iterator[Any]:
        access = require_mode(mode, "the mode of acquire()")
        if access is MODES["Commute"] or isinstance(access, Reduction):
            access = MODES["InOut"]
        with ExitStack() as stack:

            def hold(local: object) -> tuple[Any, DependencyError | None]:
                try:
                    return stack.enter_context(self._runtime._acquire_here(local, access)), None
                except DependencyError as error:  # on every rank alike
                    return None, error

            if not _has_owner(data):
                value, error = hold(data)
            else:
                value, error = self.step("acquire()", EVERYWHERE, (data,), (access,), hold)
            if error:
                raise error
            if self.router.sends is None:
                self.router.sends = []
                stack.callback(setattr, self.router, "sends", None)
            yield value

    def gather(self, data: object, root: int) -> Any:
        root = self.require_rank("root", root)
        if (assemble := getattr(data, "_gather_across", None)) is not None:
            return assemble(self, root)
        future = self.step("gather()", root, (data,), action=self.submitter(_SNAPSHOT))
        self.settle(future.result if future is not None else None)
        return None if future is None else future.result()

    def hand_back(self, written: list[Data], first_call: int) -> None:
        """For a library routine: wait for its result, and raise only if that is not good."""
        self.step("a library routine", NOWHERE, (written,))
        owned = [data for data in written if data.owner == self.rank]

        def check() -> None:
            self._runtime._hand_back(owned, MODES["InOut"])

        self.settle(check, failures_from=first_call, only_if_blocked=True)

    def on_every_rank(self, operand: object, written: bool) -> object:
        """For a library routine that takes plain arrays: a copy of an operand that has an owner."""
        if not _has_owner(operand):
            return operand
        if written:
            raise TypeError("data that has an owner can't be overwritten; use a TiledMatrix")
        with self.acquire(operand, MODES["In"]) as value:
            return copy.deepcopy(value)

    def require_rank(self, name: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{name}={rank} is not a rank of this run, which has {self.size}")
        return operator.index(rank)

    def submitter(self, task: Any) -> Callable[..., Future[Any]]:
        return lambda *arguments: self._session.submit_here(task, arguments)

    def step(
        self,
        name: str,
        rank: int,
        values: tuple[object, ...],
        modes: tuple[object, ...] = (),
        action: Callable[..., Any] | None = None,
    ) -> Any:
        """Something other than a task that all ranks do; see the router's `perform`."""
        with self._as_one():
            # Other ranks would wait for ever for a send that this rank's acquire holds up. Waiting
            # for it here raises instead.
            while self.router.sends:
                self.router.sends.pop().exception()
        modes = modes or (MODES["In"],) * len(values)
        return self.router.perform(name, f"{name} at {program_line()}", rank, values, modes, action)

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
            mailbox = self.courier.mailbox
            troubled = blocked or mailbox.troubled or self._session.failure_count()
            if not self.courier.agree(True if troubled else None):
                return
            # Only now is it certain that the failure behind any rank's trouble has happened.
            if all_done:
                mailbox.troubled = False
            failed = self._earliest_failure(failures_from)
            troubles: dict[int, _Trouble] = self.courier.agree(
                _Trouble(
                    failed and (failed[0], Report.of(failed[1]._outcome, self.rank)),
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

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        if self._session.runs_this_thread:
            return self._runtime._finish_here(error, at_exit)  # which refuses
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
            self._runtime._finish_here(raised or leaving, at_exit)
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
                self.step("the end of the block", NOWHERE, ())
            elif isinstance(leaving, KeyboardInterrupt):
                return self._break_off(leaving)
            else:
                self.router.perform("leaving", LEFT_WITH + summary(leaving), NOWHERE, (), (), None)
                try:
                    self.courier.agree(timeout_s=PATIENCE_S)
                except TimeoutError:
                    return self._break_off(leaving)
            self.router.stop(hooks.closed)
        self.settle(self._session.drain, failures_from=0)

    def _release(self, ended_early: bool, at_exit: bool) -> None:
        self.router.close()
        del self._mover, self._runtime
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

    def _post(self, sending: object, arguments: tuple[object, ...]) -> None:
        self.router.post(sending, arguments)

    def _break_off(self, error: BaseException) -> None:
        self.courier.end(Ending(self.rank, f"rank {self.rank} {LEFT_WITH}{summary(error)}"))

    def _earliest_failure(self, first_call: int | None) -> tuple[int, Future[Any]] | None:
        if first_call is None:
            return None
        for future in self._session.failed_futures():
            if (call := _ranks.call_of(future._origin)) >= first_call:
                return call, future
        return None

    def _with_rank(self, error: BaseException) -> BaseException:
        note = f"This is rank {self.rank} of {self.size}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error


def _has_owner(value: object, depth: int = 0) -> bool:
    if isinstance(value, Data):
        return value.owner is not None
    if isinstance(value, Future):
        return _ranks.home_of(value._origin) != EVERYWHERE
    if not isinstance(value, list | tuple | dict):
        return False
    items = list(value.values() if isinstance(value, dict) else value)
    return depth == _MOST_NESTING or any(_has_owner(item, depth + 1) for item in items)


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
