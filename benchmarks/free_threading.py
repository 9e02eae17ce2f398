"""Pure-Python tasks on one worker and on all, against threads. They scale only without the GIL."""

import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import Targets, medians, options, require, seconds_on_threads, show

import starloom as sl
from starloom.devices.cpu import usable_cores

TASK_SECONDS = (1e-3, 100e-6, 10e-6)
Contender = Callable[[int, int, int], tuple[float, list[int]]]


def scramble(seed: int, steps: int) -> int:
    for _ in range(steps):
        seed = (seed * 1103515245 + 12345) % 2147483647
    return seed


scramble_task = sl.task(scramble)


def closed_form(seed: int, steps: int) -> int:
    modulus, factor = 2147483647, pow(1103515245, steps, 2147483647)
    return (factor * seed + 12345 * (factor - 1) * pow(1103515244, -1, modulus)) % modulus


def tasks(workers: int, count: int, steps: int) -> tuple[float, list[int]]:
    with sl.Runtime(workers, cuda=0, opencl=0) as runtime:
        start = time.perf_counter()
        futures = [scramble_task(seed, steps) for seed in range(count)]
        runtime.wait()
        results = [future.result() for future in futures]
        return time.perf_counter() - start, results


def thread_pool(workers: int, count: int, steps: int) -> tuple[float, list[int]]:
    with ThreadPoolExecutor(workers) as pool:
        start = time.perf_counter()
        futures = [pool.submit(scramble, seed, steps) for seed in range(count)]
        results = [future.result() for future in futures]
        return time.perf_counter() - start, results


def plain_threads(workers: int, count: int, steps: int) -> tuple[float, list[int]]:
    """The ceiling: the work is split beforehand, and the threads share nothing."""
    shares: list[list[int]] = [[] for _ in range(workers)]

    def work(first: int) -> None:
        shares[first] = [scramble(seed, steps) for seed in range(first, count, workers)]

    seconds = seconds_on_threads(work, workers)
    return seconds, [shares[seed % workers][seed // workers] for seed in range(count)]


def rate(run: Contender, workers: int, steps: int, expected: list[int]) -> float:
    seconds, results = run(workers, len(expected), steps)
    require(results == expected, f"{run.__name__} differs from the closed form")
    return len(expected) / seconds


def main() -> None:
    chosen = options(__doc__, rounds=7)
    cores, work_s = usable_cores(), 0.01 if chosen.smoke else 0.25
    gil_is_off = not getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {sys.version.split()[0]}, GIL {'off' if gil_is_off else 'on'}")
    step_s = min(timeit.repeat(partial(scramble, 1, 1000), number=5, repeat=10)) / 5000
    targets = Targets(enforced=gil_is_off and not chosen.smoke)
    for task_s in TASK_SECONDS[:1] if chosen.smoke else TASK_SECONDS:
        steps, size = round(task_s / step_s), f"{task_s * 1e6:.0f} µs"
        expected = [closed_form(seed, steps) for seed in range(round(cores * work_s / task_s))]
        contenders: dict[str, tuple[Contender, int]] = {
            "Starloom, 1 worker": (tasks, 1),
            "Starloom": (tasks, cores),
            "ThreadPoolExecutor": (thread_pool, cores),
            "plain threads": (plain_threads, cores),
        }
        rates = medians(
            {name: partial(rate, *how, steps, expected) for name, how in contenders.items()},
            chosen.rounds,
        )
        show(f"{len(expected)} tasks of {size} on {cores} workers (tasks per second)", rates)
        ours = rates["Starloom"]
        targets.at_least(f"{size}: against the pool", ours / rates["ThreadPoolExecutor"], 0.95)
        if task_s >= 100e-6:
            speed_up = ours / rates["Starloom, 1 worker"]
            targets.at_least(f"{size}: against 1 worker", speed_up, round(0.85 * cores, 2))
            targets.at_least(f"{size}: against plain threads", ours / rates["plain threads"], 0.9)
    targets.report()


if __name__ == "__main__":
    main()
