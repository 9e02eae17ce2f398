"""Chooses the kind of replay. Starloom's trace of one rank has the program's very calls."""

from functools import partial
from pathlib import Path
from typing import Any

from starloom.replay.costs import ReplayCosts
from starloom.replay.gil import gil_notes
from starloom.replay.graph.simulate import replay_graph
from starloom.replay.program import Program
from starloom.replay.recorded import RecordedRun, as_trace_errors, one_rank
from starloom.replay.running import (
    Recorded,
    Replay,
    WhatIf,
    costs_note,
    scheduler_for,
    simulated,
    with_workers,
)
from starloom.trace.loading import load


def replay(*paths: Path, **changes: Any) -> Replay:
    """`changes` are the fields of `WhatIf`. Raises `TraceError` or `ValueError`."""
    wanted = WhatIf(**changes)
    with as_trace_errors(paths[0]):
        found = one_rank(paths[0]) if len(paths) == 1 and (wanted.nodes or 1) == 1 else None
        run = found and RecordedRun(paths[0], *found)
        program = run and Program(run)
    if not (run and program):
        return replay_graph(load(*paths), str(paths[0]), wanted)

    target = with_workers(run.machine, wanted)
    if target.nodes > 1 and not wanted.nodes:
        raise ValueError(
            f"the machine has {target.nodes} nodes, and a trace of one rank does not say which "
            f"would own each array. Add --nodes {target.nodes} to have them dealt out."
        )
    target = target.replace(nodes=1)
    if wanted.device_memory is not None:
        target = target.replace(device_memory=wanted.device_memory)
    scheduler, notes = scheduler_for(wanted, run.scheduler)
    costs = ReplayCosts(run, target)
    submit = partial(program.submit, costs=costs)
    stats = simulated(target, scheduler, run.window, wanted.trace, submit)

    if run.objective != "time":
        notes.append(f"The run's objective was {run.objective}, and the replay's is time.")
    notes += gil_notes(
        run.file, run.tasks, run.serial, (run.cpus, run.scheduler), (target.cpus, scheduler)
    )
    notes = [*run.notes, *notes, *costs_note(wanted, costs.from_trace)]
    recorded = Recorded(run.makespan_s, run.scheduler, run.machine)
    return Replay(recorded, target, scheduler, stats, notes)
