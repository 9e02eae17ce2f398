"""How close an unchanged replay of a real run comes to that run's makespan."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np

import starloom as sl
from starloom.devices import discovery
from starloom.replay.simulate import replay


@sl.task
def nap(x: sl.InOut) -> None:
    time.sleep(0.002)


@sl.task
def nothing(x: sl.InOut) -> None: ...


@sl.task(on="opencl")
def double(x: sl.InOut) -> None:
    x += x


def main() -> None:
    options = harness.options(__doc__, rounds=7)
    scale = 1 if options.smoke else 10
    matrix = np.eye(200 * scale) * 2
    small, large = [np.zeros(8) for _ in range(8)], [np.zeros(50_000 * scale) for _ in range(6)]

    def barriers(rt: sl.Runtime) -> None:
        for _ in range(2 * scale):
            for x in small[:3]:
                nap(x)
            rt.wait()
            time.sleep(0.001)

    def offload(rt: sl.Runtime) -> None:
        for _ in range(scale):
            for x in large:
                double(x)
            rt.wait(large[0])

    def ratio(program: Callable[[sl.Runtime], Any], opencl: int = 0, **more: Any) -> float:
        ratios = []
        for _ in range(options.rounds + 1):  # the first calibrates
            with tempfile.TemporaryDirectory() as folder:
                with sl.Runtime(harness.WORKERS, 0, opencl, trace=folder, **more) as rt:
                    program(rt)
                result = replay(Path(folder))
            harness.require(result.stats.tasks_by_device == rt.stats().tasks_by_device, "tasks")
            ratios.append(result.stats.makespan_s / result.recorded.makespan_s)
        return statistics.median(ratios[1:])

    programs: dict[str, Callable[[sl.Runtime], Any]] = {
        "Cholesky, tiles of 256": lambda rt: sl.linalg.cholesky(matrix, 256),
        "2 ms tasks between barriers": barriers,
        "result() after each empty task": lambda rt: [
            nothing(small[0]).result() for _ in range(100 * scale)
        ],
        "empty tasks": lambda rt: [nothing(small[i % 8]) for i in range(2000 * scale)],
    }
    figures = {name: ratio(program) for name, program in programs.items()}
    if discovery.exists("opencl"):
        figures["OpenCL"] = ratio(offload, 1)
        figures["OpenCL, memory for half the data"] = ratio(
            offload, 1, device_memory=3 * large[0].nbytes
        )
    harness.show("Replayed makespan / recorded makespan", figures)


if __name__ == "__main__":
    main()
