"""Distinct sliding windows over one array: the time per task must not grow with their number."""

import time
from functools import partial

import numpy as np
from harness import WORKERS, Targets, medians, options, require, show

import starloom as sl


@sl.task
def read(window: sl.In) -> None:
    pass


@sl.task
def update(window: sl.InOut) -> None:
    window[0] += 1


def microseconds_per_window(task: sl.Task[None], width: int, count: int) -> float:
    x = np.zeros(count + width)
    with sl.Runtime(WORKERS, cuda=0, opencl=0) as runtime:
        start = time.perf_counter()
        for i in range(count):
            task(x[i : i + width])
        runtime.wait()
        seconds = time.perf_counter() - start
    require(x.sum() == count * (task is update), "an update is missing")
    return seconds / count * 1e6


def main() -> None:
    chosen = options(__doc__, rounds=5)
    few, many = (250, 1000) if chosen.smoke else (25_000, 100_000)
    targets = Targets(enforced=not chosen.smoke)
    for task in (read, update):
        for width in (8, 50_000):
            runs = {str(n): partial(microseconds_per_window, task, width, n) for n in (few, many)}
            figures = medians(runs, chosen.rounds)
            name = f"{task.name}, width {width}"
            show(f"{name} (µs per window, by number of windows)", figures)
            targets.at_most(
                f"{name}: many against few", figures[str(many)] / figures[str(few)], 1.3
            )
    targets.report()


if __name__ == "__main__":
    main()
