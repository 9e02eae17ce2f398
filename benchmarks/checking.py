"""What `check=True` costs: the same programs with it and without."""

import time
from functools import partial

import numpy as np
from harness import WORKERS, medians, options, require, show

import starloom as sl


@sl.task
def increment(x: sl.InOut):
    x += 1


@sl.task
def average(north, south, west, east, out: sl.Out):
    out[...] = (north + south + west + east) / 4


@sl.task
def update(a, b, c: sl.InOut):
    c += a @ b


def tiles(size, tile):
    cuts = [slice(i, i + tile) for i in range(0, size, tile)]
    return [(i, j) for i in cuts for j in cuts]


def tiny_tasks(scale):
    arrays = [np.zeros(8) for _ in range(8)]
    for step in range(16 * scale):
        increment(arrays[step % 8])
    return arrays


def stencil(scale):
    size = 16 * scale
    u, new = np.arange((size + 2.0) ** 2).reshape(size + 2, -1), np.empty((size, size))
    shifted = u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]
    for _ in range(4):
        for tile in tiles(size, size // 4):
            average(*(view[tile] for view in shifted), new[tile])
    return new


def product(scale):
    size = 32 * scale
    a, c = np.ones((size, size)), np.zeros((size, size))
    for i, j in tiles(size, size // 4):
        update(a[i], a[:, j], c[i, j])
    return c


def main():
    chosen = options(__doc__, rounds=5)
    scale = 2 if chosen.smoke else 64
    results = {}

    def run(program, check):
        with sl.Runtime(WORKERS, 0, 0, check=check) as rt:
            start = time.perf_counter()
            result = program(scale)
            rt.wait()
            seconds = time.perf_counter() - start
        require(np.array_equal(result, results.setdefault(program, result)), program.__name__)
        return 1e6 * seconds / rt.stats().tasks_by_device["cpu"]

    for program in (tiny_tasks, stencil, product):
        runs = {"unchecked": partial(run, program, False), "checked": partial(run, program, True)}
        times = medians(runs, chosen.rounds)
        ratio = times["checked"] / times["unchecked"]
        show(f"{program.__name__}, microseconds a task", {**times, "ratio": ratio})


if __name__ == "__main__":
    main()
