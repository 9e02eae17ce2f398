"""Interleaved runs, medians, and the table of targets that every benchmark prints."""

import argparse
import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from starloom.devices.cpu import model_name, usable_cores

WORKERS = 2
TARGETS_FILE = "BENCHMARK_TARGETS"  # the variable by which run_all.py asks for them as JSON
_SETTLE_S = 0.2  # BLAS threads spin for a while after a call, and would slow the next contender


def options(description: str, rounds: int, selects: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds, help="runs of each contender")
    parser.add_argument(
        "--smoke", action="store_true", help="tiny sizes: check the results, not the targets"
    )
    if selects:
        parser.add_argument(
            "--only", nargs="+", default=[""], help="cases with these in their names"
        )
    chosen = parser.parse_args()
    if chosen.smoke:
        chosen.rounds = 1
    print(f"{model_name()}, {usable_cores()} cores, {WORKERS} workers, medians of {chosen.rounds}")
    return chosen


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return medians_of(interleaved(contenders, rounds))


def interleaved(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Run each contender once per round, so that the machine's drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_SETTLE_S)
            samples[name].append(run())
    return samples


def medians_of(samples: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items()}


def paired_ratio(ours: list[float], theirs: list[float]) -> float:
    """The median of each round's ratio, which drift disturbs less than a ratio of medians."""
    from scipy.stats import binom  # which would weigh on the memory benchmarks

    ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    line = f"  {'ratio in a round':<44}{statistics.median(ratios):>10.3f}"
    if beyond := int(binom.ppf(0.025, len(ratios), 0.5)):  # by the sign test
        line += f"  (95% interval {ratios[beyond - 1]:.3f} to {ratios[-beyond]:.3f})"
    print(line)
    return statistics.median(ratios)


def seconds_on_threads(work: Callable[[int], object], count: int) -> float:
    """Each of `count` plain threads calls `work` with its own index."""
    threads = [threading.Thread(target=work, args=(index,)) for index in range(count)]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return time.perf_counter() - start


def show(title: str, figures: Mapping[str, float]) -> None:
    print(f"\n{title}")
    for name, value in figures.items():
        print(f"  {name:<44}{value:>10.2f}")


def require(correct: object, what: str) -> None:
    if not correct:
        sys.exit(f"wrong result: {what}")


class Target(NamedTuple):
    name: str
    value: float
    relation: str
    bound: float

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.relation == ">=" else self.value <= self.bound


class Targets:
    def __init__(self, enforced: bool) -> None:
        self._enforced = enforced
        self._rows: list[Target] = []

    def at_least(self, name: str, value: float, bound: float) -> None:
        self._rows.append(Target(name, float(value), ">=", bound))

    def at_most(self, name: str, value: float, bound: float) -> None:
        self._rows.append(Target(name, float(value), "<=", bound))

    def report(self) -> None:
        if path := os.environ.get(TARGETS_FILE):
            Path(path).write_text(json.dumps(self._rows))
        if not self._enforced:
            return
        print("\nTargets")
        for row in self._rows:
            verdict = "met" if row.met else "MISSED"
            print(f"  {row.name:<56}{row.value:>8.2f}  {row.relation} {row.bound:<6}{verdict}")
        sys.exit(0 if all(row.met for row in self._rows) else 1)
