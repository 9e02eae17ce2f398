"""A NumPy stencil on two ranks, against one process and against the same solver in mpi4py."""

import json
import resource
import sys
import time
from typing import Any


def relax(u: Any) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def unchanged(n: int, steps: int) -> tuple[float, float]:
    """The same script for one process and for any number of ranks."""
    import starloom.numpy as np

    u = np.zeros((n, n))
    u += np.arange(n)[:, None] % 7
    for _ in range(3):
        relax(u)
    u.sum()
    start = time.perf_counter()
    for _ in range(steps):
        relax(u)
    total = float(u.sum())
    return time.perf_counter() - start, total


def by_hand(n: int, steps: int) -> tuple[float, float]:
    import numpy as np
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    first, last = (1 + (n - 2) * rank // world.size for rank in (world.rank, world.rank + 1))
    above = world.rank - 1 if world.rank else MPI.PROC_NULL
    below = world.rank + 1 if world.rank + 1 < world.size else MPI.PROC_NULL
    u = np.zeros((last - first + 2, n))
    u += np.arange(first - 1, last + 1)[:, None] % 7

    def step() -> None:
        relax(u)
        world.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
        world.Sendrecv(u[-2], below, recvbuf=u[0], source=above)

    for _ in range(3):
        step()
    world.Barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    total = world.allreduce(float(u[first > 1 : len(u) - (last < n - 1)].sum()))
    return time.perf_counter() - start, total


def play(role: str, n: int, steps: int) -> None:
    seconds, total = {"unchanged": unchanged, "by_hand": by_hand}[role](n, steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    report(seconds, total, peak)


def report(seconds: float, total: float, peak: float) -> None:
    import starloom as sl

    world = sl.mpi.world()
    peaks = world.allgather(peak) if world else [peak]
    if not (world and world.rank):
        print(json.dumps({"seconds": seconds, "total": total, "MiB": max(peaks)}))


def main() -> None:
    from functools import partial

    import mpi_jobs
    from harness import Targets, interleaved, medians_of, options, require, show

    chosen = options(__doc__, rounds=5)
    n, steps = (600, 2) if chosen.smoke else (8192, 20)
    ranks = [*mpi_jobs.mpiexec(), "-n", 2]
    jobs = {
        "one process": ([], "unchanged"),
        "two ranks": (ranks, "unchanged"),
        "two ranks, by hand": (ranks, "by_hand"),
    }
    results: dict[str, Any] = {}

    def run(name: str) -> float:
        launcher, role = jobs[name]
        results[name] = mpi_jobs.run([*launcher, sys.executable, __file__, "play", role, n, steps])
        return float(results[name]["seconds"] / steps * 1e3)

    times = medians_of(interleaved({name: partial(run, name) for name in jobs}, chosen.rounds))
    one, two, hand = (results[name] for name in jobs)
    require(one["total"] == two["total"], "the ranks' sum has other bits")
    require(abs(hand["total"] / one["total"] - 1) < 1e-12, "the sum of the solver by hand")
    show(f"Milliseconds for a step, n = {n}", times)
    show("Peak memory of a process, MiB", {name: results[name]["MiB"] for name in jobs})
    targets = Targets(enforced=not chosen.smoke)
    ours = times["two ranks"]
    targets.at_least("speed against one process on both cores", times["one process"] / ours, 0.8)
    targets.at_most("a rank's memory against that process's", two["MiB"] / one["MiB"], 0.7)
    targets.at_least("speed against mpi4py and NumPy", times["two ranks, by hand"] / ours, 1.5)
    targets.report()


if __name__ == "__main__":
    play(sys.argv[2], *map(int, sys.argv[3:])) if sys.argv[1:2] == ["play"] else main()
