"""One rank's cost for hand-written tasks up to 1,024 ranks, and SIMULATED weak scaling.

One real rank, in the middle of the job, plans and computes its share of a stencil on one core. The
other ranks and the network are played: they keep pace with it, and add no noise.
"""

import heapq
import itertools
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import mpi_jobs
import numpy as np
from harness import Targets, options, require, show

import starloom as sl
from starloom._core import defer

TILES, ROWS, COLUMNS = 8, 128, 4096  # for each rank
STEPS_FOR_A_CHECK = 20
LATENCY_S, BYTES_PER_S = 2e-6, 12.5e9 / 16  # 16 ranks share a node's 100 Gbit/s
HOP_S = 200e-6  # for a progress thread to wake and pass a meeting on to 32 others


class PlayedMailbox:
    """Each message comes in the time that the network needs. Every peer agrees with this rank."""

    moving = saw_failure = finished = False
    messages_sent = bytes_sent = 0

    def __init__(self, comm: Any, _chunk: int, _trace: None, on_control: Any) -> None:
        self._on_control, self._order = on_control, itertools.count()
        self._round_s = 2 * HOP_S * np.ceil(np.log2(comm.size) / 5)
        self._events: list[tuple[float, int, Callable[[], None]]] = []

    @property
    def due(self) -> bool:
        return bool(self._events)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time.perf_counter() + seconds, next(self._order), action))

    def send(self, array: Any, peer: int, key: int) -> None:
        self._after(3 * LATENCY_S + array.nbytes / BYTES_PER_S, defer().finish)

    def receive(self, array: Any, key: int) -> None:
        array[...] = np.arange(COLUMNS) % 7
        self._after(3 * LATENCY_S + array.nbytes / BYTES_PER_S, defer().finish)

    def send_control(self, peer: int, message: bytes) -> None:
        def answer(seconds: float, *reply: object) -> None:
            self._after(seconds, partial(self._on_control, pickle.dumps(reply)))

        topic, content = pickle.loads(message)
        if topic == "pair":
            answer(HOP_S, topic, (content[0], peer, *content[2:]))
        elif topic == "arrival":
            answer(self._round_s, "gathered", content[1])

    def poll(self, _attempts: int) -> bool:
        happened = False
        while self._events and self._events[0][0] <= time.perf_counter():
            happened = True
            heapq.heappop(self._events)[2]()
        return happened

    def activity(self) -> None:
        return None


def played_communicator(ranks: int) -> Any:
    from mpi4py import MPI

    from starloom.mpi import progress

    class Played(MPI.Intracomm):
        rank, size = ranks // 2, ranks

        def allgather(self, value: Any) -> list[Any]:
            return [value] * ranks

        def Dup(self, *_: Any) -> Any:
            return self

        def Split_type(self, *_: Any) -> Any:
            return MPI.COMM_SELF.Dup()

    vars(progress)["Mailbox"] = PlayedMailbox
    return Played(MPI.COMM_SELF)


@sl.task
def start(tile: sl.Out) -> None:
    tile[...] = np.arange(COLUMNS) % 7 + np.arange(ROWS)[:, None] ** 2


@sl.task
def relax(above: Any, tile: Any, below: Any, new: sl.Out) -> None:
    """It allocates nothing, since malloc's state would differ with the number of tiles."""
    np.add(tile[:-2], tile[2:], out=new[1:-1])
    np.add(above[0], tile[1], out=new[0])
    np.add(tile[-2], below[0], out=new[-1])
    new += tile
    new /= 3


def play(ranks: int, way: str, checks: int) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rt = sl.Runtime(1, 0, 0, comm=played_communicator(ranks) if ranks > 1 else None).open()
    count, first = TILES * ranks, TILES * rt.rank
    u, v = ([sl.empty((ROWS, COLUMNS), owner=i // TILES) for i in range(count)] for _ in "uv")
    near = sorted({i % count for i in range(first - 1, first + TILES + 1)})
    made = near if way == "pruned" else range(count)
    steps = [
        [(old[i - 1][-1:], old[i], old[(i + 1) % count][:1], new[i]) for i in made]
        for old, new in [(u, v), (v, u)]
    ]

    def run() -> tuple[float, float]:
        """The time that this thread takes to plan and submit, and that of everything."""
        begin, planning = time.perf_counter(), time.thread_time()
        for step in range(STEPS_FOR_A_CHECK):
            for arguments in steps[step % 2]:
                relax(*arguments)
        rt.drain()
        return time.thread_time() - planning, time.perf_counter() - begin

    with sl.mpi.pruning(u, v) if way != "compared" else nullcontext():
        for i in made:
            start(u[i])
        run()
        rows = np.arange(-STEPS_FOR_A_CHECK, STEPS_FOR_A_CHECK + 1) % ROWS
        expected = 1.0 * rows[:, None] ** 2 + np.arange(COLUMNS) % 7
        for _ in range(STEPS_FOR_A_CHECK):
            expected = (expected[:-2] + expected[2:] + expected[1:-1]) / 3
        middle = sl.data.owned.array_of(u[first + TILES // 2])[:1]
        require((middle == expected).all(), "the middle row")
        planning, step = np.median([run() for _ in range(checks)], axis=0) / STEPS_FOR_A_CHECK
    print(json.dumps({"planning": planning * 1e6, "step": step * 1e3}), flush=True)
    os._exit(0)  # there is no job to leave


def main() -> None:
    chosen = options(str(__doc__), rounds=3)
    checks, sizes = (1, (1, 2, 1024)) if chosen.smoke else (3, (1, 2, 32, 1024))
    cases = {f"{n} ranks": (n, "pruned") for n in sizes}
    if not chosen.smoke:
        cases |= {f"1024 ranks, all calls, {way}": (1024, way) for way in ("dropped", "compared")}
    command = [sys.executable, __file__, "play"]
    samples = [
        {name: mpi_jobs.run([*command, *case, checks]) for name, case in cases.items()}
        for _ in range(chosen.rounds)
    ]
    planning, step = (
        {name: float(np.median([each[name][figure] for each in samples])) for name in cases}
        for figure in ("planning", "step")
    )
    print(f"{TILES} tiles of {ROWS} by {COLUMNS} a rank; drain() every {STEPS_FOR_A_CHECK} steps")
    show("Planning a step, measured, us", planning)
    show("A step, SIMULATED network, ms", step)
    targets = Targets(enforced=not chosen.smoke)
    growth = planning["1024 ranks"] / planning["2 ranks"]
    targets.at_most("planning on 1,024 ranks against 2", growth, 1.25)
    efficiency = step["1 ranks"] / step["1024 ranks"]
    targets.at_least("SIMULATED weak scaling on 1,024 ranks", efficiency, 0.8)
    targets.report()


if __name__ == "__main__":
    if sys.argv[1:2] == ["play"]:
        play(int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    else:
        main()
