"""Runs a random mix of checked programs for ten minutes, and fails if the process keeps growing.

Two processes run side by side, so that growth points to its cause. One keeps a single runtime
open, with a device, a trace and counters. The other opens and closes runtimes of every kind. This
process only collects their samples, and ends one that hangs. It needs Linux.
"""

import argparse
import ctypes
import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection, wait
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from harness import WORKERS, Targets, require
from soak_programs import (
    DEVICE_MEMORY,
    FILL_THE_MODELS,
    NEED_NO_RUNTIME,
    PROGRAMS,
    Planted,
    doubled,
)

import starloom as sl
from starloom.devices import discovery
from starloom.runtime.options import SCHEDULERS

SAMPLES = 60
WARM_UP_STEPS = {"one": len(FILL_THE_MODELS) + 1000, "many": 300}
HANG_S = 120
LONGEST_STEP_S = 1.0  # a longer one is counted as this: the process was suspended, or compiled
MIB = 2**20

# How much each figure may rise from the second quarter of the run to the last. The warm-up and the
# first quarter load libraries, compile kernels and fill the bounded caches.
ALLOWED = {
    "resident MiB": 8,
    "C heap MiB": 2,
    "Python objects": 2000,
    "Python blocks": 10_000,
    "threads": 0,
    "file descriptors": 0,
    "memory maps": 16,
}

Program = Callable[[Any, Random, tuple[str, ...]], None]


class Sample(NamedTuple):
    seconds: float
    runtimes: int
    tasks: int
    figures: dict[str, float]


class FirstFree:
    def place(self, task: sl.ReadyTask, workers: Sequence[sl.Worker]) -> sl.Worker:
        return min(workers, key=lambda worker: worker.free_in_s)


def _tasks_run(rt: sl.Runtime) -> int:
    return sum(rt.stats().tasks_by_device.values())


def one_runtime(programs: list[Program], rng: Random, opencl: int) -> Iterator[tuple[int, int]]:
    """Each step runs one program, and yields the runtimes and tasks so far."""
    kinds = ("cpu", "opencl")[: 1 + opencl]
    with sl.Runtime(
        WORKERS, 0, opencl, device_memory=DEVICE_MEMORY, trace="trace", counters=["page-faults"]
    ) as rt:
        filling = [program for program in FILL_THE_MODELS if program in programs]
        for program in chain(programs, filling, iter(lambda: rng.choice(programs), None)):
            program(rt, rng, kinds)
            yield 1, _tasks_run(rt)


def many_runtimes(programs: list[Program], rng: Random, opencl: int) -> Iterator[tuple[int, int]]:
    """Each step opens a runtime, runs two programs, and leaves it in one of several ways."""
    runtimes = tasks = 0
    while True:
        devices = rng.randint(0, opencl)
        kinds = ("cpu", "opencl")[: 1 + devices]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            settings: dict[str, Any] = {
                "scheduler": rng.choice((*SCHEDULERS, FirstFree())),
                "device_memory": DEVICE_MEMORY * rng.choice((1, 100)),
                "trace": rng.choice((None, folder)),
                "counters": rng.choice(((), ("page-faults", "task-clock"))),
                "sample_log": rng.choice((None, None, Path(folder, "samples"))),
                "window": rng.choice((4, 8192)),
                "stall_s": rng.choice((None, 0.001, 60)),
                "check": rng.random() < 0.2,
            }
            rt = sl.Runtime(rng.randint(1, 4), 0, devices, **settings)
            with suppress(Planted, KeyboardInterrupt), rt:
                for program in rng.choices(programs, k=2):
                    program(rt, rng, kinds)
                doubled(1).result()
                if ending := rng.choice((None, None, Planted, KeyboardInterrupt)):
                    for n in range(20):
                        doubled(n)
                    raise ending
            if settings["trace"] and rng.random() < 0.1:
                require(sl.trace.explain(folder).makespan_s > 0, "a trace's makespan")
        # Often enough that Dask's runtime is kept alive at every sample, and never opens anew.
        if standalone := [program for program in programs if program in NEED_NO_RUNTIME]:
            rng.choice(standalone)(None, rng, ("cpu",))
        runtimes, tasks = runtimes + 1, tasks + _tasks_run(rt)
        yield runtimes, tasks


LIVES = {"one": one_runtime, "many": many_runtimes}


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


_mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)


