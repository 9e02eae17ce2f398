"""`starloom.numpy` against NumPy, from single elements to arrays far beyond the caches.

A first argument picks one part: curve, small, bandwidth or memory.
"""

import os
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from harness import WORKERS, Targets, medians, options, require, seconds_on_threads, show

import starloom as sl
import starloom.numpy as snp

try:
    import numexpr
except ImportError:
    numexpr = None

TINY = 1000
SMALL = 10_000  # the target for small arrays holds up to here
SMALL_TARGET = 0.7
EXPRESSIONS = (
    "a * x + y",
    "(x - y) * (x + y) / (1 + x * x) + a * y - x",
    "sin(x) * exp(-y) + log(1 + x * y)",
)
# Each leaves what there is to check in `r`, or in the arrays. `m` has the elements of `x` in rows.
SCALAR_LOOPS = {
    "read x[i]": "r = 0.0\nfor i in range(n): r += x[i]",
    "write x[i]": "for i in range(n): x[i] = a",
    "read and write m[i, j]": (
        "for i in range(n // 10):\n for j in range(10): m[i, j] = 0.5 * (m[i, j] + a)"
    ),
    "iterate": "r = 0.0\nfor value in x: r += value",
    "iterate over rows": "for row in m: r = row",
}
READS = {
    "take a slice": "r = x[1:-1]",
    "x.sum()": "r = float(x.sum())",
    "np.max(x)": "r = float(np.max(x))",
    "np.dot": "r = float(np.dot(x, y))",
}
SMALL_CALLS = {
    "add slices": "r = x[1:] + x[:-1]",
    "assign to a slice": "y[1:-1] = 0.5 * (x[2:] + x[:-2])",
    "update in place": "y += x",
    "m.sum(axis=0)": "r = m.sum(axis=0)",
    "np.zeros": "r = np.zeros(n)",
    "np.where": "r = np.where(x > 0.5, x, y)",
    "np.concatenate": "r = np.concatenate((x, y))",
}
NEED_NO_WAIT = {*SCALAR_LOOPS.values(), *READS.values()}

Names = dict[str, Any]
Loop = Callable[[int], float]


def operands(module: ModuleType, n: int) -> Names:
    rng = np.random.default_rng(0)
    x, y = module.array(rng.random(n)), module.array(rng.random(n))
    names = {"np": module, "n": n, "a": 1.5, "x": x, "y": y, "r": 0.0, "wait": sl.wait}
    names |= {function: getattr(module, function) for function in ("sin", "exp", "log")}
    if n <= SMALL:
        names["m"] = x.reshape(-1, 10).copy()
    sl.wait()
    return names


def loop(statement: str, names: Names) -> Loop:
    """Seconds for each of so many runs, with every result finished.

    A result that dies unread might never be computed, so ours waits for each, on the clock. Up to
    `TINY` elements each operation runs at once, and one wait ends the loop.
    """
    ours = names["np"] is snp
    if ours and names["n"] > TINY and statement not in NEED_NO_WAIT:
        statement += "\nwait()"
    timer = timeit.Timer(statement, "y = globals()['y']; import gc; gc.enable()", globals=names)

    def seconds(count: int) -> float:
        elapsed = timer.timeit(count)
        start = time.perf_counter()
        if ours:
            sl.wait()
        return (elapsed + time.perf_counter() - start) / count

    return seconds


def race(loops: Mapping[str, Loop], rounds: int, sample_s: float) -> dict[str, float]:
    """Medians of interleaved samples. Nothing here leaves threads spinning, so none has a pause."""
    count = 1
    while (elapsed := loops["NumPy"](count) * count) < sample_s / 4:
        count *= 4
    count = max(round(count * sample_s / elapsed), 1)
    samples = [[run(count) for run in loops.values()] for _ in range(rounds)]
    return dict(zip(loops, np.median(samples, axis=0), strict=True))


def check(statement: str, plain: Names, ours: Names, exact: bool) -> None:
    """Both are left in the same state, if they began so."""
    for names in (plain, ours):
        exec(statement, names)
    same = np.array_equal if exact else partial(np.allclose, rtol=1e-12, atol=0)
    for name in ("r",) if exact else ("r", "x", "y", "m"):
        require(same(np.asarray(ours[name]), plain[name]), f"{statement}, on {plain['n']}")
    plain["r"] = ours["r"] = 0.0


