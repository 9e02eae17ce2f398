"""Time under each shared lock for a task, with 128 workers, and the cores that it allows.

lock_time.c times every hold of the executor's mutex and of the ready queues', by any thread. Bodies
are native, and declared to take 100 µs. With a backlog, a window's worth of tasks is pending, and
bodies spin for a tenth of that time. Without, they sleep for all of it, so workers keep up with the
program and have to be woken. If there is an OpenCL device, the backlogs also run beside it.
"""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Targets, options, require

import starloom as sl
from starloom.devices import discovery

WORKERS = 128
TASK_US = 100
BACKLOG = 8000
MOST_HOLDS = 1 << 22  # as in lock_time.c
# Whether there is a backlog, and what a device can run if there is one.
SETTINGS = {
    "backlog": (True, None),
    "sleeping": (False, None),
    "idle device": (True, "nothing"),
    "device, own tasks": (True, "others"),
    "device, all tasks": (True, "all"),
}

Calls = Iterator[tuple[int, int, int]]  # two tiles to read, and one to update


def chains() -> Calls:
    return ((0, 0, 1 + k % 4096) for k in itertools.count())


def stencil(width: int = 512) -> Calls:
    for step, i in ((step, i) for step in itertools.count() for i in range(width)):
        old, new = step % 2 * width, (1 - step % 2) * width
        yield old + (i - 1) % width, old + (i + 1) % width, new + i


def cholesky(n: int = 84) -> Calls:
    for k in range(n):
        yield n * n, n * n, k * n + k
        yield from ((k * n + k, k * n + k, m * n + k) for m in range(k + 1, n))
        for j, m in itertools.combinations_with_replacement(range(k + 1, n), 2):
            yield m * n + k, j * n + k, m * n + j


class Timer:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self._counts = (ctypes.c_int32 * 2).in_dll(self.library, "hold_counts")
        self._watched = (ctypes.c_void_p * 2).in_dll(self.library, "watched")
        self._timing = ctypes.c_int32.in_dll(self.library, "timing")
        self.start()
        self.library.hold_for_nothing(10_000)
        self.own_us = np.nanmedian(self.stop()[0])

    def start(self) -> None:
        self._counts[:], self._watched[:], self._timing.value = (0, 0), (None, None), 1

    def stop(self) -> list[np.ndarray]:
        """Microseconds of each hold of each mutex; NaN where its thread may have been preempted."""
        self._timing.value = 0
        rows = (ctypes.c_int32 * MOST_HOLDS * 2).in_dll(self.library, "holds")
        holds = [np.asarray(row)[:count] for row, count in zip(rows, self._counts, strict=True)]
        return [np.where(each < 0, np.nan, each / 1e3) for each in holds]


def measure(
    timer: Timer, calls: list[tuple[int, int, int]], backlog: bool, on_device: str | None
) -> list[float]:
    # The cost is given, since bodies take longer where workers outnumber cores.
    native = partial(sl.task, cost=TASK_US * 1e-6)
    body, us = (timer.library.spin, TASK_US // 10) if backlog else (timer.library.nap, TASK_US)
    function = sl.native(body, "void body(long us, void *a, void *b, void *c)")
    task = native(function, modes={"a": sl.In, "b": sl.In, "c": sl.InOut})
    if on_device == "all":
        task.on("opencl", cost=TASK_US * 1e-6 / 4)(lambda us, a, b, c: None)
    other = sl.task(lambda: None, on="opencl")
    wait_at_gate = native(sl.native(timer.library.wait_at_gate, "void wait_at_gate(void)"))
    tiles = list(np.zeros((1 + max(map(max, calls)), 8)))
    batch, gated = (BACKLOG, WORKERS) if backlog else (len(calls), 0)
    with sl.Runtime(WORKERS, cuda=0, opencl=int(bool(on_device)), window=2 * BACKLOG) as runtime:
        timer.start()
        for first in range(0, len(calls), batch):
            if on_device in ("others", "all"):
                other()
            timer.library.close_gate()
            for _ in range(gated):
                wait_at_gate()
            for a, b, c in calls[first : first + batch]:
                task(us, tiles[a], tiles[b], tiles[c])
            timer.library.open_gate(gated)
            runtime.drain()
        holds, queues = (each - timer.own_us for each in timer.stop())
    require(len(holds) >= 2 * len(calls), "the mutex was not found")
    per_task = [np.nanmean(each) * len(each) / len(calls) for each in (holds, queues)]
    return [*per_task, *np.nanpercentile(holds, [99.9, 100]), 100 * np.isnan(holds).mean()]


def run_again_with_the_timer() -> int:
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/lock_time.so", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        variables = os.environ | {"LD_PRELOAD": library, "STARLOOM_HOME": folder}
        return subprocess.run([sys.executable, *sys.argv], env=variables, check=False).returncode


def main() -> None:
    if not os.environ.get("LD_PRELOAD", "").endswith("lock_time.so"):
        sys.exit(run_again_with_the_timer())
    chosen = options(__doc__, rounds=5, selects=True)
    timer, targets = Timer(os.environ["LD_PRELOAD"]), Targets(enforced=not chosen.smoke)
    columns = ("executor µs", "queues µs", "99.9% µs", "longest µs", "% preempted", "cores")
    print(f"\n{f'{WORKERS} workers':<30}" + "".join(f"{column:>13}" for column in columns))
    cases = {}
    for (title, setting), graph in itertools.product(SETTINGS.items(), (chains, stencil, cholesky)):
        name = f"{graph.__name__}, {title}"
        can_run = not setting[1] or discovery.exists("opencl")
        if can_run and any(part in name for part in chosen.only):
            calls = list(itertools.islice(graph(), 1000 if chosen.smoke else 80_000))
            cases[name] = partial(measure, timer, calls, *setting)
    samples = [[run() for run in cases.values()] for _ in range(chosen.rounds)]
    for name, figures in zip(cases, np.median(samples, axis=0), strict=True):
        cores = TASK_US / max(figures[:2])
        print(f"  {name:<28}" + "".join(f"{x:>13.2f}" for x in (*figures, cores)))
        targets.at_least(f"{name}: cores at {TASK_US} µs a task", cores, WORKERS)
    targets.report()


if __name__ == "__main__":
    main()
