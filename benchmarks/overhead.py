"""The cost of an empty task, from submission to completion."""

import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import dask.threaded
import starpu
from graphs import SHAPES, WIDTH, microseconds_per_task
from harness import WORKERS, Targets, medians, options, show


def predecessors(shape: str, k: int) -> list[int]:
    if shape == "chain" and k > 0:
        return [k - 1]
    if shape == "stencil" and k >= WIDTH:
        return [k - k % WIDTH - WIDTH + (k + step) % WIDTH for step in (-1, 0, 1)]
    return []


def after(*futures: Future[None]) -> None:
    for future in futures:
        future.result()


def thread_pool(shape: str, count: int) -> float:
    edges = [predecessors(shape, k) for k in range(count)]
    futures: list[Future[None]] = []
    with ThreadPoolExecutor(WORKERS) as pool:
        start = time.perf_counter()
        for needs in edges:
            futures.append(pool.submit(after, *[futures[k] for k in needs]))
        wait(futures)
        return (time.perf_counter() - start) / count * 1e6


def ignore(*_: None) -> None:
    pass


def dask_threads(shape: str, count: int) -> float:
    graph = {f"t{k}": (ignore, *[f"t{j}" for j in predecessors(shape, k)]) for k in range(count)}
    keys = list(graph)[{"independent": 0, "chain": -1, "stencil": -WIDTH}[shape] :]
    start = time.perf_counter()
    dask.threaded.get(graph, keys, num_workers=WORKERS)
    return (time.perf_counter() - start) / count * 1e6


def main() -> None:
    chosen = options(__doc__, rounds=9)
    count = 1024 if chosen.smoke else 100_000
    baseline = starpu.program("overhead")
    targets = Targets(enforced=not chosen.smoke)
    ratios = []
    for shape in SHAPES:
        figures = medians(
            {
                "Starloom": partial(microseconds_per_task, shape, count),
                "Starloom, eager": partial(microseconds_per_task, shape, count, "eager"),
                "StarPU in C, lws": partial(baseline, shape, count),
                "ThreadPoolExecutor": partial(thread_pool, shape, count // 10),
                "Dask, threaded": partial(dask_threads, shape, count // 10),
            },
            chosen.rounds,
        )
        show(f"{shape}, {count} tasks (µs per task)", figures)
        ratios.append(figures["Starloom"] / figures["StarPU in C, lws"])
        targets.at_most(f"{shape}: time against StarPU", ratios[-1], 1.0)
    targets.at_most("geometric mean of those", statistics.geometric_mean(ratios), 0.5)
    targets.report()


if __name__ == "__main__":
    main()
