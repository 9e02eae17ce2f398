"""One rank's cost as a stencil grows to 1,024 ranks, and SIMULATED weak scaling.

One real rank, in the middle of the job, plans and computes its share on one core. The other ranks
and the network are played: they keep pace with it, and add no noise.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import mpi_jobs
import numpy
from harness import Targets, options, require, show
from split_stencil import relax

import starloom.numpy as np
from starloom._core import arrays as native
from starloom.api import default_run

COLUMNS, STEPS_FOR_A_CHECK = 4096, 20
LATENCY_S, BYTES_PER_S = 2e-6, 12.5e9 / 16  # 16 ranks share a node's 100 Gbit/s


def join(library: str, ranks: int) -> None:
    network = ctypes.CDLL(library)
    for name, value in {"latency_s": LATENCY_S, "bytes_per_s": BYTES_PER_S, "ranks": ranks}.items():
        ctypes.c_double.in_dll(network, name).value = value
    names = ("Isend", "Irecv", "Iprobe", "Iallreduce", "Ibcast", "Test", "Abort")
    given = {
        f"MPI_{n}": ctypes.cast(network[f"MPI_{n}"], ctypes.c_void_p).value or 0 for n in names
    }
    given |= {"MPI_Issend": given["MPI_Isend"], "BYTE": 1, "INT64_T": 8}
    given |= dict.fromkeys(["comm", "MAX", "BOR", "ANY_SOURCE"], 0)
    native.join_ranks(given | {"rank": ranks // 2, "ranks": ranks}, 1 << 30, lambda *_: "")


def play(library: str, ranks: int, rows: int, checks: int) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    default_run.share_node(1)
    if ranks > 1:
        join(library, ranks)
    u = np.zeros((rows * ranks, COLUMNS))
    u += numpy.arange(COLUMNS) % 7

    def run() -> tuple[float, float]:
        """The time that this thread takes to record, plan and submit, and that of everything."""
        start, planning = time.perf_counter(), time.thread_time()
        for _ in range(STEPS_FOR_A_CHECK):
            relax(u)
        native.settle_everything()
        planning = time.thread_time() - planning
        abs(u).sum()
        return planning, time.perf_counter() - start

    run()
    expected = numpy.zeros((2 * STEPS_FOR_A_CHECK + 3, COLUMNS)) + numpy.arange(COLUMNS) % 7
    for _ in range(STEPS_FOR_A_CHECK):
        relax(expected)
    plain, _, first, *_ = (ranks > 1 and native.own_part(u, False)) or (u, 0, 0)
    require((plain[first + rows // 2] == expected[len(expected) // 2]).all(), "the middle row")
    planning, step = numpy.median([run() for _ in range(checks)], axis=0) / STEPS_FOR_A_CHECK
    print(json.dumps({"planning": planning * 1e6, "step": step * 1e3}), flush=True)
    os._exit(0)  # there is no job to leave


def main() -> None:
    chosen = options(str(__doc__), rounds=5)
    sizes, rows, checks = (
        ((1, 2, 1024), 64, 1) if chosen.smoke else ((1, 2, 4, 32, 256, 1024), 1024, 3)
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "network.so")
        source = Path(__file__).with_name("split_scaling_network.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        job = partial(_run, library, rows, checks)
        samples = [{ranks: job(ranks) for ranks in sizes} for _ in range(chosen.rounds)]
    planning, step = (
        {ranks: float(numpy.median([s[ranks][name] for s in samples])) for ranks in sizes}
        for name in ("planning", "step")
    )
    print(f"{rows} by {COLUMNS} elements for each rank, and a sum every {STEPS_FOR_A_CHECK} steps")
    show("Planning a step, measured, us", {f"{n} ranks": each for n, each in planning.items()})
    show("A step, SIMULATED network, ms", {f"{n} ranks": each for n, each in step.items()})
    targets = Targets(enforced=not chosen.smoke)
    targets.at_most("planning on 1,024 ranks against 2", planning[1024] / planning[2], 1.25)
    targets.at_least("SIMULATED weak scaling on 1,024 ranks", step[1] / step[1024], 0.8)
    targets.report()


def _run(library: Path, rows: int, checks: int, ranks: int) -> Any:
    return mpi_jobs.run([sys.executable, __file__, "play", library, ranks, rows, checks])


if __name__ == "__main__":
    play(sys.argv[2], *map(int, sys.argv[3:])) if sys.argv[1:2] == ["play"] else main()
