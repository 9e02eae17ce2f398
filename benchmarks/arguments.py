"""What a call costs with each kind of argument, from submission to completion.

To compare with another version, install it with `pip install --no-deps --target FOLDER`, and name
that folder in STARLOOM_BASELINE. Each run is a process of its own.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from harness import WORKERS, Targets, interleaved, medians_of, options, paired_ratio, require, show

import starloom as sl

Array = np.ndarray[Any, Any]
SCALE = 2.0
ITEMS = 100_000


@dataclass
class Fields:
    a: Array
    b: Array
    c: Array


def helper(x: Array) -> float:
    return SCALE * np.size(x)


@sl.task
def one(x: sl.InOut) -> None:
    pass


@sl.task
def with_globals(x: sl.InOut) -> None:
    if SCALE < 0:
        helper(np.abs(x))


@sl.task
def read_three(a: sl.In, b: sl.In, c: sl.In) -> None:
    pass


@sl.task
def write_three(a: sl.InOut, b: sl.InOut, c: sl.InOut) -> None:
    pass


@sl.task
def read(value: sl.In) -> None:
    pass


def calls() -> dict[str, Callable[[], object]]:
    a, b, c = np.zeros((3, 8))
    fields, numbers = Fields(a, b, c), [float(i) for i in range(ITEMS)]
    return {
        "one array": lambda: one(a),
        "one array, a body with globals": lambda: with_globals(a),
        "three arrays, read": lambda: read_three(a, b, c),
        "three arrays, written": lambda: write_three(a, b, c),
        "a dataclass of them, read": lambda: read(fields),
        "a dataclass of them, written": lambda: one(fields),
        "a list of numbers": lambda: read(numbers),
    }


def microseconds(name: str, count: int) -> float:
    call, warm_up = calls()[name], count // 20
    with sl.Runtime(WORKERS, cuda=0, opencl=0) as runtime:
        for _ in range(warm_up):
            call()
        runtime.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        runtime.wait()
        seconds = time.perf_counter() - start
    require(runtime.stats().tasks_by_device["cpu"] == warm_up + count, "not every task ran")
    return seconds / count * 1e6


def in_new_process(name: str, count: int, package: str | None = None) -> float:
    folders = filter(None, [package, os.path.dirname(__file__)])
    program = f"import arguments; print(arguments.microseconds({name!r}, {count}))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def main() -> None:
    chosen = options(__doc__, rounds=15)
    count = 1000 if chosen.smoke else 300_000
    names = list(calls())
    runs = {name: partial(in_new_process, name, count) for name in names}
    runs[names[-1]] = partial(in_new_process, names[-1], count // 500)
    compared = names[:4] if (baseline := os.environ.get("STARLOOM_BASELINE")) else []
    runs |= {f"{name}, baseline": partial(runs[name], baseline) for name in compared}
    samples = interleaved(dict(sorted(runs.items())), chosen.rounds)
    figures = medians_of(samples)
    show("µs for each call", figures)

    targets = Targets(enforced=not chosen.smoke)
    for name in compared:
        print(f"\n{name}, against the baseline")
        ratio = paired_ratio(samples[name], samples[f"{name}, baseline"])
        targets.at_most(f"{name}: against the baseline", ratio, 1.1)
    for use in ("read", "written"):
        ratio = figures[f"a dataclass of them, {use}"] / figures[f"three arrays, {use}"]
        targets.at_most(f"a dataclass, {use}: against its arrays", ratio, 3)
    targets.at_most("a list of numbers: ns an item", figures[names[-1]] * 1e3 / ITEMS, 10)
    targets.report()


if __name__ == "__main__":
    main()
