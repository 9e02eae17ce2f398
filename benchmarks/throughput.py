"""Tasks of about 200 µs that release the GIL, against plain threads doing the same work."""

import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import WORKERS, Targets, medians, options, require, seconds_on_threads, show
from numpy.typing import NDArray

import starloom as sl

TASK_S = 200e-6
ROWS = 64


def sine(x: sl.In, out: sl.Out) -> None:
    np.sin(x, out=out)


sine_task = sl.task(sine)


def calibrated_input() -> NDArray[np.float64]:
    x = np.linspace(0, 3, 10_000)
    seconds = min(timeit.repeat(partial(sine, x, np.empty_like(x)), number=20, repeat=10)) / 20
    return np.linspace(0, 3, int(len(x) * TASK_S / seconds))


def plain_threads(x: NDArray[np.float64], out: NDArray[np.float64], count: int) -> float:
    def work(first: int) -> None:
        for k in range(first, count, WORKERS):
            sine(x, out[k % ROWS])

    return seconds_on_threads(work, WORKERS)


def tasks(x: NDArray[np.float64], out: NDArray[np.float64], count: int) -> float:
    with sl.Runtime(WORKERS, cuda=0, opencl=0) as runtime:
        start = time.perf_counter()
        for k in range(count):
            sine_task(x, out[k % ROWS])
        runtime.wait()
        return time.perf_counter() - start


def main() -> None:
    chosen = options(__doc__, rounds=9)
    count = 200 if chosen.smoke else 10_000
    x = calibrated_input()

    def rate(run: Callable[..., float]) -> float:
        out = np.full((ROWS, len(x)), np.nan)
        seconds = run(x, out, count)
        require((out == np.sin(x)).all(), "the sines differ from NumPy's")
        return count / seconds

    figures = medians(
        {"Starloom": partial(rate, tasks), "plain threads": partial(rate, plain_threads)},
        chosen.rounds,
    )
    show(f"{count} tasks (tasks per second)", figures)
    targets = Targets(enforced=not chosen.smoke)
    targets.at_least("rate against threads", figures["Starloom"] / figures["plain threads"], 0.9)
    targets.report()


if __name__ == "__main__":
    main()
