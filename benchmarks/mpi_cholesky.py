"""Cholesky in float64 on 2 ranks of 1 worker, against 1 rank of 2 workers and StarPU-MPI."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mpi_jobs
import numpy as np
import scipy
from harness import WORKERS, Targets, medians, options, require, show
from numpy.lib.stride_tricks import sliding_window_view

import starloom as sl

_BUILD = Path(__file__).resolve().parent.parent / "build" / "peers"


def entries(n: int, rows: slice, columns: slice) -> np.ndarray:
    """The baseline program's matrix."""
    part = sliding_window_view(1 / (1 + np.arange(2 * n - 1) % 17), n)[rows, columns].copy()
    diagonal = np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))
    part[diagonal - rows.start, diagonal - columns.start] = n
    return part


@sl.task
def make(tile: sl.Out, n: int, rows: slice, columns: slice) -> None:
    tile[...] = entries(n, rows, columns)


def on_each_rank(n: int, tile: int, workers: int) -> None:
    """With a tile of 0, the single-process algorithm on an ordinary array, at its own tile size."""
    from mpi4py.MPI import COMM_WORLD

    whole, last_rows = slice(0, n), slice(n - 8, n)
    sl.linalg.cholesky(np.eye(1))  # loads BLAS
    with sl.Runtime(workers, 0, 0, comm=COMM_WORLD if tile else None) as rt:
        if tile:
            a = sl.mpi.TiledMatrix((n, n), tile)
            for i, j in a.indices():
                make(a[i, j], n, *a.slices(i, j))
        else:
            a = np.empty((n, n))
            for start in range(0, n, 64):
                make(a[start : start + 64], n, slice(start, start + 64), whole)
        rt.wait()
        began = time.perf_counter()
        sl.linalg.cholesky(a, overwrite=True)
        seconds = time.perf_counter() - began
        factor = rt.gather(a) if tile else a
    if factor is not None:
        product = factor[last_rows] @ factor.T  # these rows depend on every tile
        require(
            np.allclose(product, entries(n, last_rows, whole), rtol=1e-11), "L L' differs from A"
        )
        print(n**3 / 3 / seconds / 1e9)


def comparing_on_each_rank(n: int, tile: int) -> None:
    """The most that there is to compare: every rank has the whole matrix, and scatters it."""
    from mpi4py.MPI import COMM_WORLD

    a = entries(n, slice(0, n), slice(0, n))
    sl.linalg.cholesky(np.eye(1))  # loads BLAS
    with sl.Runtime(1, 0, 0, comm=COMM_WORLD) as rt:

        def scatter_s(matrix: object) -> float:
            rt.wait()  # which also forgets all hashes
            began = time.perf_counter()
            sl.mpi.scatter(matrix, tile)
            return time.perf_counter() - began

        rounds = [(scatter_s(a), scatter_s(sl.mpi.local(a))) for _ in range(5)]
        compared_s, local_s = np.median(rounds, axis=0)
        began = time.perf_counter()
        sl.linalg.cholesky(sl.mpi.scatter(a, tile), overwrite=True)
        seconds = time.perf_counter() - began
    if rt.rank == 0:
        print(100 * (compared_s - local_s) / seconds)


def comparing_percent(n: int, tile: int) -> float:
    launcher = [*mpi_jobs.mpiexec(), "-n", 2]
    return float(mpi_jobs.run([*launcher, sys.executable, __file__, "--compare", n, tile]))


def starloom(n: int, tile: int, ranks: int) -> float:
    launcher = [*mpi_jobs.mpiexec(), "-n", ranks] if ranks > 1 else []
    return float(
        mpi_jobs.run([*launcher, sys.executable, __file__, "--rank", n, tile, WORKERS // ranks])
    )


def starpu_mpi() -> Callable[..., float]:
    """Debian builds it against Open MPI."""
    compiler, launcher = shutil.which("mpicc.openmpi"), shutil.which("mpiexec.openmpi")
    queries = (["pkg-config", "--cflags", "--libs", f"starpumpi-{v}"] for v in ("1.4", "1.3"))
    answers = (subprocess.run(query, capture_output=True, text=True).stdout for query in queries)
    flags = next(filter(str.strip, answers), "").split()
    if not (compiler and launcher and flags):
        sys.exit("StarPU-MPI is missing: apt-get install libstarpu-dev libopenmpi-dev openmpi-bin")
    # The very library that Starloom calls, so that only the runtimes differ.
    libraries = Path(scipy.__file__).parent.parent / "scipy.libs"
    blas = [next(libraries.glob("libscipy_openblas*.so")), f"-Wl,-rpath,{libraries}", "-lm"]
    source, binary = Path(__file__).with_name("starpu_mpi_cholesky.c"), _BUILD / "mpi_cholesky"
    _BUILD.mkdir(parents=True, exist_ok=True)
    subprocess.run([compiler, "-O2", source, "-o", binary, *flags, *blas], check=True)
    environment = {
        "STARPU_HOME": str(_BUILD),
        "STARPU_SILENT": "1",
        "STARPU_NCPU": "1",
        "STARPU_NOPENCL": "0",
        "STARPU_SCHED": "prio",
        "STARPU_WORKERS_NOBIND": "1",  # the launcher binds each rank
    }
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []

    def run(n: int, tile: int, nap_us: int) -> float:
        job = [launcher, *as_root, "--oversubscribe", "--bind-to", "core", "-n", 2, binary]
        return float(mpi_jobs.run([*job, n, tile, nap_us], environment))

    return run


def main() -> None:
    chosen = options(__doc__, rounds=5)
    n, tile = (512, 128) if chosen.smoke else (8192, 512)
    baseline = starpu_mpi()
    rate = medians(
        {
            "1 rank, 2 workers, ordinary array": partial(starloom, n, 0, 1),
            "1 rank, 2 workers, tiles": partial(starloom, n, tile, 1),
            "2 ranks, 1 worker each": partial(starloom, n, tile, 2),
            "StarPU-MPI as it comes": partial(baseline, n, tile, 0),
            "StarPU-MPI, progress thread made to rest": partial(baseline, n, tile, 1000),
        },
        chosen.rounds,
    )
    show(f"n = {n}, tiles of {tile} (GFLOP/s)", rate)

    def against(prefix: str) -> float:
        best = max(value for name, value in rate.items() if name.startswith(prefix))
        return rate["2 ranks, 1 worker each"] / best

    targets = Targets(enforced=not chosen.smoke)
    targets.at_least("2 ranks against the faster 1 rank", against("1 rank"), 0.85)
    targets.at_least("2 ranks against the faster StarPU-MPI", against("StarPU"), 0.95)
    targets.at_most("comparing the ranks' matrices (% of the run)", comparing_percent(n, tile), 3)
    targets.report()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        on_each_rank(*map(int, sys.argv[2:]))
    elif sys.argv[1:2] == ["--compare"]:
        comparing_on_each_rank(*map(int, sys.argv[2:]))
    else:
        main()
