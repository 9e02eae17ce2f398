"""How close a replay comes to real runs on MPI ranks, and to StarPU's recorded runs.

Tasks that sleep stand for work on more cores than this machine has.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import mpi_jobs
import numpy as np

import starloom as sl
from starloom.replay.simulate import replay

STARPU = Path(__file__).resolve().parents[2] / "shared/data/starpu/fxt"


@sl.task
def fill(x: sl.Out) -> None:
    x[...] = 1


@sl.task
def work(target: sl.InOut, seconds: float, *sources: sl.In) -> None:
    time.sleep(seconds)


@sl.task
def make(tile: sl.Out, diagonal: bool) -> None:
    tile[...] = np.eye(*tile.shape) * 10_000 * diagonal + 1


def filled(rt: sl.Runtime, count: int, size: int) -> list[sl.Data]:
    tiles = [sl.empty(size, owner=i % rt.ranks) for i in range(count)]
    for tile in tiles:
        fill(tile)
    return tiles


def stencil(rt: sl.Runtime, scale: int) -> None:
    old, new = filled(rt, 12, 4000), filled(rt, 12, 4000)
    for _ in range(scale):
        for i, tile in enumerate(new):
            work(tile, 0.005, old[i - 1][-8:], old[i], old[(i + 1) % 12][:8])
        old, new = new, old


def factorisation(rt: sl.Runtime, scale: int) -> None:
    """The graph of a tiled Cholesky, with a column on each rank in turn."""
    n = 2 + scale
    a = {(i, j): sl.empty(4000, owner=j % rt.ranks) for j in range(n) for i in range(j, n)}
    for tile in a.values():
        fill(tile)
    for k in range(n):
        work(a[k, k], 0.002)
        for i in range(k + 1, n):
            work(a[i, k], 0.003, a[k, k])
        for j in range(k + 1, n):
            for i in range(j, n):
                work(a[i, j], 0.004, a[i, k], a[j, k])


def iteration(rt: sl.Runtime, scale: int) -> None:
    """The program reads a result after each step, and then works alone."""
    tiles, [total] = filled(rt, 12, 4000), filled(rt, 1, 1)
    for _ in range(scale):
        for tile in tiles:
            work(tile, 0.004, total)
        work(total, 0.001, *tiles)
        with rt.acquire(total, sl.In):
            time.sleep(0.005)


def cholesky(rt: sl.Runtime, scale: int) -> None:
    a = sl.TiledArray((256 * scale, 256 * scale), 256)
    for i, j in a.indices():
        make(a[i, j], i == j)
    sl.linalg.cholesky(a, overwrite=True)


def large_messages(rt: sl.Runtime, scale: int) -> None:
    tiles = filled(rt, 4, 100_000 * scale)
    for _ in range(scale):
        for i, tile in enumerate(tiles):
            work(tile, 0, tiles[i - 1])


def tiny_tasks(rt: sl.Runtime, scale: int) -> None:
    tiles = filled(rt, 8, 8)
    for step in range(500 * scale):
        work(tiles[step % 8], 0, tiles[step % 7])


SLEEPING = (stencil, factorisation, iteration)
COMPUTING = (cholesky, large_messages, tiny_tasks)


def record(folder: Path, scale: int, rounds: int) -> None:
    """On each rank."""
    comm = sl.mpi.world()
    for program in SLEEPING + COMPUTING * (comm is not None and comm.size == 2):
        for number in range(rounds):
            with sl.Runtime(1, 0, 0, comm=comm, trace=folder / f"{program.__name__}{number}") as rt:
                program(rt, scale)


def ratio(*paths: Path) -> float:
    result = replay(*paths)
    return result.stats.makespan_s / result.recorded.makespan_s


def main() -> None:
    options = harness.options(__doc__, rounds=5)
    targets, counts = (
        harness.Targets(enforced=not options.smoke),
        [2] if options.smoke else [2, 1, 3, 4],
    )
    with tempfile.TemporaryDirectory() as folder:
        for ranks in counts:
            arguments = "record", f"{folder}/{ranks}", 1 if options.smoke else 8, options.rounds
            launcher = [*mpi_jobs.mpiexec()[: None if ranks <= 2 else -2], "-n", ranks]
            subprocess.run(
                list(map(str, [*launcher, sys.executable, __file__, *arguments])), check=True
            )

        def runs(program: object, ranks: int) -> list[Path]:
            return sorted(Path(folder, str(ranks)).glob(f"{program.__name__}*"))

        for program in SLEEPING + COMPUTING:
            figures = {}
            for ranks in counts:
                if ranks > 1 and (ratios := list(map(ratio, runs(program, ranks)))):
                    worst = max(ratios, key=lambda each: abs(each - 1))
                    figures[f"replayed / recorded on {ranks}"] = statistics.median(ratios)
                    figures[f"  the worst on {ranks}"] = worst
                    targets.at_most(
                        f"{program.__name__} on {ranks}: error (%)", 100 * abs(worst - 1), 10
                    )
            for ranks in counts[1:] if program in SLEEPING else ():
                predicted = [replay(run, nodes=ranks).stats.makespan_s for run in runs(program, 2)]
                real = [
                    sl.trace.summary(sl.trace.load(run))["makespan_s"]
                    for run in runs(program, ranks)
                ]
                share = statistics.median(predicted) / statistics.median(real)
                figures[f"predicted from 2 / real on {ranks}"] = share
            harness.show(program.__name__, figures)

    if STARPU.exists() and not options.smoke:
        figures = {case.name: ratio(case) for case in sorted(STARPU.iterdir())}
        harness.show("StarPU: replayed / recorded", figures)
        targets.at_most("StarPU: error (%)", 100 * max(abs(x - 1) for x in figures.values()), 10)
    targets.report()


if __name__ == "__main__":
    if sys.argv[1:2] == ["record"]:
        record(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        main()
