"""A chain of small kernels on one array, as tasks and as a hand-written loop."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import Targets, medians, options, require, show

import starloom as sl
from starloom.devices import discovery

SIZE = 1024
Step = Callable[[Any], None]


def opencl_step() -> tuple[Step, Callable[[], Any]]:
    """The step, and a function that makes the hand-written loop's array."""
    import pyopencl as cl
    import pyopencl.array

    device = discovery.find("opencl")[0]
    device.open()
    source = "__kernel void advance(__global float* x) { x[get_global_id(0)] += 1; }"
    kernel = cl.Program(device.queue.context, source).build().advance
    queue = cl.CommandQueue(device.queue.context, device.queue.device)

    def step(x: Any) -> None:
        kernel(x.queue, x.shape, None, x.data)

    return step, lambda: pyopencl.array.to_device(queue, np.zeros(SIZE, np.float32))


def cuda_step() -> tuple[Step, Callable[[], Any]]:
    import cupy

    def step(x: Any) -> None:
        x += 1

    return step, lambda: cupy.asarray(np.zeros(SIZE, np.float32))


def by_hand(step: Step, upload: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    x = upload()
    for _ in range(count):
        step(x)
    result = x.get()
    seconds = time.perf_counter() - start
    require((result == count).all(), "the loop missed a step")
    return seconds / count * 1e6


def as_tasks(step: Step, kind: str, count: int) -> float:
    task, x = sl.task(step, on=kind, modes={"x": sl.InOut}), np.zeros(SIZE, np.float32)
    with sl.Runtime(**{"cuda": 0, "opencl": 0, kind: 1}) as runtime:
        start = time.perf_counter()
        for _ in range(count):
            task(x)
        runtime.wait(x)
        seconds = time.perf_counter() - start
    require((x == count).all(), "the tasks missed a step")
    return seconds / count * 1e6


def main() -> None:
    chosen = options(__doc__, rounds=9)
    count = 200 if chosen.smoke else 20_000
    targets = Targets(enforced=not chosen.smoke)
    kinds = {"opencl": opencl_step, "cuda": cuda_step}
    for kind in filter(discovery.exists, kinds):
        step, upload = kinds[kind]()
        by_hand(step, upload, 10)  # compiles the kernel
        runs = {
            "Starloom": partial(as_tasks, step, kind, count),
            "by hand": partial(by_hand, step, upload, count),
        }
        figures = medians(runs, chosen.rounds)
        show(f"{discovery.find(kind)[0].name}, {count} kernels (µs per kernel)", figures)
        targets.at_most(
            f"{kind}: time against the loop", figures["Starloom"] / figures["by hand"], 1.5
        )
    targets.report()


if __name__ == "__main__":
    main()
