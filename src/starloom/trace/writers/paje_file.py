"""A Paje file in the making. It collects the times of lines, sorts those, and then renders them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from starloom.trace.arrays import Array, groups
from starloom.trace.model import Trace
from starloom.trace.paje_names import SIMULATED, escaped
from starloom.trace.timeline import extent
from starloom.trace.writers.columns import BATCH_ROWS, Part, flat, join, milliseconds
from starloom.trace.writers.paje_header import DESTROY, SET_VARIABLE, header

_FEW = 4096

# Given some rows, what follows the time on each one's line.
Render = Callable[[Array], pa.Array]


def quoted(text: str) -> str:
    return f'"{escaped(text)}"'


def tabs(*fields: Part) -> pa.Array:
    return join(*(part for field in fields for part in ("\t", field)))


def each_container(make: Callable[..., str], *keys: Array) -> pa.Array:
    """The alias of each row's container, which `make` creates from the row's keys."""
    codes = np.zeros(len(keys[0]), np.int64)
    aliases: list[str] = []
    for key, rows in groups(*keys):
        codes[rows] = len(aliases)
        aliases.append(make(*key))
    return pa.array(aliases, pa.string()).take(codes)


class PajeFile:
    def __init__(self, trace: Trace) -> None:
        self.zero, self._last = extent(trace)
        self.has_ranks = trace.metadata.ranks != (0,)
        self.definitions = list(header())
        if trace.metadata.simulated:
            self.definitions.insert(1, SIMULATED)
        self._containers = {"MPIroot": "7\t0.0\tMPIroot\tMPIP\t0\troot"}
        self._sources: list[tuple[Array, Array, Render]] = []

    def add(self, ids: int | Array, times: Array, render: Render) -> None:
        """Lines at equal times stay in the order in which they were added."""
        if not len(times):
            return
        if len(times) <= _FEW:  # rendering has a fixed cost, too high to pay for each batch
            render = render(np.arange(len(times))).take
        self._sources.append((np.broadcast_to(np.asarray(ids, np.int8), len(times)), times, render))

    def variable(self, container: str, kind: str, times: Array, values: Array) -> None:
        self.add(SET_VARIABLE, times, lambda rows: tabs(container, kind, values[rows]))

    def container(self, rank: int, alias: str, kind: str, parent: str, name: str) -> str:
        """Creates it if it is new, and returns its full alias."""
        prefix = f"{rank}_" * self.has_ranks
        line = f"7\t0.0\t{prefix}{alias}\t{kind}\t{parent}\t{prefix}{name}"
        self._containers.setdefault(prefix + alias, line)
        return prefix + alias

    def program(self, rank: int) -> str:
        return self.container(rank, "p", "P", "MPIroot", "program")

    def scheduler(self, rank: int) -> str:
        return self.container(rank, "sched", "Sc", self.program(rank), "scheduler")

    def communicator(self, rank: int) -> str:
        return self.container(rank, "mpict", "MPICt", self.program(rank), "mpict")

    def user_thread(self, rank: int, which: str) -> str:
        return self.container(rank, f"u{which}", "UT", self.program(rank), f"UserThread{which}")

    def node(self, rank: int, memory: int) -> str:
        return self.container(rank, f"mn{memory}", "Mn", self.program(rank), f"MEMNODE{memory}")

    def manager(self, rank: int, memory: int) -> str:
        parent = self.node(rank, memory)
        return self.container(rank, f"mm{memory}", "Mm", parent, f"MEMMANAGER{memory}")

    def content(self) -> Iterator[Any]:
        yield "\n".join([*self.definitions, *self._containers.values(), ""]).encode()
        times = np.concatenate([np.zeros(0, np.int64), *(each[1] for each in self._sources)])
        firsts = np.cumsum([0, *(len(each[1]) for each in self._sources)])
        order = np.argsort(times, kind="stable")
        for at in range(0, len(order), 4 * BATCH_ROWS):
            wanted = order[at : at + 4 * BATCH_ROWS]
            ids, texts, places = [], [], []
            for (source,), where in groups(np.searchsorted(firsts, wanted, side="right") - 1):
                rows = wanted[where] - firsts[source]
                ids.append(self._sources[source][0][rows])
                texts.append(self._sources[source][2](rows))
                places.append(where)
            back = np.argsort(np.concatenate(places))
            when, text = milliseconds(times[wanted] - self.zero), pa.concat_arrays(texts).take(back)
            yield flat(join(np.concatenate(ids)[back], "\t", when, text, "\n"))
        end = milliseconds(np.array([times.max(initial=self._last) - self.zero]))
        yield flat(join(f"{DESTROY}\t", end, "\tMPIroot\tMPIP\n"))
