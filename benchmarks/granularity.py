"""The smallest task that still gives 50% efficiency on the stencil graph: Task Bench's METG(50%).

A run's granularity is its time, multiplied by the workers and divided by the tasks. Its efficiency
is the share of that which the kernel alone would need. So at 50% the kernel lasts half the figure.
"""

import ctypes
import os
import subprocess
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask.threaded
import numpy as np
import starpu
from graphs import WIDTH
from harness import WORKERS, Targets, medians, options, require, show

import starloom as sl
import starloom.dask

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build" / "peers"
KERNEL = BUILD / "libgranularity.so"
MULTIPLIER, MODULUS = 6364136223846793005, 2**64
SHORTEST_KERNEL_S = 0.1e-6
STARPU_WINDOW = 512  # tasks; 64 to 2048 all do better than no limit, which is StarPU's default

Stencil = Callable[[int, int], tuple[float, list[int]]]  # iterations, rows -> seconds, last row
Contender = Callable[[], AbstractContextManager[Stencil]]


def build() -> ctypes.CDLL:
    BUILD.mkdir(parents=True, exist_ok=True)
    peers = [HERE / "granularity_peers.c", f"-DWIDTH={WIDTH}", KERNEL]
    for arguments in (
        [HERE / "granularity_kernel.c", "-shared", "-fPIC", "-o", KERNEL],
        [*peers, "-fopenmp", "-o", BUILD / "granularity_openmp"],
        [*peers, *starpu._starpu_flags(), "-o", BUILD / "granularity_starpu"],
    ):
        subprocess.run(["gcc", "-O2", *arguments], check=True)
    kernel = ctypes.CDLL(str(KERNEL))
    kernel.iterate.argtypes = [ctypes.c_long, *[ctypes.c_uint64] * 3]
    kernel.iterate.restype = ctypes.c_uint64
    return kernel


def expected(iterations: int, rows: int) -> list[int]:
    factor = pow(MULTIPLIER, iterations, MODULUS)
    offset = pow(MULTIPLIER, iterations, MODULUS * (MULTIPLIER - 1)) // (MULTIPLIER - 1)
    row, right = np.arange(WIDTH, dtype=np.uint64), np.arange(1, WIDTH + 1) % WIDTH
    for _ in range(rows):
        row = (3 * row[right - 2] + 5 * (row ^ row >> 29) + 7 * row[right]) * factor + offset
    return row.tolist()


def with_neighbours(row: Any) -> list[tuple[Any, Any, Any]]:
    return [(row[i - 1], row[i], row[(i + 1) % WIDTH]) for i in range(WIDTH)]


def with_kept_views(task: Any, cells: Any, iterations: int, rows: int) -> None:
    """A view of each cell is made once, as StarPU's handles are."""
    views = [list(row) for row in cells]
    calls = [list(zip(with_neighbours(views[k]), views[1 - k], strict=True)) for k in (0, 1)]
    for row in range(rows):
        for (left, centre, right), out in calls[row % 2]:
            task(iterations, left, centre, right, out)


def with_new_views(task: Any, cells: Any, iterations: int, rows: int) -> None:
    for row in range(rows):
        old, new = cells[row % 2], cells[1 - row % 2]
        for i in range(WIDTH):
            task(iterations, old[i - 1], old[i], old[(i + 1) % WIDTH], new[i])


