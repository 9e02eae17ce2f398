"""The programs of `starloom demo`. Each is plain NumPy, and is given the module to run on."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from starloom.arrays.workers import wait


def heat(np: Any, n: int, steps: int) -> Any:
    """Heat spreads through a plate: a stencil on slices, updated in place."""
    u = np.zeros((n, n))
    u[0, :] = 100.0
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u


def waves(np: Any, n: int, steps: int) -> Any:
    """A drop falls into shallow water: helper functions, np.roll, and a time step from max."""

    def slope(f: Any, axis: int) -> Any:
        return (np.roll(f, -1, axis) - np.roll(f, 1, axis)) / 2

    def smoothed(f: Any) -> Any:
        return sum(np.roll(f, shift, axis) for shift in (-1, 1) for axis in (0, 1)) / 4

    x = np.linspace(-1, 1, n)
    depth = 1 + np.exp(-50 * (x[:, None] ** 2 + x**2))
    flow_x, flow_y = np.zeros((n, n)), np.zeros((n, n))
    for _ in range(steps):
        u, v, pressure = flow_x / depth, flow_y / depth, 4.9 * depth**2
        dt = 0.4 / np.max(np.sqrt(u**2 + v**2) + np.sqrt(9.8 * depth))
        depth, flow_x, flow_y = (
            smoothed(depth) - dt * (slope(flow_x, 0) + slope(flow_y, 1)),
            smoothed(flow_x) - dt * (slope(flow_x * u + pressure, 0) + slope(flow_x * v, 1)),
            smoothed(flow_y) - dt * (slope(flow_y * u, 0) + slope(flow_y * v + pressure, 1)),
        )
    return depth


def fractal(np: Any, n: int, steps: int) -> Any:
    """Counts the steps until each point leaves the Mandelbrot set: masks and np.where."""
    cx, cy = np.meshgrid(np.linspace(-2, 0.6, n), np.linspace(-1.3, 1.3, n))
    x, y, counts = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n), int)
    for _ in range(steps):
        inside = x * x + y * y < 4
        x, y = np.where(inside, x * x - y * y + cx, x), np.where(inside, 2 * x * y + cy, y)
        counts += inside
    return counts


Program = Callable[[Any, int, int], Any]
PROGRAMS: list[Program] = [heat, waves, fractal]


class Outcome(NamedTuple):
    numpy_seconds: float
    starloom_seconds: float
    is_identical: bool


def compare(program: Program, ours: Any, n: int, steps: int) -> Outcome:
    """Ours runs first, so it pays for its start and gains nothing from the other."""
    seconds, results = [], []
    for module in (ours, numpy):
        start = time.perf_counter()
        results.append(program(module, n, steps))
        wait(results[-1])
        seconds.append(time.perf_counter() - start)
    return Outcome(seconds[1], seconds[0], results[0].tobytes() == results[1].tobytes())
