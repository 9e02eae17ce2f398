"""Programs at their usual size and at ten times that: time per task, and growth of peak memory.

After a failure, memory may grow with the tasks, since each leaves a mark on its data. Where all
producers are submitted before their consumers, it must not.
"""

import multiprocessing
import resource
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from harness import WORKERS, Targets, interleaved, options, require

import starloom as sl

Array = np.ndarray[Any, Any]
Futures = list[sl.Future[Any]]
BLOCK = 1 << 20  # doubles in a large result


@sl.task
def step(source: sl.In, target: sl.InOut, fails: bool = False) -> None:
    if fails:
        raise ArithmeticError("planted")


@sl.task
def overwrite(target: sl.Out) -> None:
    target[...] = 1


@sl.task
def block_until(event: threading.Event, data: sl.InOut) -> None:
    event.wait()


def is_skipped(future: sl.Future[Any]) -> bool:
    return isinstance(future.exception(), sl.DependencyError)


def prefixes(n: int, fails: bool = True) -> int:
    a = np.zeros(n)
    last = step(None, a[:1], fails)
    for i in range(1, n):
        last = step(a[:i], a[i : i + 1])
    require(is_skipped(last) == fails, "the last prefix")
    return n


def windows(view: Callable[[int, int], Array], data: Array, n: int) -> int:
    """Every window is skipped, and then the data is repaired in as many steps."""
    last = step(None, view(0, n), True)
    for i in range(1, n):
        last = step(None, view(i, n))
    require(is_skipped(last), "the last window ran")
    for i in range(data.shape[-1] - 1):
        overwrite(data[..., i : i + 1])
    require(step(data[..., :-1], None).exception() is None, "repaired data is bad")
    require(is_skipped(step(data, None)), "bad data is good")
    return n + data.shape[-1]


def suffixes(n: int) -> int:
    a = np.zeros(n)
    return windows(lambda i, n: a[i:], a, n)


def sliding(rows: int, n: int) -> int:
    a = np.zeros((rows, n + 999))
    return windows(lambda i, n: a[:, i : i + 1000], a, n)


def separate_failures(n: int) -> int:
    a = np.zeros((2, n))
    for i in range(0, n, 2):
        step(None, a[:, i], True)
    skipped = sum(is_skipped(step(a[:, i], None)) == (i % 2 == 0) for i in range(n))
    require(skipped == n, "a column was taken for its neighbour")
    return n + n // 2


def cancelled(n: int) -> int:
    a, event = np.zeros(n), threading.Event()
    for start in range(0, n, 100):
        event.clear()
        block_until(event, a[start : start + 1])
        futures = [step(a[: start + 1], a[i : i + 1]) for i in range(start + 1, start + 100)]
        futures[0].cancel()
        event.set()
        require(is_skipped(step(a, None)), "a cancelled task left good data")
    return n


def skipped_chain(n: int) -> int:
    last = step(None, None, True)
    for _ in range(n):
        last = step(last, None)
    require(is_skipped(last), "the end of the chain ran")
    return n


@sl.task
def produce(start: threading.Event) -> Array:
    start.wait()  # a result that exists before its consumer is submitted has to be kept
    return np.ones(BLOCK)


@sl.task
def add(a: Array, b: Array | int) -> Array:
    return a + b


@sl.task
def mean(*blocks: Array) -> float:
    return float(sum(block.mean() for block in blocks))


def pairs(make: Callable[[], Futures]) -> tuple[Futures, int]:
    return [mean(block) for block in make()], 1


def stages(make: Callable[[], Futures]) -> tuple[Futures, int]:
    blocks = make()
    for _ in range(2):
        blocks = [add(block, 1) for block in blocks]
    return [mean(block) for block in blocks], 3


def two_producers(make: Callable[[], Futures]) -> tuple[Futures, int]:
    return [mean(a, b) for a, b in zip(make(), make(), strict=True)], 2


def tree(make: Callable[[], Futures]) -> tuple[Futures, int]:
    level = make()
    while len(level) > 1:
        level = [*map(add, level[::2], level[1::2]), *level[len(level) & ~1 :]]
    return [mean(*level)], 1


def producers_first(consume: Callable[[Callable[[], Futures]], tuple[Futures, int]], n: int) -> int:
    start = threading.Event()
    means, expected = consume(lambda: [produce(start) for _ in range(n)])
    start.set()
    require(sum(future.result() for future in means) == expected * n, "the sum of the means")
    return n


