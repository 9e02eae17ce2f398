"""How often `starloom trace compare` is right about real runs, and its time on large traces."""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import harness
import numpy as np

import starloom as sl
from starloom.devices import discovery

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from planted_traces import many_tasks

SIDE = 256


@sl.task
def multiply(a: sl.In, c: sl.InOut, times: int) -> None:
    for _ in range(times):
        np.matmul(a, a, out=c)


@sl.task
def collect(total: sl.InOut, times: int, *parts: sl.In) -> None:
    for _ in range(times):
        np.matmul(parts[0], parts[-1], out=total)


@sl.task(on="opencl")
def touch(x: sl.InOut) -> None:
    x[:8].fill(1)


def run(
    steps: int,
    work: int = 2,
    tasks: int = 8,
    serial: int = 2,
    pause_s: float = 0.0,
    cpus: int = harness.WORKERS,
    megabytes: int = 0,
) -> sl.trace.Trace:
    a, total = np.full((SIDE, SIDE), 1 / SIDE), np.zeros((SIDE, SIDE))
    parts, moved = [a.copy() for _ in range(tasks)], np.ones(megabytes << 18, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        with sl.Runtime(cpus, 0, int(megabytes > 0), trace=folder) as rt:
            for _ in range(steps):
                for part in parts:
                    multiply.options(threads=1)(a, part, work)
                collect.options(threads=1)(total, serial, *parts)
                rt.wait()
                if megabytes:
                    touch(moved)
                    rt.wait()
                time.sleep(pause_s)
        return sl.trace.load(folder)


PLANTED = {  # the change, and the cause and name that must come first
    "a slower task": ({"work": 3}, "slower_tasks", "multiply"),
    "a slower serial task": ({"serial": 6}, "slower_tasks", "collect"),
    "more tasks": ({"tasks": 12}, "more_tasks", "multiply"),
    "a slower program": ({"pause_s": 0.003}, "waiting", "program"),
    "one worker fewer": ({"cpus": 1}, "waiting", "parallelism"),
    "larger transfers": ({"megabytes": 24}, "transfers", None),
}


def main() -> None:
    options = harness.options(__doc__, rounds=20)
    steps, targets = 2 if options.smoke else 16, harness.Targets(enforced=not options.smoke)
    run(steps)
    usual = [run(steps) for _ in range(2 * options.rounds + 1)]
    same = [sl.trace.compare(a, b, threshold=0.1) for a, b in pairwise(usual)]
    figures = {
        "median difference (%)": 100 * np.median([abs(result.change) for result in same]),
        "largest difference (%)": 100 * max(abs(result.change) for result in same),
        "called slower or faster (%)": 100 * np.mean([r.outcome != "same" for r in same]),
        "failed a threshold of 10% (%)": 100 * np.mean([not result.passed for result in same]),
    }
    if not options.smoke:
        fives = [
            (usual[at : at + 10 : 2], usual[at + 1 : at + 10 : 2]) for at in range(len(usual) - 9)
        ]
        differ = [sl.trace.compare(*sides).outcome != "same" for sides in fives]
        figures["called so with --runs 5 (%)"] = 100 * np.mean(differ)
    harness.show(f"{len(same)} pairs of runs of one program", figures)

    found = {}
    for label, (change, *expected) in PLANTED.items():
        base = {"megabytes": 1} if "megabytes" in change else {}
        if base and (options.smoke or not discovery.exists("opencl")):
            continue
        run(steps, **base)
        results = [
            sl.trace.compare(run(steps, **base), run(steps, **change))
            for _ in range(-(-options.rounds // 2))
        ]
        firsts = [
            [c.cause, c.name] for r in results if r.outcome == "slower" for c in r.changes[:1]
        ]
        found[label] = 100 * firsts.count(expected) / len(results)
    harness.show("Pairs in which the planted change comes first (%)", found)
    targets.at_least("planted changes that come first (%)", np.mean(list(found.values())), 90)

    seconds = {}
    for count in (8000,) if options.smoke else (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            path = many_tasks(Path(folder), count)
            start = time.perf_counter()
            harness.require(
                sl.trace.compare(path, path).outcome == "same", "a trace against itself"
            )
            seconds[f"{count:,} tasks in each"] = time.perf_counter() - start
    harness.show("Seconds to load and compare two traces", seconds)
    targets.report()


if __name__ == "__main__":
    main()
