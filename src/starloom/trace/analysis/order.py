"""What the task graph says: the critical path, and when each task could have started."""

from dataclasses import dataclass

import numpy as np

from starloom.trace.analysis.run import Run
from starloom.trace.arrays import Ints, number_keys
from starloom.trace.model import known, matching, numbers
from starloom.trace.recording._native import Graph

_PASS_ON = np.iinfo(np.int64).min
_LIST_EVERY_EDGE = ("starloom", "fxt")  # so having none means that the tasks are independent


@dataclass(frozen=True)
class Order:
    path: Ints  # rows of the run
    produced: Ints  # when a task's last input was computed, and sent if need be
    arrived: Ints  # when it was on the task's rank


def find_order(run: Run, work: Ints, without: str | None = None) -> Order | str:
    """`work` is each task's weight on a path. Gives the reason if the order is not known.

    `without` is a kind of dependency to leave out.
    """
    edges = known(run.trace.dependencies, "from_task", "to_task")
    if without:
        edges = edges.filter(~matching(edges, "kind", without))
    local = not matching(edges, "kind", "message").all()
    if not (local or run.streams or run.trace.metadata.format in _LIST_EVERY_EDGE):
        return "The trace holds no dependencies, so the critical path is unknown."
    messages = known(run.trace.messages, "sent", "received", "to_task")
    ends = [(edges, "from"), (edges, "to"), (messages, "to")]
    nodes = number_keys(
        np.concatenate([run.rank, *(numbers(table[f"{end}_rank"]) for table, end in ends)]),
        np.concatenate([run.id, *(numbers(table[f"{end}_task"]) for table, end in ends)]),
    )
    count = int(nodes.max()) + 1
    tasks, earlier, later, receivers = np.split(nodes, np.cumsum([len(run), *[len(edges)] * 2]))
    distinct = earlier != later
    graph = Graph(count, earlier[distinct], later[distinct])
    if not graph.acyclic:
        return "The trace's dependencies form a cycle, so the critical path is unknown."

    def by_node(values: Ints, elsewhere: int) -> Ints:
        spread = np.full(count, elsewhere)
        spread[tasks] = values
        return spread

    def released(by_messages: str | None) -> Ints:
        floor = np.zeros(count, np.int64)
        if by_messages:
            np.maximum.at(floor, receivers, run.times(messages, by_messages))
        return np.minimum(graph.released(by_node(run.end, _PASS_ON), floor)[tasks], run.start)

    path = by_node(np.arange(len(run)), -1)[graph.longest_path(by_node(work, 0))]
    # Starloom sends as soon as the program has asked, so a late send means a late sender. In
    # other tools it mostly means a slow communication thread.
    produced = released("sent" if run.is_native else None)
    return Order(path[path >= 0], produced, released("received") if len(messages) else produced)
