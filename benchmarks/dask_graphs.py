"""Dask graphs on `starloom.dask.get` and on Dask's threaded scheduler: time and peak memory."""

import math
import multiprocessing
import operator
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.threaded
import numpy as np
from dask.task_spec import List, Task, TaskRef
from harness import WORKERS, Targets, interleaved, medians_of, options, paired_ratio, require, show

import starloom as sl
import starloom.dask

SCHEDULERS = {"Starloom": starloom.dask.get, "Dask threads": dask.threaded.get}
Job = Callable[[Any], bool]  # runs on a scheduler, and says whether the result is right


def tree(count: int) -> Job:
    """Independent tasks, summed in pairs."""
    width = count // 2
    graph: dict[Any, Any] = {("leaf", i): (abs, -i) for i in range(width)}
    keys = list(graph)
    for i in range(width - 1):
        keys.append(("sum", i))
        graph[keys[-1]] = (operator.add, keys[2 * i], keys[2 * i + 1])
    return lambda get: get(graph, keys[-1], num_workers=WORKERS) == sum(range(width))


def stencil(count: int) -> Job:
    """Rows of 100 tasks, each of which needs two of the row before."""
    rows = count // 100
    graph: dict[Any, Any] = {("cell", 0, i): (abs, -i) for i in range(100)}
    for row in range(1, rows):
        for i in range(100):
            graph["cell", row, i] = (max, ("cell", row - 1, i), ("cell", row - 1, (i + 1) % 100))
    keys = [("cell", rows - 1, i) for i in range(100)]
    expected = tuple(min(i + rows - 1, 99) for i in range(100))
    return lambda get: get(graph, keys, num_workers=WORKERS) == expected


def delayed(count: int) -> Job:
    """A map and a sum. One delayed sum of so many would take Dask minutes to build."""
    calls = [dask.delayed(operator.add)(i, 1) for i in range(count - 1)]
    graph = {call.key: call.dask[call.key] for call in calls}
    graph["total"] = Task("total", sum, List(*map(TaskRef, graph)))
    return lambda get: get(graph, "total", num_workers=WORKERS) == sum(range(count))


def product(x: da.Array) -> da.Array:
    return (x @ da.random.default_rng(1).random(x.shape, chunks=x.chunks)).sum()


def cholesky(x: da.Array) -> da.Array:
    side = len(x)
    return da.linalg.cholesky(x + x.T + 2 * side * da.eye(side, chunks=x.chunksize[0])).sum()


# An expression, the chunks along each side of its argument, and the side of a chunk.
EXPRESSIONS: dict[str, tuple[Callable[[da.Array], da.Array], int, int]] = {
    "x + x.T": (lambda x: (x + x.T).sum(axis=0), 8, 1000),
    "mean and deviation": (lambda x: da.stack([x.mean(axis=0), x.std(axis=0)]), 7, 1000),
    "overlap": (lambda x: x.map_overlap(np.sqrt, depth=1, boundary="reflect").sum(), 6, 1000),
    "x @ x": (lambda x: (x @ x).sum(), 3, 1000),
    "a product of two chunks": (product, 1, 2000),
    "Cholesky": (cholesky, 3, 1000),
}
# Both schedulers spend these in the same BLAS calls, so it takes many rounds to tell them apart.
NARROW = ("a product of two chunks", "Cholesky")


def array(name: str, scale: float) -> da.Array:
    expression, chunks, side = EXPRESSIONS[name]
    side = math.ceil(side * scale)
    return expression(da.random.default_rng(0).random((chunks * side,) * 2, chunks=side))


def array_job(name: str, scale: float) -> Job:
    result = array(name, scale)
    expected = result.compute(scheduler="threads", num_workers=WORKERS)
    return lambda get: np.allclose(result.compute(scheduler=get, num_workers=WORKERS), expected)


def seconds(job: Job, get: Any) -> float:
    start = time.perf_counter()
    require(job(get), "the graph's value")
    return time.perf_counter() - start


def resident_megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def growth_megabytes(name: str, scale: float, get: Any) -> float:
    array(name, 0.01).compute(scheduler=get, num_workers=WORKERS)  # loads all the code
    before = resident_megabytes("VmRSS")
    array(name, scale).compute(scheduler=get, num_workers=WORKERS)
    return resident_megabytes("VmHWM") - before


def peak_megabytes(name: str, scale: float, get: Any) -> float:
    """In a new process, so that what allocators keep from this run counts, and no other's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dask.array", "scipy.linalg", "starloom.dask"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(growth_megabytes, name, scale, get).result()


def compare(title: str, measure: Callable[[Any], float], rounds: int) -> float:
    samples = interleaved({name: partial(measure, get) for name, get in SCHEDULERS.items()}, rounds)
    show(title, medians_of(samples))
    return paired_ratio(samples["Starloom"], samples["Dask threads"])


def tiny_tasks(shape: Callable[[int], Job], count: int, rounds: int, targets: Targets) -> None:
    job, name = shape(count), f"{shape.__name__}, {count} tiny tasks"
    ratio = compare(f"{name} (µs per task)", lambda get: seconds(job, get) / count * 1e6, rounds)
    targets.at_least(f"{name}: speed-up", 1 / ratio, 5)


def large_time(name: str, scale: float, rounds: int, targets: Targets) -> None:
    job = array_job(name, scale)
    ratio = compare(f"{name} (ms)", lambda get: seconds(job, get) * 1e3, rounds)
    targets.at_most(f"{name}: time against Dask's", ratio, 1)


def in_an_open_runtime(name: str, scale: float, rounds: int) -> None:
    job = array_job(name, scale)

    def milliseconds(get: Any) -> float:
        with sl.Runtime(WORKERS, 0, 0) if get is starloom.dask.get else nullcontext():
            return seconds(job, get) * 1e3

    compare(f"{name}, in a runtime that the program opened (ms)", milliseconds, rounds)


def large_memory(name: str, scale: float, rounds: int, targets: Targets) -> None:
    ratio = compare(f"{name} (peak MB)", partial(peak_megabytes, name, scale), rounds)
    targets.at_most(f"{name}: peak memory against Dask's", ratio, 1.2)


def main() -> None:
    chosen = options(__doc__, rounds=5)
    targets = Targets(enforced=not chosen.smoke)
    for shape in (tree, stencil, delayed):
        tiny_tasks(shape, 2500 if chosen.smoke else 100_000, chosen.rounds, targets)
    scale = 0.15 if chosen.smoke else 1
    few, many = (1, 1) if chosen.smoke else (3 * chosen.rounds, 20 * chosen.rounds)
    for name in EXPRESSIONS:
        large_time(name, scale, many if name in NARROW else few, targets)
    in_an_open_runtime(NARROW[0], scale, few)
    for name in list(EXPRESSIONS)[: 1 if chosen.smoke else None]:
        large_memory(name, scale, chosen.rounds, targets)
    targets.report()


if __name__ == "__main__":
    main()