def measure() -> dict[str, float]:
    gc.collect()
    process = Path("/proc/self")
    resident_pages = int((process / "statm").read_text().split()[1])
    figures = {
        "resident MiB": resident_pages * os.sysconf("SC_PAGE_SIZE") / MIB,
        "Python objects": len(gc.get_objects()),
        "Python blocks": sys.getallocatedblocks(),
        "threads": len(os.listdir(process / "task")),
        "file descriptors": len(os.listdir(process / "fd")),
        "memory maps": (process / "maps").read_bytes().count(b"\n"),
    }
    if _mallinfo2:
        _mallinfo2.restype = _HeapStatistics
        heap = _mallinfo2()
        figures["C heap MiB"] = (heap.in_use + heap.mapped) / MIB
    return figures


def live(life: str, chosen: argparse.Namespace, folder: str, parent: Connection) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the programs swallow KeyboardInterrupt
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*counter", RuntimeWarning)  # perf may be closed to us
    logging.getLogger("starloom").addHandler(logging.NullHandler())  # for stall reports
    os.chdir(tempfile.mkdtemp(dir=folder))
    os.environ["STARLOOM_HOME"] = folder  # both processes save to one store
    programs = [p for p in PROGRAMS if not chosen.programs or p.__name__ in chosen.programs]
    opencl = int(discovery.exists("opencl"))
    steps = LIVES[life](programs, Random(chosen.seed), opencl)
    for _ in range(0 if chosen.smoke else WARM_UP_STEPS[life]):
        next(steps)
        parent.send(None)
    samples = 1 if chosen.smoke else SAMPLES
    seconds = 0.0
    for number in range(1, samples + 1):
        while seconds < chosen.seconds * number / samples:
            start = time.monotonic()
            counts = next(steps)
            seconds += min(time.monotonic() - start, LONGEST_STEP_S)
            parent.send(None)
        parent.send(Sample(seconds, *counts, measure()))
    steps.close()


def watch(chosen: argparse.Namespace, folder: str) -> dict[str, list[Sample]]:
    """Run the lives. Silence is counted in ticks, so suspending all processes is no hang."""
    context = multiprocessing.get_context("spawn")
    samples: dict[str, list[Sample]] = {life: [] for life in chosen.lives}
    children, silent_ticks = {}, {}
    for life in samples:
        pipe, other_end = context.Pipe(duplex=False)
        child = context.Process(target=live, args=(life, chosen, folder, other_end), name=life)
        child.start()
        other_end.close()
        children[pipe], silent_ticks[pipe] = child, 0
    try:
        while children:
            time.sleep(1)
            for pipe, child in list(children.items()):
                silent_ticks[pipe] += 1
                try:
                    while wait([pipe], 0):
                        silent_ticks[pipe] = 0
                        if sample := pipe.recv():
                            samples[child.name].append(sample)
                except EOFError:
                    children.pop(pipe).join()
                    if child.exitcode:
                        sys.exit(f"{child.name!r} ended with status {child.exitcode}")
                if silent_ticks[pipe] == HANG_S:
                    print(f"{child.name!r} has hung; its threads follow", file=sys.stderr)
                    os.kill(child.pid, signal.SIGABRT)
    finally:
        for child in children.values():
            child.kill()
            child.join()
    return samples


def judge(life: str, samples: list[Sample], targets: Targets) -> None:
    """A leak raises even the lowest sample of a stretch, and work in flight does not."""
    last = samples[-1]
    print(f"\n{life}: {last.seconds:.0f} s, {last.runtimes:,} runtimes, {last.tasks:,} tasks")
    print(f"  {'lowest in each quarter':<24}" + "".join(f"{n:>12}" for n in range(1, 5)))
    size = max(len(samples) // 4, 1)
    quarters = [samples[start : start + size] for start in range(0, len(samples), size)]
    for name in filter(last.figures.__contains__, ALLOWED):
        lowest = [min(sample.figures[name] for sample in quarter) for quarter in quarters]
        print(f"  {name:<24}" + "".join(f"{value:>12,.1f}" for value in lowest))
        if len(lowest) > 1:
            targets.at_most(f"{life}: growth in {name}", lowest[-1] - lowest[1], ALLOWED[name])


def main() -> None:
    names = [program.__name__ for program in PROGRAMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="time in programs, once warm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lives", nargs="+", choices=LIVES, default=list(LIVES))
    parser.add_argument("--programs", nargs="+", choices=names, help="only these, to find a cause")
    parser.add_argument("--smoke", action="store_true", help="check the results, not the growth")
    chosen = parser.parse_args()
    if chosen.smoke:
        chosen.seconds = 3
    if not discovery.exists("opencl"):
        print("There is no OpenCL device, so every task runs on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        samples = watch(chosen, folder)
    targets = Targets(enforced=not chosen.smoke)
    for life in samples:
        judge(life, samples[life], targets)
    targets.report()


if __name__ == "__main__":
    main()
