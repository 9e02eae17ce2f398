"""The recorded network, and the time before each task that the simulator's rules don't explain."""

import numpy as np

from starloom.models import Link
from starloom.replay.graph.links import fitted
from starloom.replay.graph.recorded import GraphRun
from starloom.trace.arrays import Flags, Ints, Reals, groups, number_keys
from starloom.trace.model import known, numbers


def _messages(run: GraphRun, nbytes: Ints) -> tuple[Ints, Ints, Reals]:
    """The edges between nodes, the message of each, and when each message could leave."""
    edges = np.flatnonzero((run.node[run.before] != run.node[run.after]) & (nbytes > 0))
    message = number_keys(run.before[edges], nbytes[edges], run.node[run.after[edges]])
    leaves = np.full(message.max(initial=-1) + 1, np.inf)
    ready = np.maximum(run.end[run.before[edges]], run.released[run.after[edges]])
    np.minimum.at(leaves, message, ready)
    return edges, message, leaves


def recorded_network(run: GraphRun, level: float) -> Link | None:
    """A message's time counts from when the one before it had left both interfaces."""
    if run.trace.metadata.simulated and run.is_ours:  # its messages are copies between hosts
        copies = known(run.trace.transfers, "start", "end", "bytes")
        places = len(run.machine.devices) + 1
        copies = copies.filter(
            numbers(copies["from_memory"]) // places != numbers(copies["to_memory"]) // places
        )
        seconds = run.times(copies, "end") - run.times(copies, "start")
        return fitted(numbers(copies["bytes"]), seconds) if len(copies) else None
    edges, message, leaves = _messages(run, run.message_bytes)
    if not len(edges):
        return None
    edges = edges[np.unique(message, return_index=True)[1]]
    received, seconds = run.received[edges], np.zeros(len(edges))
    sending, receiving = np.zeros((2, run.nodes))
    ends = run.node[run.before[edges]], run.node[run.after[edges]]
    for at in received.argsort().tolist():
        source, target = ends[0][at], ends[1][at]
        seconds[at] = received[at] - max(leaves[at], sending[source], receiving[target])
        sending[source] = receiving[target] = received[at]
    return fitted(run.message_bytes[edges], seconds, level)


def own_delays(run: GraphRun, nbytes: Ints, as_recorded: bool) -> Reals:
    """From when each task could have started until it did.

    That is the runtime's overhead, and a core that the system gave to others. `as_recorded` adds
    how much later than the network's usual time its messages came.
    """
    arrives = run.end[run.before]
    edges, message, leaves = _messages(run, nbytes)
    arrives[edges] = _arrivals(run, nbytes, edges, message, leaves)[message]
    if not as_recorded:
        arrives = np.maximum(arrives, run.received)
    arrives += _copies_s(run, nbytes)
    could = np.maximum(run.released, _free(run))
    np.maximum.at(could, run.after, arrives)
    if run.trace.metadata.simulated and not as_recorded:  # its overhead is inside its tasks
        return np.zeros(run.size)
    return np.asarray((run.start - could).clip(0) * run.ran)


def _arrivals(run: GraphRun, nbytes: Ints, edges: Ints, message: Ints, leaves: Reals) -> Reals:
    """By the simulator's rule, in native/sim/timeline.cpp."""
    network = run.machine.network
    assert network is not None
    edges = edges[np.unique(message, return_index=True)[1]]
    on_wire_s = nbytes[edges] / network.bytes_per_s
    times = leaves.copy()
    free = np.zeros(run.nodes)
    for at in leaves.argsort(kind="stable").tolist():
        node = run.node[run.before[edges[at]]]
        times[at] = free[node] = max(times[at], free[node]) + on_wire_s[at]
    free[:] = 0
    for at in times.argsort(kind="stable").tolist():
        node = run.node[run.after[edges[at]]]
        times[at] = free[node] = max(times[at], free[node] + on_wire_s[at])
    return times + network.latency_s


def _copies_s(run: GraphRun, nbytes: Ints) -> Reals:
    """To bring each edge's data from one device and to another."""
    seconds = np.zeros(len(nbytes))
    moves = (nbytes > 0) & (run.worker[run.before] != run.worker[run.after])
    for device in {device.kind: device for device in run.machine.devices}.values():
        for link, rows in ((device.download, run.before), (device.upload, run.after)):
            there = moves & (run.kind[rows] == run.kinds.index(device.kind))
            seconds += there * (link.latency_s + nbytes / link.bytes_per_s)
    return seconds


def _free(run: GraphRun) -> Reals:
    """When each task's worker was free, and with it the GIL or the cores that it needed."""
    free, ran = np.zeros(run.size), np.flatnonzero(run.ran)

    def follow(key: Ints, these: Flags, those: Flags) -> None:
        for _, rows in groups(key[ran]) if these.any() and those.any() else ():
            own, others = ran[rows][these[ran[rows]]], ran[rows][those[ran[rows]]]
            ends = np.r_[0, np.sort(run.end[others])]
            latest = ends[ends.searchsorted(run.start[own], "right") - 1]
            free[own] = np.maximum(free[own], latest)

    tasks = run.trace.tasks
    serial, wide = (
        run.padded(numbers(tasks["serial"], False)),
        run.padded(numbers(tasks["cores"]) > 1),
    )
    follow(run.worker, run.ran, run.ran)
    follow(run.node, serial, serial)
    follow(run.node, wide, run.ran)
    follow(run.node, run.ran, wide)
    return free
