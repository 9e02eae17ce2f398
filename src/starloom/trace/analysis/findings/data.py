"""Findings on moving data."""

import numpy as np

from starloom.trace import disk
from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.findings.remedies import remedy
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.arrays import find_rows
from starloom.trace.model import known, numbers
from starloom.trace.recording import reader
from starloom.trace.text import counted, ns_text, short, size

_MOST_FETCHES = 1.5  # of each byte, before it counts as thrash
_SLOW_MESSAGE_NS, _SLOW_NETWORK = 1e6, 80e6  # in bytes a second; gigabit Ethernet does better


def transfer_bound(analysis: Analysis, explained: float) -> Finding | None:
    run = analysis.run
    whole = analysis.cost("transfers") - analysis.cost("disk")
    cost = whole - explained
    if cost < NOTABLE * run.makespan:
        return None
    waited = float((analysis.parts["transfers"] - analysis.parts["disk"]).sum())
    evidence = (
        f"Workers waited {ns_text(waited)} for data, and computed for "
        f"{ns_text(analysis.parts['computing'].sum())}."
    )
    copies = known(run.trace.transfers, "start", "end")
    copying = Spans.of(*run.spans(copies)).total
    moved = int(numbers(copies["bytes"]).sum())
    title = "The run is bound by transfers"
    if analysis.cost("messages") > whole / 2:
        messages = known(run.trace.messages, "sent", "received")
        moved = int(numbers(messages["bytes"]).sum())
        sent, received = run.times(messages, "sent"), run.times(messages, "received")
        delay, under_way = np.median(received - sent), Spans.of(sent, received).total
        title += " between ranks"
        evidence += (
            f" {counted(len(messages), 'message')} carried {size(moved)}, and took "
            f"{ns_text(delay)} each at the median."
        )
        advice = (
            "Choose owners so that tasks find their inputs on their own rank, such as a 2-D "
            "block-cyclic layout, and use larger tiles, which need fewer bytes per operation."
        )
        rate = moved / max(under_way, 1) * 1e9
        if (
            delay > _SLOW_MESSAGE_NS
            and 0 < rate < _SLOW_NETWORK
            and not run.trace.metadata.simulated
        ):
            evidence += f" That is {size(rate)}/s, so their size hardly explains their time."
            advice = (
                "Check that each rank has a free core for the thread that communicates, that MPI "
                "uses the fast network, and that receivers ask for their data in time. "
                f"If all that holds: {advice[0].lower()}{advice[1:]}"
            )
    else:
        if copying:
            evidence += (
                f" {counted(len(copies), 'transfer')} moved {size(moved)} in {ns_text(copying)}, "
                f"at {size(moved / copying * 1e9)}/s."
            )
        advice = remedy(run, "copy")
    facts = {"waited_s": waited / 1e9, "bytes": moved}
    return Finding("transfer_bound", title, evidence, advice, cost / 1e9, facts)


def spilling(analysis: Analysis) -> Finding | None:
    run, cost = analysis.run, analysis.cost("disk")
    if cost < NOTABLE * run.makespan or not (total := disk.traffic(run.trace)):
        return None
    waits, before = run.in_state(reader.TRANSFER_WAIT), np.zeros(len(run))
    for worker, rows in zip(run.workers, run.rows_of_worker, strict=True):
        rows = rows[run.start[rows].argsort(kind="stable")]
        since = np.minimum(np.r_[0, run.end[rows]][:-1], run.start[rows])
        before[rows] = waits.of(worker).within(since, run.start[rows])
    names, phrase = heaviest_names(run, before > 0, before[before > 0])
    waited = float(analysis.parts["disk"].sum())
    ranks = sorted(disk.traffic_by_rank(run.trace))
    where = f" on {len(ranks)} of {len(run.ranks)} ranks" * (len(run.ranks) > 1)
    return Finding(
        "spilling",
        "The data does not fit the memory budget",
        f"Arrays were spilled to the disk{where}, with {disk.volume(total)}. Workers waited "
        f"{ns_text(waited)} for that, mostly before {phrase}, and computed for "
        f"{ns_text(analysis.parts['computing'].sum())}.",
        "If the machine has room, raise the budget with Runtime(memory=) or `starloom run "
        "--memory`. Otherwise delete arrays that are no longer needed, use a narrower type, or "
        "set spill_dir= or STARLOOM_SPILL_DIR to a faster local disk.",
        cost / 1e9,
        {**total, "waited_s": waited / 1e9, "tasks": names, "ranks": ranks},
    )