@dataclass
class Link:
    cell: Array
    next: "Link | None"


@sl.task
def add_one(rows: sl.In) -> list[Array]:
    return [row + 1 for row in rows]


@sl.task
def count_in(rows: sl.Reduce) -> None:
    for row in rows:
        row += 1


@sl.task
def mark_all(link: sl.InOut) -> None:
    while link is not None:
        link.cell[...] = 1
        link = link.next


@sl.task
def renew(link: sl.InOut) -> None:
    link.cell = link.cell + 1


def many_arrays(reduces: bool, n: int) -> int:
    rows = np.zeros((n, 4))
    if reduces:
        count_in(list(rows)).result()
    require(np.all((rows if reduces else np.array(add_one(list(rows)).result())) == 1), "the rows")
    return n


def linked_objects(n: int) -> int:
    cells, link = np.zeros((n, 2)), None
    for cell in cells:
        link = Link(cell, link)
    mark_all(link).result()
    require(cells.all(), "the marks")
    return n


def renewed_attribute(n: int) -> int:
    link = Link(np.zeros(1 << 12), None)
    [*_, last] = [renew(link) for _ in range(n)]
    last.result()
    require(np.all(link.cell == n), "the count")
    return n


class Program(NamedTuple):
    run: Callable[[int], int]  # takes a size, and returns its number of tasks, blocks or objects
    size: int
    has_flat_memory: bool = False


PROGRAMS = {
    "prefixes, healthy": Program(partial(prefixes, fails=False), 10_000),
    "prefixes after a failure": Program(prefixes, 10_000),
    "suffixes, skipped and repaired": Program(suffixes, 10_000),
    "sliding windows, the same": Program(partial(sliding, 1), 10_000),
    "sliding columns, the same": Program(partial(sliding, 16), 10_000),
    "separate failures": Program(separate_failures, 10_000),
    "cancelled tasks": Program(cancelled, 10_000),
    "a skipped chain of futures": Program(skipped_chain, 10_000),
    "a call on arrays, with a result each": Program(partial(many_arrays, False), 20_000),
    "a call that reduces into arrays": Program(partial(many_arrays, True), 20_000),
    "a call on linked objects": Program(linked_objects, 20_000),
    "tasks that replace an attribute": Program(renewed_attribute, 10_000),
    "producers, then consumers": Program(partial(producers_first, pairs), 100, True),
    "the same in four stages": Program(partial(producers_first, stages), 100, True),
    "two producers for each consumer": Program(partial(producers_first, two_producers), 100, True),
    "a tree reduction": Program(partial(producers_first, tree), 100, True),
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, size: int) -> tuple[float, float]:
    with suppress(ArithmeticError), sl.Runtime(WORKERS, cuda=0, opencl=0):
        before, start = peak_megabytes(), time.perf_counter()
        count = PROGRAMS[name].run(size)
        figures = (time.perf_counter() - start) / count * 1e6, peak_megabytes() - before
    return figures


def in_new_process(name: str, size: int, growths: list[float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        microseconds, growth = pool.submit(measure, name, size).result()
    growths.append(growth)
    return microseconds


def main() -> None:
    chosen = options(__doc__, rounds=3)
    targets = Targets(enforced=not chosen.smoke)
    print(f"\n{'':<34}{'size':>8}{'µs each':>10}{'at 10x':>10}{'MB':>8}{'at 10x':>8}")
    for name, program in PROGRAMS.items():
        if chosen.smoke:
            measure(name, program.size // 20)
            continue
        growths: dict[int, list[float]] = {program.size: [], 10 * program.size: []}
        runs = {str(n): partial(in_new_process, name, n, mb) for n, mb in growths.items()}
        few, many = map(statistics.median, interleaved(runs, chosen.rounds).values())
        low, high = map(statistics.median, growths.values())
        print(f"{name:<34}{program.size:>8}{few:>10.1f}{many:>10.1f}{low:>8.0f}{high:>8.0f}")
        targets.at_most(f"{name}: time each, 10x to 1x", many / few, 1.5)
        if program.has_flat_memory:
            targets.at_most(f"{name}: memory, 10x to 1x", high / low, 1.5)
        else:
            targets.at_most(f"{name}: kB a task at 10x", high * 1024 / (10 * program.size), 4)
    targets.report()


if __name__ == "__main__":
    main()
