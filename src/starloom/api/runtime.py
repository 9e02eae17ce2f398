"""`sl.Runtime`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from starloom import _core
from starloom.api.options import AllOptions
from starloom.data.modes import MODES, Reduction, require_mode
from starloom.devices import cpu, discovery
from starloom.devices.registry import number_of
from starloom.runtime import lifecycle
from starloom.runtime.extension import Extension, Resources, Run
from starloom.runtime.options import DEFAULT_WINDOW, MAX_DEVICES, StrPath, device_counts
from starloom.runtime.policy import Policy
from starloom.signals import shielded

if TYPE_CHECKING:  # `import starloom` need not wait for these
    from concurrent.futures import Executor

    from starloom.costs.base import Costs
    from starloom.metering.calibration import Calibration
    from starloom.metering.counts import RunCounts
    from starloom.metering.extension import Metering
    from starloom.metering.learning import RunEnergy
    from starloom.models import Prediction
    from starloom.runtime.stats import Stats
    from starloom.simulation import Machine
    from starloom.tasks.task import Task


class Runtime:
    """Runs the tasks that are called while it is open.

    Use it in a `with` block, or call `open` and `close`. A runtime opens only once.

    Args:
        cpus: The number of CPU workers. By default, one for each core that the process may use. It
            may be 0 if there is a device.
        cuda: Use the first so many CUDA devices, by default all. The driver applies
            `CUDA_VISIBLE_DEVICES`, with its UUID and MIG forms.
        opencl: The same for OpenCL, GPUs first. By default, a device that is the CPU itself is left
            out, and so is an NVIDIA or AMD device when CUDA is in use.
        scheduler: The name of a built-in scheduler, or an `sl.Policy`.
        objective: What the scheduler `"auto"` minimises: `"time"`, `"energy"` or `"edp"`.
        device_memory: The bytes that each device may hold for arguments. By default 85% of its free
            memory, which leaves the rest for what bodies allocate.
        trace: A folder to record the run in.
        counters: The names of events to count for each task.
        comm: An mpi4py communicator, whose ranks share the run.
        simulate: An `sl.Machine` to run on in virtual time.
        check: Whether to look for code that breaks the rule of sequential results. This is slow.
        progress: Whether to show a progress bar, if standard error is a terminal.
        devices: The number of devices of any kind, as in `{"cuda": 2, "toy": 0}`. A kind that is
            left out has its default.
        memory: The budget in bytes for the data that the runtime owns. The rest goes to disk.
        spill_dir: The folder for the data that is beyond that budget.
        calibrate: `"auto"` uses the stored models and adds to them. `"force"` measures the links
            and whatever this run uses afresh, and replaces those entries. `"freeze"` uses the
            stored models, and neither tries nor learns anything.
        sample_log: A file that gets a line of JSON for every measured duration.
        comm_memory: The bytes of received copies that each rank may keep.
        window: How many unfinished tasks the program may run ahead by, 8,192 by default.
        stall_s: After so many seconds with no task finished, the runtime says what each pending
            task waits for. `None` turns that off.
        extensions: Objects that take part in the run as checking and MPI do. Their protocol may
            still change between releases.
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
        devices: Mapping[str, int | None] | None = None,
        memory: int | None = None,
        spill_dir: StrPath | None = None,
        calibrate: str | None = None,
        sample_log: StrPath | None = None,
        comm_memory: int | None = None,
        window: int = DEFAULT_WINDOW,
        stall_s: float | None = 60.0,
        extensions: Iterable[Extension] = (),
    ) -> None:
        devices = device_counts(devices, cuda=cuda, opencl=opencl)
        given = locals()  # each option is the argument of its name
        self._options = options = AllOptions(**{f.name: given[f.name] for f in fields(AllOptions)})
        self._extensions = list(extensions)
        for each in self._extensions:
            if not isinstance(each, Extension):
                raise TypeError(f"extensions takes Extension objects, not {each!r}")
        self._run: Run | None = None
        counts = (options.cpus, options.devices)
        if simulate is not None:
            options.simulate = machine = simulate.using(*counts, options.device_memory)
            resources = Resources(machine.cpus, ranks=machine.nodes)
        elif comm is not None:
            from starloom.mpi.cluster import Cluster

            cluster = Cluster(comm, options.comm_memory)
            self._extensions.append(cluster)
            resources = cluster.share(*counts)
        else:
            cpus = cpu.usable_cores() if options.cpus is None else options.cpus
            resources = Resources(cpus, discovery.select(options.devices))
        if not (resources.cpus or resources.devices or simulate):
            raise ValueError("cpus must be at least 1 when there is no accelerator")
        self._resources = resources._replace(devices=resources.devices[:MAX_DEVICES])

    def __repr__(self) -> str:
        run, machine = self._run, self._options.simulate
        devices = machine.devices if machine else run.devices if run else self._resources.devices
        workers = Counter(cpu=self.cpus) + Counter(device.kind for device in devices)
        facts = [" + ".join(f"{count} {kind}" for kind, count in workers.items())]
        if machine:
            facts.append(f"simulated on {self.ranks} node(s)")
        elif self.ranks > 1:
            facts.append(f"rank {self.rank} of {self.ranks}")
        state = "not open" if run is None else "closed" if run.session.closed else "open"
        if run:
            with suppress(RuntimeError):  # a forked child can't ask its parent's session
                submitted, finished, _, _ = run.session.counts()
                facts.append(f"{finished:,} of {submitted:,} tasks finished")
        return f"<starloom.Runtime {state}: {', '.join(facts)}>"

    @property
    def cpus(self) -> int:
        """The number of CPU workers."""
        return self._resources.cpus

    @property
    def rank(self) -> int:
        """This process's rank; 0 without MPI."""
        return self._resources.rank

    @property
    def ranks(self) -> int:
        """The number of ranks, or of simulated nodes."""
        return self._resources.ranks

    def open(self) -> Self:
        """Start the workers and take this program's task calls, until `close`."""
        self._open(shared=not _core.in_task())
        return self

    @shielded
    def close(self) -> None:
        """Wait for all tasks, stop the workers, and raise the earliest failure not yet seen."""
        if self._run:
            lifecycle.close_run(self._run, None)

    def __enter__(self) -> Self:
        return self.open()

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._run:
            lifecycle.close_run(self._run, error)

    def wait(self, *arrays: object) -> None:
        """Wait for the tasks on these arrays, or for all, and hand the data back to the caller."""
        self._run_to_wait_in("wait").operations.wait(arrays)

    def drain(self) -> None:
        """Wait for all tasks submitted so far, without handing any data back."""
        self._run_to_wait_in("drain").operations.drain()

    def acquire(self, data: object, mode: object = MODES["InOut"]) -> AbstractContextManager[Any]:
        """Use `data` in a `with` block, as a task with this mode would, while other tasks go on.

        The default mode is `sl.InOut`.
        """
        access = require_mode(mode, "the mode of acquire()")
        if access is MODES["Commute"] or isinstance(access, Reduction):
            access = MODES["InOut"]
        return self._run_to_wait_in("acquire").operations.acquire(data, access)

    def gather(self, data: object, root: int = 0) -> Any:
        """A copy of `data` on rank `root`, and None on the others. One process is rank 0."""
        return self._run_to_wait_in("gather").operations.gather(data, root)

    def executor(self) -> "Executor":
        """A `concurrent.futures.Executor` on this runtime's CPU workers."""
        from starloom.runtime.executor import RuntimeExecutor

        return RuntimeExecutor(self._opened("executor"))

    def stats(self) -> "Stats":
        """What has run so far. It also works after the runtime has closed."""
        from starloom.runtime.stats import Stats

        return lifecycle.stats_of(self._run) if self._run else Stats()

    def predict(
        self, task: "Task[Any]", /, *args: object, on: str = "cpu", **kwargs: object
    ) -> "Prediction | None":
        """What this call would take on that kind of device, or None if nothing is known.

        The answer is for the task's fastest implementation there. Nothing runs and no element is
        read, so `sl.empty` serves as an argument. It works before, inside and after the block.
        """
        from starloom.costs.calls import Call

        number_of(on)  # refuses an unknown kind
        costs = self._run.costs if self._run else self._costs_before_opening()
        return costs.predict(Call.of(task, args, kwargs), on)

    def energy(self) -> "RunEnergy":
        """What the meters have seen, split among the tasks. It also works on a closed runtime."""
        return self._metering("energy").energy()

    def counts(self) -> "RunCounts":
        """What `counters=` has counted, by kind of task. It also works on a closed runtime."""
        return self._metering("counts").counts()

    def calibrate_energy(
        self,
        task: "Task[Any]",
        /,
        *args: object,
        on: str = "cpu",
        device: int = 0,
        implementation: str | None = None,
        seconds: float | None = None,
        **kwargs: object,
    ) -> "Calibration":
        """Measure and store this call's joules, by repeating it on copies of its arguments.

        It waits for all tasks, measures the idle power, and runs one implementation over and over,
        on all CPU workers or on one accelerator. That batch takes 1 s or 20 of the meter's periods,
        whichever is longer, and the whole call about twice that. Name the `implementation` if the
        device has several. The result replaces the stored one.

        The arrays must be in host memory. They are copied, and so is any object that the task
        writes. What the body updates is reset before each run, and the energy of that is measured
        and subtracted. Other side effects of the body do repeat.
        """
        from starloom.metering.calibration import Request, calibrate

        run = self._run_to_wait_in("calibrate_energy")
        return calibrate(run, task, Request(args, kwargs, on, device, implementation), seconds)

    def credit_energy(
        self,
        task: "Task[Any]",
        /,
        *args: object,
        count: int | None = None,
        on: str = "cpu",
        device: int = 0,
        implementation: str | None = None,
        **kwargs: object,
    ) -> "AbstractContextManager[Calibration]":
        """Measure a `with` block on one device, and store it as `count` calls like this one.

        It measures the idle power first. The arguments only give the footprint. You may set `count`
        on the result inside the block instead.
        """
        from starloom.metering.calibration import Request, credit

        run = self._run_to_wait_in("credit_energy")
        return credit(run, task, Request(args, kwargs, on, device, implementation), count)

    def _open(self, shared: bool) -> Run:
        if self._run is not None:
            raise RuntimeError("a Runtime opens only once; make a new one")
        lifecycle.finish_outer_run()
        try:
            return self._start(shared)
        except BaseException as error:  # perhaps a signal that was held back until the end
            self._undo_opening(error)
            raise

    @shielded
    def _start(self, shared: bool) -> Run:
        from starloom.api.extensions import extensions_for

        extensions = list(extensions_for(self._options, self._resources, self._extensions))
        run = Run(self._options, self._resources, extensions)
        lifecycle.open_run(run, shared)
        self._run = run
        return run

    @shielded
    def _undo_opening(self, error: BaseException) -> None:
        if run := self._run:
            lifecycle.close_run(run, error)
            if run.session.closed and not run.is_distributed:  # so that the program can try again
                self._run = None

    def _opened(self, method: str) -> Run:
        if self._run is None:
            raise RuntimeError(
                f"{method}() needs a runtime that was opened: use `with sl.Runtime()`"
            )
        return self._run

    def _run_to_wait_in(self, method: str) -> Run:
        run = self._opened(method)
        run.refuse_inside_task(method)
        return run

    def _metering(self, method: str) -> "Metering":
        from starloom.metering.extension import Metering

        return Metering.of(self._opened(method))

    def _costs_before_opening(self) -> "Costs":
        if (machine := self._options.simulate) is not None:
            from starloom.simulation.costs import SimulatedCosts

            return SimulatedCosts(machine, "time")
        from starloom.costs.learned import LearnedCosts
        from starloom.models import Store

        return LearnedCosts([], Store(), "freeze", "time")
