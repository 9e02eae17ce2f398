"""`sl.Runtime`."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from starloom.devices import cpu, discovery
from starloom.devices.base import Device
from starloom.runtime import _core, cluster
from starloom.runtime.cluster import StandIns
from starloom.runtime.errors import DataLostError, DeadlockError
from starloom.runtime.failures import first_of, raise_unseen_failure, report_unseen_failures
from starloom.runtime.foreign import Resident, adopt
from starloom.runtime.measurements import Measurements
from starloom.runtime.modes import MODES, Reduction, require_mode
from starloom.runtime.options import DEFAULT_WINDOW, MAX_DEVICES, Options, StrPath
from starloom.runtime.policy import Policy
from starloom.runtime.registry import open_runtimes as open_runtimes
from starloom.runtime.registry import opened_by_this_thread
from starloom.runtime.stats import NOTHING_YET, Stats, gather_stats
from starloom.signals import interruptible, shielded, shielded_contextmanager

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from starloom.runtime.assembly import Assembly
    from starloom.runtime.checking.checker import Checker
    from starloom.runtime.offload.facade import Offload
    from starloom.simulation import Machine
    from starloom.trace.recording.writer import Writer


class Runtime(Measurements):
    """Runs the tasks that are called while it is open. Use it in a `with` block.

    `cpus`, `cuda` and `opencl` are how many of each to use; by default, what this process may use.
    `scheduler` is a name or a policy, and `objective` is "time", "energy" or "edp".
    `device_memory` caps each accelerator, in bytes. `trace` is a folder to record the run in, and
    `counters` names events to count for each task. `comm` is an MPI communicator. `simulate` is a
    machine to run on in virtual time. `calibrate` is "auto", "force" or "freeze", and `sample_log`
    a file for every measured duration. `window` is how many unfinished tasks the program may run
    ahead by. `check` looks for code that breaks the rule of sequential results, and is slow.
    `progress` shows a bar on a terminal. `stall_s` is how long nothing may progress, in seconds,
    before the runtime says what the pending tasks wait for; None turns that off.
    """

    def __init__(
        self,
        cpus: int | None = None,
        cuda: int | None = None,
        opencl: int | None = None,
        scheduler: str | Policy = "auto",
        objective: str = "time",
        device_memory: int | None = None,
        trace: StrPath | None = None,
        counters: Iterable[str] = (),
        comm: object = None,
        simulate: "Machine | None" = None,
        check: bool = False,
        progress: bool = False,
        *,
        calibrate: str | None = None,
        sample_log: StrPath | None = None,
        comm_memory: int | None = None,
        window: int = DEFAULT_WINDOW,
        stall_s: float | None = 60.0,
    ) -> None:
        self._options = options = Options(
            cpus=cpus,
            cuda=cuda,
            opencl=opencl,
            scheduler=scheduler,
            objective=objective,
            device_memory=device_memory,
            trace=trace,
            counters=counters,
            comm=comm,
            comm_memory=comm_memory,
            simulate=simulate,
            calibrate=calibrate,
            sample_log=sample_log,
            check=check,
            progress=progress,
            window=window,
            stall_s=stall_s,
        )
        counts = (options.cpus, options.cuda, options.opencl)
        self._cluster = None if comm is None else cluster.join(comm, options.comm_memory)
        self._machine = None if simulate is None else simulate.using(*counts, options.device_memory)
        devices: Sequence[Device] = ()
        self._sharers = 1
        if self._machine:
            self._cpus = self._machine.cpus
        elif self._cluster:
            self._cpus, devices, self._sharers = self._cluster.share(*counts)
        else:
            self._cpus = cpu.usable_cores() if options.cpus is None else options.cpus
            devices = discovery.select(options.cuda, options.opencl)
        self._devices = list(devices)[:MAX_DEVICES]
        if not (self._cpus or self._devices or self._machine):
            raise ValueError("cpus must be at least 1 when there is no accelerator")
        self._parts: Assembly | None = None
        self._session: _core.Session | None = None
        self._offload: Offload | None = None
        self._trace: Writer | None = None
        self._checker: Checker | None = None

    @property
    def cpus(self) -> int:
        """The number of CPU workers."""
        return self._cpus

    @property
    def rank(self) -> int:
        """This process's rank; 0 without MPI."""
        return self._cluster.rank if self._cluster else 0

    @property
    def ranks(self) -> int:
        """The number of ranks, or of simulated nodes."""
        if self._machine:
            return self._machine.nodes
        return self._cluster.size if self._cluster else 1

    def open(self) -> Self:
        """Start the workers and take this program's task calls, until `close`."""
        return self._start(shared=not _core.in_task())

    @shielded
    def close(self) -> None:
        """Wait for all tasks, stop the workers, and raise the earliest failure not yet seen."""
        self._finish(None)

    def __enter__(self) -> Self:
        return self.open()

    @shielded
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish(error)

    def wait(self, *arrays: object) -> None:
        """Wait for the tasks on these arrays, or for all, and hand the data back to the caller."""
        arrays = tuple(a._contents() if hasattr(a, "_contents") else a for a in arrays)
        if self._cluster:
            self._session_for("wait")
            self._cluster.wait(arrays)
        else:
            self._wait_here(*arrays)
        if self._checker:
            shielded(self._checker.after_wait)()

    def drain(self) -> None:
        """Wait for all tasks submitted so far, without handing any data back."""
        if self._cluster:
            self._session_for("drain")
            self._cluster.drain()
        else:
            self._drain_here()
        if self._checker:
            shielded(self._checker.after_wait)(drained=True)

    def acquire(self, data: object, mode: object = MODES["InOut"]) -> AbstractContextManager[Any]:
        """Use `data` directly, as a task with this mode would, while other tasks go on."""
        if self._cluster:
            self._session_for("acquire")
            return self._cluster.acquire(data, mode)
        return self._acquire_here(data, mode)

    def gather(self, data: object, root: int = 0) -> Any:
        """A copy of `data` on rank `root`, and None on the others. One process is rank 0."""
        if self._cluster:
            self._session_for("gather")
            return self._cluster.gather(data, root)
        if root != 0:
            raise ValueError(f"root={root!r} is not a rank of this run, which has only rank 0")
        if (assemble := getattr(data, "_gather_here", None)) is not None:
            return assemble(self)
        with self._acquire_here(data, MODES["In"]) as array:
            return array if self._machine else copy.deepcopy(array)  # a simulation reads nothing

    def executor(self) -> "Executor":
        """A `concurrent.futures.Executor` on this runtime's CPU workers."""
        from starloom.runtime.executor import RuntimeExecutor

        return RuntimeExecutor(self)

    def _wait_here(self, *arrays: object) -> None:
        self._settle_here(*arrays)
        raise_unseen_failure(self._session_for("wait"))

    def _settle_here(self, *arrays: object, stand_ins: StandIns = None) -> None:
        session = self._session_for("wait")
        try:
            if arrays:
                self._hand_back(arrays, MODES["Out"], stand_ins)
                session.wait_for_callbacks()
            else:
                self._drain(session)
                session.forgive()
                if self._checker:
                    shielded(self._checker.release)(None)
                if self._offload:
                    self._offload.settle(None, hand_back=True)
        except DataLostError as loss:
            raise first_of(session.take_failure(), loss)  # noqa: B904

    def _drain_here(self) -> None:
        session = self._session_for("drain")
        self._drain(session)
        raise_unseen_failure(session)

    def _drain(self, session: _core.Session) -> None:
        session.drain()
        if self._parts and not session.closed:  # a runtime may stay open for days
            self._parts.costs.save(last=False)

    @shielded_contextmanager
    def _acquire_here(
        self, data: object, mode: object, stand_ins: StandIns = None
    ) -> Iterator[Any]:
        access = require_mode(mode, "the mode of acquire()")
        if access is MODES["Commute"] or isinstance(access, Reduction):
            access = MODES["InOut"]
        lease = interruptible(self._session_for("acquire").lease)(
            data, access, "acquire()", checked=True, stand_ins=stand_ins
        )
        residents = [array for array in lease.arrays if isinstance(array, Resident)]
        try:
            if residents and self._offload:
                interruptible(self._offload.settle)(residents, hand_back=False)
            with self._checker.acquired(lease, access) if self._checker else nullcontext():
                yield lease.value
        finally:
            try:
                for resident in residents:  # waiting tasks must follow what the block enqueued
                    adopt(resident.original)
            finally:
                lease.release()

    def stats(self) -> Stats:
        """What has run so far. It also works after the runtime has closed."""
        return (
            gather_stats(self._parts, self._cluster) if self._parts else copy.deepcopy(NOTHING_YET)
        )

    def _hand_back(self, data: object, mode: object, stand_ins: StandIns = None) -> None:
        """With Out, bad data counts as good again. With InOut, it raises."""
        lease = self._session_for("wait").lease(
            data, mode, "the result", checked=False, stand_ins=stand_ins
        )
        try:
            if self._checker:
                shielded(self._checker.release)(lease.arrays)
            if self._offload:
                self._offload.settle(lease.arrays, hand_back=True)
        finally:
            lease.release()

    def _start(self, shared: bool) -> Self:
        if self._session is not None:
            raise RuntimeError("a Runtime opens only once; make a new one")
        outer = opened_by_this_thread()
        if outer is not None:
            interruptible(outer.drain)()  # the two don't see each other's tasks or replicas
            if outer._checker:
                shielded(outer._checker.release)(None)
            if outer._offload:
                outer._offload.settle(None, hand_back=True)
        try:
            self._assemble(shared)
        except BaseException as error:  # perhaps a signal that was held back until the end
            self._undo_opening(error)
            raise
        return self

    @shielded
    def _assemble(self, shared: bool) -> None:
        from starloom.runtime.assembly import Assembly  # `import starloom` need not wait for it

        checks = self._options.check and self._machine is None  # a simulation runs no bodies
        if checks:
            from starloom.runtime.checking.checker import Checker

        try:
            self._devices = discovery.open_devices(
                self._devices, self._options.cuda, self._options.opencl
            )
            if not (self._cpus or self._devices or self._machine):
                raise RuntimeError("cpus=0 needs an accelerator, and none could be opened")
            self._parts = parts = Assembly(
                self._options,
                self._cpus,
                self._devices,
                self._sharers,
                self._machine,
                self._cluster,
            )
        except BaseException as error:
            if self._cluster:
                self._cluster.refuse(error)
            raise
        self._session, self._offload, self._trace = parts.session, parts.offload, parts.trace
        open_runtimes[parts.session] = self
        parts.session.open(shared)
        if self._cluster:
            try:
                self._cluster.attach(self, parts.session)
            except BaseException as error:
                with parts.records:
                    self._finish_here(error)
                raise
        if checks:  # now, so that it gets each call before the cluster's router does
            self._checker = Checker(parts.session, self._cpus, self._devices, parts.offload)

    @shielded
    def _undo_opening(self, error: BaseException) -> None:
        if self._session is None or self._session.closed:
            return
        self._finish(error)
        if self._session.closed and not self._cluster:  # so that the program can try again
            self._parts = self._session = self._offload = self._trace = self._checker = None

    @shielded
    def _finish(self, error: BaseException | None, at_exit: bool = False) -> None:
        if self._parts is None:
            return
        session = self._parts.session
        try:
            if self._checker and not isinstance(error, KeyboardInterrupt):
                self._checker.take_last_look()
            if self._cluster and not (session.closed or session.inherited):
                interruptible(self._cluster.finish)(error, at_exit)
            else:
                self._finish_here(error, at_exit)
        except BaseException as raised:
            if self._checker:
                self._checker.report(raised)
            raise
        else:
            if self._checker:
                self._checker.report(error)
        finally:
            if session.closed and not session.inherited:
                self._parts.records.close()

    @shielded
    def _finish_here(self, error: BaseException | None, at_exit: bool = False) -> None:
        session = self._session
        if session is None or self._parts is None or session.closed:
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
            if session.closed and open_runtimes.pop(session, None) and not session.inherited:
                self._parts.cleanup.close()
        if not session.inherited:
            loss = self._offload.final_loss if self._offload else None
            report_unseen_failures(session, loss, error)

    def _session_for(self, method: str) -> _core.Session:
        if self._session is None:
            raise RuntimeError(
                f"{method}() needs a runtime that was opened: use `with sl.Runtime()`"
            )
        if self._session.runs_this_thread and _core.in_task():
            raise DeadlockError(
                f"{method}() can't be used inside a task: it would wait for that task. "
                "Calls made inside a task have finished when they return."
            )
        return self._session