def curve(rounds: int, smoke: bool, targets: Targets) -> None:
    lowest = dict.fromkeys(EXPRESSIONS, np.inf)
    print("\nNanoseconds an element under NumPy, and speeds against it")
    print(f"  {'':<46}{'elements':>12}{'NumPy':>10}{'ours':>8}{'numexpr':>9}")
    for n in (10**power for power in range(1, 6 if smoke else 9)):
        plain, ours = operands(np, n), operands(snp, n)
        for expression in EXPRESSIONS:
            statement = f"r = {expression}"
            check(statement, plain, ours, exact=True)
            loops = {"NumPy": loop(statement, plain), "ours": loop(statement, ours)}
            if numexpr:
                names = {**plain, "evaluate": partial(numexpr.evaluate, local_dict=plain)}
                loops["numexpr"] = loop(f"r = evaluate({expression!r})", names)
            times = race(loops, rounds if n < 10**8 else min(rounds, 3), 0.001 if smoke else 0.04)
            speed = times["NumPy"] / times["ours"]
            peer = f"{times['NumPy'] / times['numexpr']:.2f}" if numexpr else "-"
            each = times["NumPy"] / n * 1e9
            print(f"  {expression:<46}{n:>12,}{each:>10.2f}{speed:>8.2f}{peer:>9}", flush=True)
            if n <= SMALL:
                lowest[expression] = min(lowest[expression], speed)
    for expression, speed in lowest.items():
        targets.at_least(f"small: {expression}", speed, SMALL_TARGET)


def small(rounds: int, smoke: bool, targets: Targets) -> None:
    sizes = (10, 100) if smoke else (10, 100, 1000, SMALL)
    print(f"\n{'Speed against NumPy, by elements':<34}" + "".join(f"{n:>8,}" for n in sizes))
    for name, statement in (SCALAR_LOOPS | READS | SMALL_CALLS).items():
        speeds = []
        for n in sizes:
            plain, ours = operands(np, n), operands(snp, n)
            check(statement, plain, ours, exact=False)
            loops = {"NumPy": loop(statement, plain), "ours": loop(statement, ours)}
            times = race(loops, rounds, 0.001 if smoke else 0.015)
            speeds.append(times["NumPy"] / times["ours"])
        print(f"  {name:<32}" + "".join(f"{speed:>8.2f}" for speed in speeds), flush=True)
        targets.at_least(f"small: {name}", min(speeds), SMALL_TARGET)
    print(f"  An idle wait takes {timeit.timeit(sl.wait, number=1000) * 1e6:.0f} ns")


def bandwidth(rounds: int, smoke: bool, targets: Targets) -> None:
    """Counts the bytes that a kernel must read and write, and none that the caches add."""
    n = 100_000 if smoke else 50_000_000
    plain, ours = operands(np, n), operands(snp, n)
    sources, copies = (np.array_split(array, WORKERS) for array in (plain["x"], np.ones(n)))
    statement = f"r = {EXPRESSIONS[0]}"
    runs = {
        "np.copyto on plain threads": partial(
            seconds_on_threads, lambda index: np.copyto(copies[index], sources[index]), WORKERS
        ),
        "NumPy": partial(loop(statement, plain), 3),
        "ours": partial(loop(statement, ours), 3),
    }
    times = {name: run() for name, run in runs.items()} if smoke else medians(runs, rounds)
    rates = {
        name: arrays * 8 * n / seconds / 1e9
        for (name, seconds), arrays in zip(times.items(), (2, 3, 3), strict=True)
    }
    share = rates["ours"] / rates["np.copyto on plain threads"]
    show(f"GB/s of {EXPRESSIONS[0]} on {n:,} elements", {**rates, "our share of the copy's": share})


def resident_mib() -> float:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory(rounds: int, smoke: bool, targets: Targets) -> None:
    """The arrays are large enough to be recorded, and nothing waits until the end."""
    n, steps = 50_000, 1000 if smoke else 1_000_000
    x, total = snp.zeros(n), snp.zeros(n)
    resident = {}
    for step in range(1, steps + 1):
        x = 0.5 * x + 1.0
        total += x
        if step % (steps // 10) == 0:
            resident[f"after {step:,} steps"] = resident_mib()
    require(np.allclose(np.asarray(total), 2 * steps - 2, rtol=1e-9), "the loop that never reads")
    show(f"Resident MiB of a loop over {n:,} elements that never reads a value", resident)
    first, *later = resident.values()
    targets.at_most("MiB gained after the first tenth of the steps", max(later) - first, 10)


def main() -> None:
    # Memory comes first, as pages that the others leave in a pool could hide growth.
    parts = {part.__name__: part for part in (memory, small, curve, bandwidth)}
    wanted = sys.argv.pop(1) if sys.argv[1:2] and sys.argv[1][0] != "-" else ""
    chosen = options(__doc__, rounds=5)
    if wanted and wanted not in parts:
        sys.exit(f"the parts are {', '.join(parts)}")
    targets = Targets(enforced=not chosen.smoke)
    for name, part in parts.items():
        if wanted in ("", name):
            part(chosen.rounds, chosen.smoke, targets)
    targets.report()


if __name__ == "__main__":
    main()
