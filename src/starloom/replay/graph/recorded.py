"""A trace as one graph of tasks, in an order in which one program could submit them."""

import heapq
from collections import Counter

import numpy as np
import pyarrow as pa

from starloom.replay.graph.links import USUAL_LINK, device_links
from starloom.runtime.options import DEFAULT_WINDOW
from starloom.simulation import Machine, MachineDevice
from starloom.trace.arrays import NOWHERE, Array, Ints, Reals, find_rows, pick, rows_by_group
from starloom.trace.errors import TraceError
from starloom.trace.graph import task_graph
from starloom.trace.model import Trace, known, numbers, texts
from starloom.trace.summarising import task_times
from starloom.trace.windows import active_stretches, elapsed

_KINDS = {"cpu": "cpu", "cuda": "cuda", "hip": "cuda", "opencl": "opencl"}  # of StarPU's workers


class GraphRun:
    """Times are seconds from the start of the makespan.

    Arrays have a row for each task, and then for each join. A row that never `ran` only carries
    order. `before`, `after`, `received` and `message_bytes` have a row for each edge.
    """

    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, facts = trace, trace.metadata
        self.is_ours = facts.format == "starloom"
        self._require_tasks(name)
        tasks, graph = trace.tasks, task_graph(trace)
        self.before, self.after = numbers(graph["before"]), numbers(graph["after"])
        self.size = (
            int(max(len(tasks) - 1, self.before.max(initial=0), self.after.max(initial=0))) + 1
        )
        valid = [numbers(tasks[column].is_valid()) for column in ("start", "end", "worker")]
        self.ran = self.padded(np.logical_and.reduce(valid))

        ran = known(tasks, "start", "end", "worker")
        self._counted = active_stretches(trace, *task_times(trace, ran))
        self.start = self.padded(self.times(tasks, "start")) * self.ran
        self.end = np.maximum(self.start, self.padded(self.times(tasks, "end")) * self.ran)
        self.submitted = self.padded(self.times(tasks, "submitted"))
        self.submitted[self.ran] = np.minimum(self.submitted, self.start)[self.ran]
        self.makespan_s = float(self.end.max())
        self.scheduler = facts.scheduler or ("auto" if self.is_ours else "StarPU")
        self.window = int(facts.extra.get("window") or DEFAULT_WINDOW)
        if not self.is_ours:  # nothing held its program back
            self.window = self.size

        self._place_tasks(name)
        message = numbers(graph["message"], NOWHERE)
        self.is_message = message != NOWHERE
        self.received = pick(self.times(trace.messages, "received"), message, 0)
        self.message_bytes = pick(numbers(trace.messages["bytes"]).clip(1), message, 0)
        self._receivers = pick(self.node_of_rank(numbers(trace.messages["to_rank"])), message)
        self.edges_into = rows_by_group(self.after, self.size)
        self._sort(name)

    def _require_tasks(self, name: str) -> None:
        facts = self.trace.metadata
        if facts.format in ("kineto", "chrome") or not (
            facts.format in ("starloom", "fxt") or len(self.trace.dependencies)
        ):
            raise TraceError(
                f"{name} is a {facts.format} trace, which does not say what its tasks depend on. "
                "Traces from sl.Runtime(trace=...) can be replayed, and StarPU's prof_file_* files."
            )
        if not len(known(self.trace.tasks, "start", "end", "worker")):
            ranks = f" is a run on {facts.world_size} ranks that" * ((facts.world_size or 1) > 1)
            raise TraceError(
                f"{name}{ranks} holds no finished task, so there is nothing to replay."
            )

    def padded(self, values: Array) -> Array:
        """A column of the tasks, with zeros for the joins."""
        return np.concatenate([values, np.zeros(self.size - len(values), values.dtype)])

    def times(self, table: pa.Table, column: str) -> Reals:
        """What is unknown, or earlier, is at the start. Pauses in the recording do not count."""
        times = numbers(table[column], int(self._counted[0][0]))
        return np.asarray(elapsed(*self._counted, times).clip(0) / 1e9)

    def node_of_rank(self, ranks: Array) -> Ints:
        known_ranks = np.array(self.trace.metadata.ranks)
        return np.asarray(known_ranks.searchsorted(ranks).clip(max=len(known_ranks) - 1))

    def _place_tasks(self, name: str) -> None:
        """A simulation writes all its nodes as one rank, with their workers one after another."""
        tasks, workers, facts = self.trace.tasks, self.trace.workers, self.trace.metadata
        played = int(facts.extra.get("nodes") or 1) if facts.simulated and self.is_ours else 1
        self.nodes = played * len(facts.ranks)
        node = self.node_of_rank(numbers(workers["rank"]))
        if played > 1:
            node = np.arange(len(workers)) * played // max(len(workers), 1)
        codes, labels = texts(workers, "kind")
        kinds = [_KINDS.get(labels[code], labels[code]) for code in codes]
        keys = [[numbers(table[key]) for key in ("rank", "worker")] for table in (workers, tasks)]
        self.worker = self.padded(find_rows(*keys))  # a row of `workers`
        if (self.worker[self.ran] == NOWHERE).any():
            raise TraceError(f"{name} has tasks on a worker that it does not describe.")
        if not self.is_ours and (others := set(kinds) - set(_KINDS)):
            raise TraceError(f"{name} has workers of the kind {min(others)!r}, which has no model.")
        self.node: Ints = np.where(self.ran, node[self.worker], 0)
        self.kinds = list(dict.fromkeys(["cpu", *kinds]))
        self.kind: Ints = (
            np.array([self.kinds.index(kind) for kind in kinds])[self.worker] * self.ran
        )

        self._describe_machine(list(zip(node.tolist(), kinds, strict=True)))

    def _describe_machine(self, workers: list[tuple[int, str]]) -> None:
        """From each worker's node and kind. All nodes get as many of a kind as any had."""
        counts, most = Counter(workers), dict.fromkeys(self.kinds, 0)
        for (_, kind), count in counts.items():
            most[kind] = max(most[kind], count)
        self.is_scarce = np.array([counts[worker] < most[worker[1]] for worker in workers])
        devices = []
        for kind in self.kinds[1:]:
            links = device_links(self.trace, np.array([own == kind for _, own in workers]))
            devices += [MachineDevice(kind, f"{kind}{at}", *links) for at in range(most[kind])]
        self.machine = Machine(most["cpu"], tuple(devices), nodes=self.nodes, network=USUAL_LINK)

    def _sort(self, name: str) -> None:
        """Ranks run ahead of each other, so a task is `released` with the last that it needs."""
        missing = np.bincount(self.after, minlength=self.size).tolist()
        leaving = self.before.argsort(kind="stable")
        bounds = self.before[leaving].searchsorted(np.arange(self.size + 1)).tolist()
        followers, released = self.after[leaving].tolist(), self.submitted.tolist()
        ready = [(released[row], row) for row in range(self.size) if not missing[row]]
        heapq.heapify(ready)
        order = []
        while ready:
            time, row = heapq.heappop(ready)
            order.append(row)
            for later in followers[bounds[row] : bounds[row + 1]]:
                released[later] = max(released[later], time)
                missing[later] -= 1
                if not missing[later]:
                    heapq.heappush(ready, (released[later], later))
        if len(order) < self.size:
            raise TraceError(f"{name} is damaged: its tasks depend on each other in a circle.")
        self.order, self.released = np.array(order), np.array(released)
        for row in self.order[~self.ran[self.order]].tolist():
            if len(edges := self.edges_into[row]):
                receiver, sources = self._receivers[edges].max(), self.before[edges]
                self.node[row] = self.node[sources[0]] if receiver == NOWHERE else receiver
                self.end[row] = max(self.end[sources].max(), self.received[edges].max())
            self.start[row] = self.end[row] = max(self.end[row], self.released[row])
