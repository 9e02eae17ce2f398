"""Sets up the simulated run of a graph, and notes where it may mislead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from starloom.models import Link
from starloom.replay.graph.costs import GraphCosts
from starloom.replay.graph.delays import own_delays, recorded_network
from starloom.replay.graph.flows import Flows
from starloom.replay.graph.layouts import layouts
from starloom.replay.graph.links import USUAL_LINK
from starloom.replay.graph.program import GraphProgram
from starloom.replay.graph.recorded import GraphRun
from starloom.replay.running import (
    Recorded,
    Replay,
    WhatIf,
    costs_note,
    scheduler_for,
    simulated,
    with_workers,
)
from starloom.runtime.stats import Stats
from starloom.simulation import Machine
from starloom.trace.arrays import Ints, Reals
from starloom.trace.model import Trace, numbers
from starloom.trace.text import seconds, size

RECORDED_ORDER = "recorded order"
# Messages that keep their own lateness are measured against the quickest tenth.
_UNHINDERED = 0.1
_NOTABLE_SHARE = 0.1  # of the time in tasks


def replay_graph(trace: Trace, name: str, wanted: WhatIf) -> Replay:
    if wanted.device_memory is not None:
        raise ValueError(
            "--device-memory needs Starloom's trace of one rank, replayed on one node. No other "
            "says which data stays on a device."
        )
    run = GraphRun(trace, name)
    is_dealt = (wanted.nodes or (wanted.machine or run.machine).nodes) != run.nodes
    changes = wanted.machine, wanted.latency_s, wanted.bytes_per_s
    has_own_messages = not is_dealt and all(change is None for change in changes)
    measured = recorded_network(run, _UNHINDERED if has_own_messages else 0.5)
    run.machine = run.machine.replace(network=measured or USUAL_LINK)
    target = _machine(run, wanted)
    flows = Flows(run)
    needs_sizes = is_dealt or target.devices or run.machine.devices or trace.metadata.simulated
    nbytes = flows.nbytes if needs_sizes else run.message_bytes

    delays = np.zeros(run.size)  # a described machine has its own overhead
    if wanted.machine is None:
        delays = own_delays(run, nbytes, has_own_messages)
    own_seconds = run.end - run.start + delays

    # The trace shows what the scheduler chose for these workers. StarPU's does not name it.
    has_own_workers = not (is_dealt or wanted.machine or wanted.cpus is not None or wanted.devices)
    follows_trace = wanted.scheduler is None and (has_own_workers or not run.is_ours)
    if follows_trace:
        scheduler, notes = "auto", list[str]()
        label = run.scheduler if run.is_ours else RECORDED_ORDER
        priorities = -run.start.argsort(kind="stable").argsort()
    else:
        scheduler, notes = scheduler_for(wanted, run.scheduler)
        label, priorities = scheduler, run.padded(numbers(trace.tasks["priority"]))
    confined = run.ran & run.is_scarce[run.worker] & has_own_workers
    program = GraphProgram(run, nbytes, own_seconds, priorities, confined)
    costs = GraphCosts(run, own_seconds, target, pinned=follows_trace and has_own_workers)

    def play(node: Ints, records: bool) -> Stats:
        submit = partial(program.submit, costs=costs, machine=target, node=node)
        folder = wanted.trace if records else None
        stats = simulated(target, scheduler, run.window, folder, submit, hands_back=False)
        for kind, count in program.bookkeeping.items():
            stats.tasks_by_device[kind] -= count
        return stats

    choices = (
        layouts(run, flows, program.phase, target.nodes) if is_dealt else {"as recorded": run.node}
    )
    tried = {how: play(node, len(choices) == 1) for how, node in choices.items()}
    best = min(tried, key=lambda how: tried[how].makespan_s)
    if len(choices) > 1:
        notes.append(
            f"The trace does not say who would own the data on {target.nodes} nodes. It was dealt "
            f"out by its work, {best}; your own layout may do better or worse."
        )
        if wanted.trace:
            play(choices[best], records=True)
    notes += _notes(run, wanted, target, measured, delays)
    notes += costs_note(wanted, costs.from_trace)
    return Replay(
        Recorded(run.makespan_s, run.scheduler, run.machine),
        target,
        label,
        tried[best],
        [*(note.message for note in trace.notes), *notes],
    )


def _machine(run: GraphRun, wanted: WhatIf) -> Machine:
    machine = with_workers(run.machine, wanted)
    network = machine.network or run.machine.network
    assert network is not None
    changes = {"latency_s": wanted.latency_s, "bytes_per_s": wanted.bytes_per_s}
    network = replace(network, **{key: x for key, x in changes.items() if x is not None})
    return machine.replace(nodes=wanted.nodes or machine.nodes, network=network)


def _notes(
    run: GraphRun, wanted: WhatIf, target: Machine, measured: Link | None, delays: Reals
) -> Iterator[str]:
    is_stated = wanted.bytes_per_s or (wanted.machine and wanted.machine.network)
    if target.nodes > run.nodes and measured is None and not is_stated and target.network:
        link = f"{seconds(target.network.latency_s)} and {size(target.network.bytes_per_s)}/s"
        yield (
            f"The trace has no message to time, so the network is taken to have {link}. "
            "Give yours with --latency and --bandwidth."
        )
    lengths, tasks = run.end - run.start, run.trace.tasks
    if (share := delays.sum() / ((lengths + delays).sum() or 1)) > _NOTABLE_SHARE:
        yield (
            "Each task keeps the delay with which it started, from overhead, late messages or "
            f"shared cores. That is {share:.0%} of the tasks' time here, and may differ elsewhere."
        )
    python = run.padded(numbers(tasks["interpreted"], False) & ~numbers(tasks["serial"], False))
    if target.cpus > run.machine.cpus and lengths[python].sum() > _NOTABLE_SHARE * lengths.sum():
        yield "The replay assumes that Python bodies release the GIL, unless they took turns."
