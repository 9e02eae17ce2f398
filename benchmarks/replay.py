"""How close a replay comes to the recorded run, and to real runs on other numbers of workers."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import plain_loop

import starloom as sl
from starloom.devices import discovery
from starloom.devices.cpu import usable_cores
from starloom.replay.simulate import replay


@sl.task
def nap(x: sl.InOut) -> None:
    time.sleep(0.002)


@sl.task
def nothing(x: sl.InOut) -> None: ...


@sl.task(on="opencl")
def double(x: sl.InOut) -> None:
    x += x


def contending_programs(smoke: bool) -> dict[str, plain_loop.Program]:
    n, scale = (384, 1) if smoke else (1536, 20)
    return {
        **{f"tiles of {t}": plain_loop.stencil(n, t, 2 + scale // 2) for t in (32, 64, 128)},
        "conjugate gradients": plain_loop.conjugate_gradients(10_000, 100 * scale),
        "pure Python, short": plain_loop.pure_python(400 * scale, 3),
        "pure Python, long": plain_loop.pure_python(5 * scale, 300),
        "short NumPy calls": plain_loop.ensemble(6 * scale, 300),
        "mixed grains": plain_loop.mixed_grains(scale),
    }


def predictions(program: plain_loop.Program) -> dict[str, float]:
    """Predicted over real makespans. A run on two workers is all that the predictions know."""

    def seconds(cpus: int, read: plain_loop.Tool = sl.Future.result, **more: Any) -> float:
        with sl.Runtime(cpus, 0, 0, **more) as rt:
            program(sl.task, read)
        return rt.stats().makespan_s

    with tempfile.TemporaryDirectory() as folder:
        # A replay gives each worker a core, so a real run with fewer is no test of it.
        counts = (2, 1, 4) if usable_cores() >= 4 else (2, 1)
        traces = {cpus: Path(folder, str(cpus)) for cpus in counts}
        real = {cpus: seconds(cpus, trace=trace) for cpus, trace in traces.items()}
        ratios = {
            f"replay on {cpus}": replay(traces[2], cpus=cpus).stats.makespan_s / real[cpus]
            for cpus in traces
        }
    seconds(2)
    local = seconds(2, lambda future: future.result() or 1.0, simulate=sl.Machine.local(2, 0, 0))
    return ratios | {"Machine.local()": local / seconds(2)}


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
    targets = harness.Targets(enforced=not options.smoke)
    for name, program in contending_programs(options.smoke).items():
        rounds = [predictions(program) for _ in range(options.rounds)]
        medians = {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}
        harness.show(f"Predicted / real makespan: {name}", medians)
        targets.at_most(f"{name}: largest error", max(abs(x - 1) for x in medians.values()), 0.2)
    targets.report()


if __name__ == "__main__":
    main()
