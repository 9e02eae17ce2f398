"""Ten million tasks against a hundred thousand: time per task, and growth of peak memory."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from graphs import SHAPES, microseconds_per_task
from harness import Targets, medians, options, show


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(shape: str, count: int) -> tuple[float, float]:
    before = peak_megabytes()
    return microseconds_per_task(shape, count), peak_megabytes() - before


def in_new_process(shape: str, count: int, growths: list[float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        microseconds, growth = pool.submit(measure, shape, count).result()
    growths.append(growth)
    return microseconds


def main() -> None:
    chosen = options(__doc__, rounds=3)
    few, many = (1000, 10_000) if chosen.smoke else (100_000, 10_000_000)
    targets = Targets(enforced=not chosen.smoke)
    for shape in SHAPES:
        growths: list[float] = []
        runs = {f"{n} tasks": partial(in_new_process, shape, n, growths) for n in (few, many)}
        figures = medians(runs, chosen.rounds)
        show(f"{shape} (µs per task)", figures)
        ratio = figures[f"{many} tasks"] / figures[f"{few} tasks"]
        targets.at_most(f"{shape}: time per task, many against few", ratio, 1.3)
        targets.at_most(f"{shape}: largest growth of peak memory (MB)", max(growths), 100)
    targets.report()


if __name__ == "__main__":
    main()