@contextmanager
def on_starloom(task: Any, submit: Callable[..., None]) -> Iterator[Stencil]:
    memory = np.zeros(2 * WIDTH * 8 + 8, np.uint64)
    cells = memory[-memory.ctypes.data % 64 // 8 :][: 2 * WIDTH * 8].reshape(2, WIDTH, 8)

    def run(iterations: int, rows: int) -> tuple[float, list[int]]:
        cells[0, :, 0] = range(WIDTH)
        start = time.perf_counter()
        submit(task, cells, iterations, rows)
        runtime.wait()
        return time.perf_counter() - start, cells[rows % 2, :, 0].tolist()

    with sl.Runtime(WORKERS, cuda=0, opencl=0) as runtime:
        yield run


@contextmanager
def on_dask(get: Any, iterate: Any) -> Iterator[Stencil]:
    def run(iterations: int, rows: int) -> tuple[float, list[int]]:
        """Building the graph is not timed."""
        graph: dict[Any, Any] = {("cell", 0, i): i for i in range(WIDTH)}
        keys = list(graph)
        for row in range(1, rows + 1):
            tasks = [(iterate, iterations, *inputs) for inputs in with_neighbours(keys)]
            keys = [("cell", row, i) for i in range(WIDTH)]
            graph.update(zip(keys, tasks, strict=True))
        start = time.perf_counter()
        last = get(graph, keys, num_workers=WORKERS)
        return time.perf_counter() - start, list(last)

    yield run


@contextmanager
def in_c(program: str, **settings: str) -> Iterator[Stencil]:
    """The process lasts for one sweep only, since its idle workers may spin."""

    def run(iterations: int, rows: int) -> tuple[float, list[int]]:
        print(iterations, rows, file=peer.stdin, flush=True)
        seconds, *last = peer.stdout.readline().split() or require(False, f"{program} ended")
        return float(seconds), list(map(int, last))

    command, environment, pipe = [BUILD / program], os.environ | settings, subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as peer:
        yield run


def on_starpu(
    scheduler: str, window: int | None = STARPU_WINDOW
) -> AbstractContextManager[Stencil]:
    limits = {"MAX": window, "MIN": window // 2} if window else {}
    return in_c(
        "granularity_starpu",
        STARPU_HOME=str(BUILD),
        STARPU_SILENT="1",
        STARPU_NCPU=str(WORKERS),
        STARPU_NOPENCL="0",
        STARPU_SCHED=scheduler,
        **{f"STARPU_LIMIT_{end}_SUBMITTED_TASKS": str(count) for end, count in limits.items()},
    )


def metg_microseconds(contender: Contender, iterate: Any, smoke: bool) -> float:
    """Lengthens the kernel until a run is 50% efficient, and interpolates from the run before."""
    run_s, longest_kernel_s = (0.002, 20e-6) if smoke else (0.07, 0.01)
    iteration_s = min(timeit.repeat(partial(iterate, 10**6, 0, 0, 0), number=1, repeat=9)) / 1e6
    with contender() as stencil:

        def granularity(kernel_s: float, rows: int) -> float:
            iterations = round(kernel_s / iteration_s)
            seconds, last = stencil(iterations, rows)
            require(last == expected(iterations, rows), "the stencil's last row")
            return seconds * WORKERS / (rows * WIDTH)

        kernel_s, before = SHORTEST_KERNEL_S, None
        granularity(kernel_s, 4)  # to warm up
        task_s = granularity(kernel_s, 32)
        while kernel_s < longest_kernel_s:
            task_s = granularity(kernel_s, max(4, int(run_s * WORKERS / (task_s * WIDTH))))
            excess_s = task_s - 2 * kernel_s
            if excess_s <= 0:
                if before is not None:
                    kernel_s = np.interp(0, [excess_s, before[0]], [kernel_s, before[1]])
                return 2e6 * kernel_s
            before = excess_s, kernel_s
            kernel_s = max(kernel_s * 1.4, min(kernel_s * 8, task_s / 8))
    return float("inf")


def main() -> None:
    chosen = options(__doc__, rounds=5)
    kernel = build()
    iterate = kernel.iterate
    prototype = "void point(long n, uint64_t *l, uint64_t *c, uint64_t *r, uint64_t *out)"
    native = sl.task(sl.native(kernel.point, prototype), modes={"out": sl.Out})

    @sl.task
    def python(iterations: int, left: sl.In, centre: sl.In, right: sl.In, out: sl.Out) -> None:
        out[0] = iterate(iterations, left.item(0), centre.item(0), right.item(0))

    ours = "Starloom, native bodies"
    theirs = {f"StarPU in C, {name}": partial(on_starpu, name) for name in ("lws", "ws", "eager")}
    theirs["StarPU in C, lws, no limit on pending tasks"] = partial(on_starpu, "lws", None)
    contenders: dict[str, Contender] = {
        ours: partial(on_starloom, native, with_kept_views),
        "The same, with new views in each call": partial(on_starloom, native, with_new_views),
        "Starloom, Python bodies": partial(on_starloom, python, with_kept_views),
        **theirs,
        "OpenMP tasks in C": partial(in_c, "granularity_openmp", OMP_NUM_THREADS=str(WORKERS)),
        "Dask, threaded": partial(on_dask, dask.threaded.get, iterate),
        "Dask on starloom.dask.get": partial(on_dask, starloom.dask.get, iterate),
    }
    measure = partial(metg_microseconds, iterate=iterate, smoke=chosen.smoke)
    figures = medians(
        {name: partial(measure, one) for name, one in contenders.items()}, chosen.rounds
    )
    show(f"METG(50%) on a stencil {WIDTH} wide (µs)", figures)
    targets = Targets(enforced=not chosen.smoke)
    best = min(figures[name] for name in theirs)
    targets.at_most("native bodies against StarPU's best", figures[ours] / best, 1)
    targets.report()


if __name__ == "__main__":
    main()
