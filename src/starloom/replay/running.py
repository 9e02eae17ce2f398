"""What both kinds of replay share: the question, the simulated run, and the answer."""

import dataclasses
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from starloom import _core
from starloom.devices.discovery import Counts
from starloom.runtime import lifecycle
from starloom.runtime.extension import Resources, Run
from starloom.runtime.options import MAX_DEVICES, SCHEDULERS, Options
from starloom.runtime.stats import Stats
from starloom.simulation import Machine
from starloom.simulation.extension import Simulation
from starloom.tracing.recorder import TraceRecorder


@dataclass(frozen=True)
class WhatIf:
    """What is None is as it was recorded."""

    machine: Machine | None = None
    scheduler: str | None = None
    cpus: int | None = None
    devices: Counts = field(default_factory=dict)
    device_memory: int | None = None
    nodes: int | None = None
    latency_s: float | None = None  # of the network
    bytes_per_s: float | None = None
    trace: Path | None = None  # where to record the replay


@dataclass(frozen=True)
class Recorded:
    makespan_s: float
    scheduler: str
    machine: Machine


@dataclass(frozen=True)
class Replay:
    recorded: Recorded
    machine: Machine
    scheduler: str
    stats: Stats
    notes: list[str]


def with_workers(recorded: Machine, wanted: WhatIf) -> Machine:
    """A further device is like the last recorded one of its kind, and has no direct links."""
    if wanted.machine is not None:
        return wanted.machine.using(wanted.cpus, wanted.devices, None)
    devices = list(recorded.devices)
    for kind, count in wanted.devices.items():
        alike = [device for device in devices if device.kind == kind]
        if count and not alike:
            raise ValueError(
                f"the recorded run had no {kind} device. Describe one in a --machine file."
            )
        for number in range(len(alike), min(count, MAX_DEVICES)):
            devices.append(dataclasses.replace(alike[-1], name=f"{kind}{number}"))
    return recorded.replace(devices=devices).using(wanted.cpus, wanted.devices, None)


def scheduler_for(wanted: WhatIf, recorded: str) -> tuple[str, list[str]]:
    """With a note if the recorded one can't be had."""
    if wanted.scheduler or recorded in SCHEDULERS:
        return wanted.scheduler or recorded, []
    return "auto", [f"The run's own policy, {recorded}, is not in the trace: this is auto."]


def costs_note(wanted: WhatIf, from_trace: Collection[str]) -> list[str]:
    if wanted.machine is None or not from_trace:
        return []
    tasks = ", ".join(sorted(from_trace))
    return [f"The machine has no cost for these, so they take their recorded time: {tasks}."]


def simulated(
    machine: Machine,
    scheduler: str,
    window: int,
    trace: Path | None,
    submit: Callable[[_core.Session], None],
    hands_back: bool = True,
) -> Stats:
    """Without `hands_back`, the copies that bring data home at the end do not count."""
    # Not sl.Runtime: STARLOOM_TRACE is for programs, and may name this very trace.
    options = Options(
        cpus=None, scheduler=scheduler, objective="time", calibrate="freeze", window=window
    )
    extensions = [Simulation(machine), *([TraceRecorder(trace)] if trace else [])]
    run = Run(options, Resources(machine.cpus), extensions)
    lifecycle.finish_outer_run()
    with ExitStack() as stack:
        lifecycle.open_run(run, shared=False)
        stack.push(lambda _, error, __: lifecycle.close_run(run, error))
        submit(run.session)
        if not hands_back:
            return lifecycle.stats_of(run)
    return lifecycle.stats_of(run)
