"""The three graphs of empty tasks, the same as in StarPU's baseline program."""

import time

import numpy as np
from harness import WORKERS, require

import starloom as sl

WIDTH = 16
SHAPES = ("independent", "chain", "stencil")


@sl.task
def nothing() -> None:
    pass


@sl.task
def link(cell: sl.InOut) -> None:
    pass


@sl.task
def point(left: sl.In, centre: sl.In, right: sl.In, out: sl.Out) -> None:
    pass


def submit(shape: str, count: int) -> None:
    """Every argument is a new view, as in a user's loop."""
    cells = np.zeros((2, WIDTH, 8))
    if shape == "independent":
        for _ in range(count):
            nothing()
    elif shape == "chain":
        for _ in range(count):
            link(cells[0, 0])
    else:
        for k in range(count):
            i, row = k % WIDTH, k // WIDTH % 2
            point(cells[row, i - 1], cells[row, i], cells[row, (i + 1) % WIDTH], cells[1 - row, i])


def microseconds_per_task(shape: str, count: int, scheduler: str = "auto") -> float:
    warm_up = 1024
    with sl.Runtime(WORKERS, cuda=0, opencl=0, scheduler=scheduler) as runtime:
        submit(shape, warm_up)
        runtime.wait()
        start = time.perf_counter()
        submit(shape, count)
        runtime.wait()
        seconds = time.perf_counter() - start
    require(runtime.stats().tasks_by_device["cpu"] == warm_up + count, "not every task ran")
    return seconds / count * 1e6
