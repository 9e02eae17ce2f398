"""Submits the graph to the simulator. What a task sends is data that its node owns."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.owned import Data
from starloom.replay.graph.costs import GraphCosts
from starloom.replay.graph.recorded import GraphRun
from starloom.replay.graph.waits import program_steps
from starloom.replay.stand_ins import StandIns
from starloom.simulation import Machine
from starloom.trace.arrays import Flags, Ints, Reals
from starloom.trace.model import numbers
from starloom.trace.recording import layout

_BYTE = np.dtype(np.uint8)
_FIRST = 2**31 - 1  # a priority
_GIL = -1  # beside the numbers of workers


class GraphProgram:
    """`nbytes` is for each edge, and the other arrays for each task.

    A task that is `confined` takes turns with the others of its recorded worker.
    """

    def __init__(
        self, run: GraphRun, nbytes: Ints, seconds: Reals, priorities: Ints, confined: Flags
    ) -> None:
        self._run, self._nbytes, self._seconds = run, nbytes, seconds.tolist()
        self._priorities, self._steps = priorities.tolist(), program_steps(run)
        self.bookkeeping: dict[str, int] = {}  # tasks of its own in the last `submit`, by kind
        self.phase = np.zeros(run.size, np.int64)  # how often the program has waited before it
        self.phase[run.order] = np.cumsum(self._steps[1] > 0)
        # What each task must have to itself on its node.
        self._turns = defaultdict[int, list[int]](list)
        for row in np.flatnonzero(numbers(run.trace.tasks["serial"], False)).tolist():
            self._turns[row].append(_GIL)
        for row in np.flatnonzero(confined).tolist():
            self._turns[row].append(int(run.worker[row]))

    def submit(
        self, session: _core.Session, costs: GraphCosts, machine: Machine, node: Ints
    ) -> None:
        run, nodes = self._run, node.tolist()
        crosses = (node[run.before] != node[run.after]) | bool(machine.devices)
        sources, sizes = run.before.tolist(), (self._nbytes * crosses).tolist()
        readers = Counter(value for value in zip(sources, sizes, strict=True) if value[1])
        made = defaultdict[int, list[int]](list)
        for row, size in readers:
            made[row].append(size)
        values: dict[tuple[int, int], Data] = {}
        futures: list[_core.Future[Any] | None] = [None] * run.size
        # A cluster has no queue for the runtime's own jobs, so a join is a task of no length.
        stand_ins = StandIns(has_cpus=False)
        joins_on = "cpu" if machine.cpus else machine.devices[0].kind
        by_end, awaited, pauses = (column.tolist() for column in self._steps)
        waited = 0
        turns = sorted({(nodes[row], turn) for row, own in self._turns.items() for turn in own})
        tokens = {turn: Data((1,), _BYTE, turn[0]) for turn in turns}
        for token in tokens.values():
            stand_ins.find(None, bytes([layout.OUT]))[0].options(on=joins_on)(0, token)
        self.bookkeeping = {joins_on: len(tokens) + int((~run.ran).sum())}

        for row, count, pause in zip(run.order.tolist(), awaited, pauses, strict=True):
            for earlier in by_end[waited:count]:
                if (future := futures[earlier]) is not None:
                    future.done()  # which waits, in a simulation
            waited, here = max(waited, count), nodes[row]

            # What it writes decides where it runs, so it writes something.
            written = [Data((size,), _BYTE, here) for size in made[row] or [0]]
            values.update(zip(((row, size) for size in made.pop(row)), written, strict=False))
            read, after = [], []
            for edge in run.edges_into[row].tolist():
                if not (value := (sources[edge], sizes[edge]))[1]:
                    after.append(futures[sources[edge]])
                    continue
                readers[value] -= 1
                read.append(values[value] if readers[value] else values.pop(value))
            held = [tokens[here, turn] for turn in self._turns.get(row, ())]

            call, places = costs.call(row) if run.ran[row] else (None, 0)
            modes = [layout.OUT] * len(written) + [layout.IN] * len(read)
            task, index = stand_ins.find(call, bytes(modes + [layout.COMMUTE] * len(held)))
            priority, on = (self._priorities[row], None) if call else (_FIRST, joins_on)
            chosen = task.options(priority=priority, after=after, on=on)
            session.replay(pause, places, self._seconds[row] if call else math.nan)
            futures[row] = chosen(index, *written, *read, *held)
        session.drain()
