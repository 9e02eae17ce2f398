"""Sets up the simulated run of a replay, and notes where it may mislead."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from starloom.devices.discovery import Counts
from starloom.replay.costs import ReplayCosts
from starloom.replay.gil import gil_notes
from starloom.replay.program import Program
from starloom.replay.recorded import RecordedRun, as_trace_errors
from starloom.runtime import lifecycle
from starloom.runtime.extension import Resources, Run
from starloom.runtime.options import SCHEDULERS, Options
from starloom.runtime.stats import Stats
from starloom.simulation import Machine
from starloom.simulation.extension import Simulation
from starloom.tracing.recorder import TraceRecorder


@dataclass(frozen=True)
class Replay:
    recorded: RecordedRun
    machine: Machine
    scheduler: str
    stats: Stats
    notes: list[str]


def replay(
    path: Path,
    machine: Machine | None = None,
    *,
    scheduler: str | None = None,
    cpus: int | None = None,
    devices: Counts | None = None,
    device_memory: int | None = None,
    trace: Path | None = None,
) -> Replay:
    """What is not given is as it was recorded. Raises `TraceError` or `ValueError`."""
    if machine is not None and machine.nodes > 1:
        raise ValueError(
            f"the machine has {machine.nodes} nodes, and a trace does not say which would own each "
            "array. Run the program itself with sl.Runtime(simulate=machine)."
        )
    with as_trace_errors(path):
        run = RecordedRun(path)
        program = Program(run)
    if machine is None:
        target = run.machine_with(cpus, devices or {})
    else:
        target = machine.using(cpus, devices or {}, None)
    if device_memory is not None:
        target = target.replace(device_memory=device_memory)
    chosen = scheduler or (run.scheduler if run.scheduler in SCHEDULERS else "auto")

    costs = ReplayCosts(run, target)
    # Not sl.Runtime: STARLOOM_TRACE is for programs, and may name this very trace.
    options = Options(
        cpus=None, scheduler=chosen, objective="time", calibrate="freeze", window=run.window
    )
    extensions = [Simulation(target), *([TraceRecorder(trace)] if trace else [])]
    simulated = Run(options, Resources(target.cpus), extensions)
    lifecycle.finish_outer_run()
    with ExitStack() as stack:
        lifecycle.open_run(simulated, shared=False)
        stack.push(lambda _, error, __: lifecycle.close_run(simulated, error))
        program.submit(simulated.session, costs)

    notes = list(run.notes)
    if scheduler is None and chosen != run.scheduler:
        notes.append(f"The run's own policy, {run.scheduler}, is not in the trace: this is auto.")
    if run.objective != "time":
        notes.append(f"The run's objective was {run.objective}, and the replay's is time.")
    notes += gil_notes(
        run.file, run.tasks, run.serial, (run.cpus, run.scheduler), (target.cpus, chosen)
    )
    if machine is not None and costs.from_trace:
        tasks = ", ".join(sorted(costs.from_trace))
        notes.append(
            f"The machine has no cost for these, so they take their recorded time: {tasks}."
        )
    return Replay(run, target, chosen, lifecycle.stats_of(simulated), notes)
