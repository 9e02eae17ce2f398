"""Cholesky on one GPU in float64, from a host array to a host array, against CuPy."""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import Targets, medians, options, require, show
from numpy.typing import NDArray

import starloom as sl
from starloom.devices import discovery

Matrix = NDArray[np.float64]


def with_cupy(a: Matrix) -> Matrix:
    import cupy

    factor = cupy.linalg.cholesky(cupy.asarray(a)).get()
    cupy.get_default_memory_pool().free_all_blocks()
    return factor


def with_starloom(a: Matrix, cap: int | None = None) -> Matrix:
    with sl.Runtime(cuda=1, opencl=0, device_memory=cap):
        return sl.linalg.cholesky(a)


def gflops(factorise: Callable[[Matrix], Matrix], a: Matrix) -> float:
    start = time.perf_counter()
    factor = factorise(a)
    seconds = time.perf_counter() - start
    x = np.random.default_rng(1).random(len(a))
    require(np.allclose(factor @ (factor.T @ x), a @ x, rtol=1e-11), "L L' differs from A")
    return len(a) ** 3 / 3 / seconds / 1e9


def main() -> None:
    chosen = options(__doc__, rounds=3)
    if not discovery.exists("cuda"):
        sys.exit("this needs a CUDA device; `starloom info` says why there is none")
    n = 2048 if chosen.smoke else 32768
    a = np.empty((n, n))
    pattern = 1 / (1 + np.arange(n + 17) % 17)
    for i in range(n):
        a[i] = pattern[i % 17 : i % 17 + n]
    np.fill_diagonal(a, n)
    runs = {
        "Starloom": with_starloom,
        "Starloom, capped at a quarter": partial(with_starloom, cap=a.nbytes // 4),
        "CuPy": with_cupy,
    }
    for run in runs.values():
        run(a[:2048, :2048].copy())  # loads the libraries and compiles
    rate = medians({name: partial(gflops, run, a) for name, run in runs.items()}, chosen.rounds)
    show(f"{discovery.find('cuda')[0].name}, n = {n} (GFLOP/s)", rate)
    targets = Targets(enforced=not chosen.smoke)
    targets.at_least("against CuPy", rate["Starloom"] / rate["CuPy"], 1.2)
    capped = rate["Starloom, capped at a quarter"]
    targets.at_least("capped against uncapped", capped / rate["Starloom"], 0.5)
    targets.report()


if __name__ == "__main__":
    main()