def eviction_thrash(analysis: Analysis) -> Finding | None:
    """Streaming through a small memory once is not thrash. Fetching the same bytes again is."""
    run = analysis.run
    evictions = known(run.trace.evictions, "memory")
    places = evictions.group_by(["rank", "memory"]).aggregate([("bytes", "sum"), ([], "count_all")])
    capacities = {(m["rank"], m["memory"]): m["capacity"] for m in run.trace.memories.to_pylist()}
    copies = known(run.trace.transfers, "start", "end")
    starts, ends = run.spans(copies)
    found = []
    for place in places.to_pylist():
        rank, memory = place["rank"], place["memory"]
        workers = [i for i, w in enumerate(run.workers) if (w.rank, w.memory) == (rank, memory)]
        here = numbers(copies["rank"]) == rank
        inward = here & (numbers(copies["to_memory"], -1) == memory)
        outward = here & (numbers(copies["from_memory"], -1) == memory)
        fetched, evicted = int(numbers(copies["bytes"])[inward].sum()), place["bytes_sum"] or 0
        needed = _bytes_used(run, workers) if workers else 0
        if not needed or fetched < _MOST_FETCHES * needed:
            continue
        # Data that another memory changed is fetched again too, whatever the capacity.
        wasted = min(fetched - needed, evicted) / fetched
        moving = Spans.of(starts[inward | outward], ends[inward | outward]).total
        spare = run.makespan - analysis.parts["computing"][workers].mean()
        cost = min(wasted * max(moving, analysis.parts["transfers"][workers].mean()), spare)
        if wasted < 1 - 1 / _MOST_FETCHES or cost < NOTABLE / 2 * run.makespan:
            continue
        name, capacity = run.memory_name(rank, memory), capacities.get((rank, memory))
        name = short(name) + (f" on rank {rank}" if len(run.ranks) > 1 else "")
        more = remedy(run, "device_memory")
        found.append(
            Finding(
                "eviction_thrash",
                f"Evictions thrash the memory of {name}",
                f"Its tasks use {size(needed)} of data"
                + (f" and it holds {size(capacity)}" if capacity else "")
                + f". After {counted(place['count_all'], 'eviction')}, {size(fetched)} had been "
                f"fetched: each byte {fetched / needed:.1f} times.",
                f"{more}, or reorder the tasks to finish with one block of data before the next.",
                cost / 1e9,
                {
                    "memory": name,
                    "evictions": place["count_all"],
                    "fetched_bytes": fetched,
                    "working_set_bytes": needed,
                    "capacity_bytes": capacity,
                },
            )
        )
    return max(found, key=lambda finding: finding.cost_s, default=None)


def _bytes_used(run: Run, workers: list[int]) -> int:
    accesses, data = run.trace.accesses, run.trace.data
    rows = run.row_of(numbers(accesses["rank"]), numbers(accesses["task"], -1))
    mine = (rows >= 0) & np.isin(run.worker[rows], workers)
    regions = np.unique(numbers(accesses["region"])[mine])
    ranks = np.full(len(regions), run.workers[workers[0]].rank)
    found = find_rows((numbers(data["rank"]), numbers(data["region"])), (ranks, regions))
    return int(numbers(data["bytes"])[found[found >= 0]].sum())
