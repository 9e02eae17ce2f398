"""The extension for a runtime that has a communicator: how the ranks open and close it."""

import sys
import uuid
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from mpi4py import MPI

from starloom import _core
from starloom._core import Future
from starloom.data.modes import MODES
from starloom.data.owned import Data
from starloom.devices.discovery import Counts
from starloom.errors import DependencyError
from starloom.mpi import clocks, hooks, resources, shutdown
from starloom.mpi._ranks import NOWHERE, Router, install
from starloom.mpi.errors import LEFT_WITH, PATIENCE_S, EarlyEnd, RankError, Report, summary
from starloom.mpi.operations import ClusterOperations
from starloom.mpi.progress import ProgressThread
from starloom.mpi.transfers import Transfers
from starloom.runtime.extension import Extension, Operations, Resources, Run
from starloom.runtime.stats import Stats
from starloom.signals import interruptible

install(hooks, Data, Future, _core.state_lock, _core.surveyor)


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
        self._trace = run.trace
        shutdown.unopened.discard(self.run_id)
        self._synchronised = any(self._start_together(self._trace is not None, None))
        self._comm = self._comm.Dup()
        if self._synchronised:
            clocks.synchronise(self._comm, self._trace, 0)
        self._progress = progress = ProgressThread(self._comm, session, self._trace)
        transfers = Transfers(session, progress, self._budgets[self.rank])
        router = session.router = Router(self.rank, self._budgets, transfers)
        progress.start(router)
        self.operations = ClusterOperations(
            run, router, progress, transfers, self._finish, min(self._budgets)
        )

    def wrap(self, inner: Operations) -> Operations:
        self._inner = inner
        return self.operations

    def amend(self, stats: Stats) -> Stats:
        mailbox = self._progress.mailbox
        moved = stats.bytes_moved + mailbox.bytes_sent
        return replace(stats, bytes_moved=moved, messages_sent=mailbox.messages_sent)

    def abort(self, error: BaseException) -> None:
        """The other ranks raise it too, in `start`."""
        shutdown.unopened.discard(self.run_id)
        self._start_together(None, error)

    def _finish(self, error: BaseException | None, at_exit: bool) -> None:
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
            if not self._progress.closing:  # else Ctrl-C cut an earlier attempt short
                self._meet_at_the_end(leaving)
        except BaseException as problem:
            raised = problem
        self._progress.close()
        early_end = self._progress.early_end
        if early_end:
            self._session.cancel_unstarted()
            raised = _outcome(early_end, self.rank, leaving, raised)
        elif raised and leaving and not isinstance(raised, KeyboardInterrupt):
            leaving.add_note(f"A task failed too: {summary(raised)}")
            raised = None
        try:
            if self._synchronised and not early_end:
                clocks.synchronise(self._comm, self._trace, 1)
            self._inner.finish(raised or leaving, at_exit)
        finally:
            self._release(bool(early_end), at_exit)
        if raised:
            raise self.operations.with_rank(raised)
        if leaving:
            self.operations.with_rank(leaving)

    def _start_together(self, value: object, problem: BaseException | None) -> list[Any]:
        """Every rank's value, unless one has a problem, which all then raise."""
        report = None if problem is None else Report.of(problem, self.rank)
        values, reports = zip(*self._comm.allgather((value, report)), strict=True)
        if any(reports):
            raise problem or next(filter(None, reports)).exception()
        return list(values)

    def _meet_at_the_end(self, leaving: BaseException | None) -> None:
        """Leaving is a call like any other. If all ranks leave alike, their tasks still finish."""
        with self._progress.ending_run_on_error():
            if leaving is None:
                self.operations.step("the end of the block", NOWHERE)
            elif isinstance(leaving, KeyboardInterrupt):
                return self._progress.leave_with(leaving)
            else:
                site = LEFT_WITH + summary(leaving)
                self.operations.router.perform("leaving", site, NOWHERE, None, MODES["In"], None)
                try:
                    self._progress.allgather(timeout_s=PATIENCE_S)
                except TimeoutError:
                    return self._progress.leave_with(leaving)
            self.operations.router.stop(hooks.closed)
        self.operations.barrier(self._session.drain, failures_from=0)

    def _release(self, ended_early: bool, at_exit: bool) -> None:
        self.operations.router.close()
        del self.operations.transfers, self.operations.meetings
        if not ended_early:
            return self._comm.Free()
        shutdown.note_departure(self._comm)
        if at_exit:
            shutdown.abort_unless_all_have_left()


def _outcome(
    early_end: EarlyEnd, rank: int, leaving: BaseException | None, raised: BaseException | None
) -> BaseException | None:
    """What a rank raises when the run has ended early; None to let `leaving` go on."""
    if raised and (isinstance(raised, KeyboardInterrupt) or not leaving):
        return raised
    # These are only the early end's effects on this rank's tasks.
    if not leaving or (
        early_end.rank != rank and isinstance(leaving, DependencyError | CancelledError)
    ):
        return early_end.exception()
    if early_end.rank != rank and not isinstance(leaving, RankError):
        leaving.add_note(f"Also, {early_end.text}")
    return None
