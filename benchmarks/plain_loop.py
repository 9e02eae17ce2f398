"""Programs as tasks, with default settings, against the same loops with no runtime.

Each program is written once. It gets a decorator, which is `sl.task` or does nothing, and a
function that reads a result. Each run has new tasks, so what their first calls cost is timed too.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from harness import Targets, interleaved, options, paired_ratio, require

import starloom as sl

Array = np.ndarray[Any, Any]
Tool = Callable[[Any], Any]
Program = Callable[[Tool, Tool], object]


def relax(source: sl.In, target: sl.Out) -> None:
    target[...] = 0.25 * (
        source[:-2, 1:-1] + source[2:, 1:-1] + source[1:-1, :-2] + source[1:-1, 2:]
    )


def stencil(n: int, tile: int, sweeps: int) -> Program:
    start = np.random.default_rng(0).random((n + 2, n + 2))

    def program(task: Tool, read: Tool) -> object:
        step, old, new = task(relax), start.copy(), start.copy()
        for _ in range(sweeps):
            for i in range(0, n, tile):
                for j in range(0, n, tile):
                    inner = new[i + 1 : i + tile + 1, j + 1 : j + tile + 1]
                    step(old[i : i + tile + 2, j : j + tile + 2], inner)
            old, new = new, old
        return old

    return program


def multiply(a: sl.In, b: sl.In, c: sl.Out) -> None:
    np.matmul(a, b, out=c)


def products(n: int, count: int) -> Program:
    a = np.random.default_rng(0).random((n, n)) / (n / 2)

    def program(task: Tool, read: Tool) -> object:
        step, old, new = task(multiply), a.copy(), np.empty_like(a)
        for _ in range(count):
            step(a, old, new)
            old, new = new, old
        return old

    return program


def dot(x: sl.In, y: sl.In) -> float:
    return float(x @ y)


def add_scaled(y: sl.InOut, factor: float, x: sl.In) -> None:
    y += factor * x


def scale_and_add(y: sl.InOut, factor: float, x: sl.In) -> None:
    y *= factor
    y += x


def laplacian(x: sl.In, y: sl.Out) -> None:
    np.multiply(x, 2.0, out=y)
    y[1:] -= x[:-1]
    y[:-1] -= x[1:]


def conjugate_gradients(n: int, steps: int) -> Program:
    b = np.random.default_rng(0).random(n)

    def program(task: Tool, read: Tool) -> object:
        apply, inner, add, update = map(task, (laplacian, dot, add_scaled, scale_and_add))
        x, r, p, q = np.zeros(n), b.copy(), b.copy(), np.empty(n)
        rr = read(inner(r, r))
        for _ in range(steps):
            apply(p, q)
            alpha = rr / read(inner(p, q))
            add(x, alpha, p)
            add(r, -alpha, q)
            rr, previous = read(inner(r, r)), rr
            update(p, rr / previous, r)
        return x

    return program


def collatz(counts: sl.Out, first: int, length: int) -> None:
    total = 0
    for number in range(first, first + length):
        while number > 1:
            number = 3 * number + 1 if number % 2 else number // 2
            total += 1
    counts[...] = total


def pure_python(tasks: int, length: int) -> Program:
    def program(task: Tool, read: Tool) -> object:
        count, totals = task(collatz), np.zeros(tasks)
        for index in range(tasks):
            count(totals[index, ...], 1000 + index * length % 5000, length)
        return totals

    return program


def integrate(x: sl.InOut, v: sl.InOut, steps: int) -> None:
    for _ in range(steps):
        v -= 0.01 * x
        x += 0.01 * v


def ensemble(members: int, steps: int) -> Program:
    """Long bodies that are made of short NumPy calls."""

    def program(task: Tool, read: Tool) -> object:
        run, x, v = task(integrate), np.ones((members, 2000)), np.zeros((members, 2000))
        for index in range(members):
            run(x[index], v[index], steps)
        return x

    return program


def sort_row(row: sl.InOut) -> None:
    row.sort()


def mixed_grains(rounds: int) -> Program:
    """Half of the time is in large sorts, which release the GIL, and half in small tiles."""
    rng = np.random.default_rng(0)
    rows, grid = rng.random((rounds, 500_000)), rng.random((514, 514))

    def program(task: Tool, read: Tool) -> object:
        step, sort = task(relax), task(sort_row)
        sorted_rows, old, new = rows.copy(), grid.copy(), grid.copy()
        for row in sorted_rows:
            sort(row)
            for i in range(0, 512, 32):
                for j in range(0, 512, 32):
                    step(old[i : i + 34, j : j + 34], new[i + 1 : i + 33, j + 1 : j + 33])
            old, new = new, old
        return old, sorted_rows

    return program


def programs(smoke: bool) -> dict[str, tuple[Callable[[], Program], float | None]]:
    """How to make each, and its target."""
    n, scale = (384, 0.02) if smoke else (1536, 1.0)

    def count(full: int) -> int:
        return max(round(full * scale), 2)

    tiles = {16: 0.7, 32: 0.8, 48: 0.85, 64: 0.9, 128: 1.0, 384: 1.5}
    return {
        **{
            f"stencil, tiles of {tile}": (partial(stencil, n, tile, count(30)), target)
            for tile, target in tiles.items()
        },
        "a chain of products": (partial(products, n, count(6)), 0.9),
        "conjugate gradients, 10,000 unknowns": (
            partial(conjugate_gradients, 10_000, count(8000)),
            0.7,
        ),
        "conjugate gradients, 3,000 unknowns": (
            partial(conjugate_gradients, 3000, count(2800)),
            None,
        ),
        "pure Python, short bodies": (partial(pure_python, count(15_000), 3), None),
        "pure Python, long bodies": (partial(pure_python, count(150), 300), None),
        "long bodies of short NumPy calls": (partial(ensemble, count(200), 300), None),
        "mixed grains": (partial(mixed_grains, count(30)), None),
    }


def seconds(program: Program, as_tasks: bool, results: dict[bool, Any]) -> float:
    with sl.Runtime() if as_tasks else nullcontext() as runtime:
        start = time.perf_counter()
        if runtime:
            result = program(sl.task, sl.Future.result)
            runtime.wait()
        else:
            result = program(lambda function: function, lambda value: value)
        elapsed = time.perf_counter() - start
    results[as_tasks] = result if isinstance(result, tuple) else (result,)
    return elapsed


def main() -> None:
    wanted = sys.argv.pop(1) if sys.argv[1:2] and sys.argv[1][0] != "-" else ""
    chosen = options(f"{__doc__}\nA first argument picks the programs with that text.", rounds=9)
    targets = Targets(enforced=not chosen.smoke)
    for name, (make, target) in programs(chosen.smoke).items():
        if wanted not in name:
            continue
        program, results = make(), dict[bool, Any]()
        runs = {str(flag): partial(seconds, program, flag, results) for flag in (False, True)}
        samples = interleaved(runs, chosen.rounds)
        for ours, plain in zip(results[True], results[False], strict=True):
            require(np.allclose(ours, plain, rtol=1e-9, atol=0), name)
        print(f"\n{name}: the plain loop takes {np.median(samples['False']):.3f} s")
        speed = paired_ratio(samples["False"], samples["True"])
        if target:
            targets.at_least(f"{name}: speed against the plain loop", speed, target)
    targets.report()


if __name__ == "__main__":
    main()
