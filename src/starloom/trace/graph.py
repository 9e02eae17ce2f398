"""The task graph, between rows of the `tasks` table."""

import numpy as np
import pyarrow as pa

from starloom.trace.arrays import NOWHERE, Array, find_rows, label, null_if_negative, ranges
from starloom.trace.model import Trace, numbers

_GROWTH = 8
_SPARE_EDGES = 1_000_000
_EDGES_PER_STEP = 50  # what a step costs in itself, so that a very long chain also stays


def task_graph(trace: Trace) -> pa.Table:
    """Each edge once: `before` and `after` are rows of `tasks`, and `message` one of `messages`.

    A path through bookkeeping, such as a send and its receive, becomes one edge. But where
    large groups wait for each other, that would square the edges. Then all bookkeeping stays, as
    nodes numbered from `len(tasks)`.
    """
    edges, tasks = trace.dependencies, trace.tasks
    rank, task = (
        np.concatenate([numbers(edges[f"from_{name}"]), numbers(edges[f"to_{name}"])])
        for name in ("rank", "task")
    )
    node = find_rows([numbers(tasks["rank"]), numbers(tasks["id"])], [rank, task])
    hidden = node == NOWHERE
    node[hidden] = len(tasks) + label(rank[hidden], task[hidden])
    graph = np.stack([*np.split(node, 2), numbers(edges["message"], NOWHERE)])
    if hidden.any():
        graph = _contract(graph, len(tasks))
    before, after, message = _distinct(graph[:, graph[0] != graph[1]])
    return pa.table({"before": before, "after": after, "message": null_if_negative(message)})


def _distinct(graph: Array) -> Array:
    """Sorted by `after`, then `before`. Of parallel edges, the last message stays."""
    graph = graph[:, np.lexsort((graph[2], graph[0], graph[1]))]
    last = np.ones(graph.shape[1], bool)
    last[:-1] = (graph[:2, 1:] != graph[:2, :-1]).any(axis=0)
    return graph[:, last]


def _contract(graph: Array, tasks: int) -> Array:
    """Walks back from each task until it meets other tasks. Nodes from `tasks` up are hidden."""
    into_hidden = _distinct(_without_cycles(graph[:, graph[1] >= tasks]))
    frontier = graph[:, graph[1] < tasks]
    done = []
    budget = _GROWTH * graph.shape[1] + _SPARE_EDGES
    while frontier.size:
        arrived = frontier[0] < tasks
        done.append(frontier[:, arrived])
        hidden, after, message = frontier[:, ~arrived]
        first = np.searchsorted(into_hidden[1], hidden)
        counts = np.searchsorted(into_hidden[1], hidden, side="right") - first
        if (budget := budget - counts.sum() - _EDGES_PER_STEP) < 0:
            return graph
        which, rows = ranges(first, first + counts)
        message = message[which]
        message = np.where(message == NOWHERE, into_hidden[2, rows], message)
        frontier = _distinct(np.stack([into_hidden[0, rows], after[which], message]))
    return np.concatenate([frontier, *done], axis=1)


def _without_cycles(graph: Array) -> Array:
    """Drops cycles, which only a damaged trace has, since the walk back would never end."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes = int(graph[:2].max(initial=0)) + 1
    matrix = coo_array((np.ones(graph.shape[1]), (graph[0], graph[1])), (nodes, nodes))
    component = connected_components(matrix, connection="strong")[1]
    return graph[:, component[graph[0]] != component[graph[1]]]
