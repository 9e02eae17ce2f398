"""Deals a run's data to another number of nodes. A task goes with the data that it writes."""

import heapq
from collections import Counter, defaultdict

import numpy as np

from starloom.replay.graph.flows import Datum, Flows
from starloom.replay.graph.recorded import GraphRun
from starloom.trace.arrays import Ints, Reals

_IMBALANCE = 1.05  # that a node may take on to keep data together


def layouts(run: GraphRun, flows: Flows, phase: Ints, nodes: int) -> dict[str, Ints]:
    """Each task's node, in each of the ways that a programmer might try."""
    if nodes == 1:
        return {"on one node": np.zeros(run.size, np.int64)}
    datum = _numbered(run, flows.homes(), phase)
    work = np.bincount(datum, run.end - run.start).astype(np.float64)
    ends = datum[run.before].tolist(), datum[run.after].tolist(), flows.nbytes.tolist()
    traffic = defaultdict[int, Counter[int]](Counter)  # with the data that are dealt before it
    for one, other, nbytes in zip(*ends, strict=True):
        if one != other and nbytes:
            traffic[max(one, other)][min(one, other)] += nbytes
    return {
        "in turn": _deal(work, nodes, {})[datum],
        "with neighbours together": _deal(work, nodes, traffic)[datum],
    }


def _numbered(run: GraphRun, homes: list[Datum], phase: Ints) -> Ints:
    """In the order of their first use, with the recorded nodes taking turns in each phase."""
    seen = Counter[tuple[int, int]]()
    position: dict[Datum, tuple[int, int, int]] = {}
    for row in np.lexsort((np.arange(run.size), run.submitted)).tolist():
        if homes[row] not in position:
            key = int(phase[row]), int(run.node[row])
            position[homes[row]] = key[0], seen[key], key[1]
            seen[key] += 1
    number = {datum: at for at, datum in enumerate(sorted(position, key=position.__getitem__))}
    return np.array([number[datum] for datum in homes])


def _deal(work: Reals, nodes: int, traffic: dict[int, Counter[int]]) -> Ints:
    """To the node that it exchanges most with, if that has room, or else to the least loaded."""
    fair = _IMBALANCE * work.sum() / nodes
    loads, owners = [0.0] * nodes, list[int]()
    lightest = [(0.0, node) for node in range(nodes)]
    for datum, seconds in enumerate(work.tolist()):
        near = Counter[int]()
        for other, nbytes in traffic.get(datum, {}).items():
            near[owners[other]] += nbytes
        while lightest[0][0] != loads[lightest[0][1]]:  # outdated
            heapq.heappop(lightest)
        roomy = (node for node, _ in near.most_common() if loads[node] + seconds <= fair)
        owners.append(node := next(roomy, lightest[0][1]))
        loads[node] += seconds
        heapq.heappush(lightest, (loads[node], node))
    return np.array(owners)
