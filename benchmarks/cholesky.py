"""Cholesky in float64 from a C-ordered array, against StarPU, LAPACK and SciPy."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import starpu
from harness import WORKERS, Targets, medians, options, require, show
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import starloom as sl
from starloom._core import use_strips

Matrix = NDArray[np.float64]
STARPU_TILES = (512, 256, 1024, 128, 64)


def starloom_gflops(a: Matrix, warm: bool = True, **options: Any) -> float:
    with sl.Runtime(WORKERS, cuda=0, opencl=0):  # as for StarPU, starting it is not timed
        return gflops(partial(sl.linalg.cholesky, **options), a, warm)


def blas_alone_gflops(a: Matrix) -> float:
    """On StarPU's terms: without Starloom's own kernels."""
    before = use_strips(False)
    rate = starloom_gflops(a, overwrite=True)
    use_strips(before)
    return rate


def dpotrf(a: Matrix, lower: bool) -> Matrix:
    factor, _ = scipy.linalg.lapack.dpotrf(a.T, lower=lower, overwrite_a=True, clean=False)
    return factor if lower else factor.T


def gflops(factorise: Callable[[Matrix], Matrix], a: Matrix, warm: bool = True) -> float:
    work = a.copy()
    if warm:  # StarPU's workers spin while it fills its matrix, so its cores never start from idle
        factorise(a[: len(a) * 3 // 4, : len(a) * 3 // 4].copy())
    start = time.perf_counter()
    factor = factorise(work)
    seconds = time.perf_counter() - start
    lower, x = np.tril(factor), np.random.default_rng(1).random(len(a))
    require(np.allclose(lower @ (lower.T @ x), a @ x, rtol=1e-12), "L L' differs from A")
    return len(a) ** 3 / 3 / seconds / 1e9


def dgemm_gflops(a: Matrix) -> float:
    start = time.perf_counter()
    scipy.linalg.blas.dgemm(1.0, a.T, a.T)
    return 2 * len(a) ** 3 / (time.perf_counter() - start) / 1e9


def main() -> None:
    chosen = options(__doc__, rounds=15)
    if os.environ.get("OPENBLAS_CORETYPE") == "Haswell":  # all contenders then keep to AVX2
        use_strips(False)
    n = 1024 if chosen.smoke else 4096
    index = np.arange(n)
    a = 1 / (1 + np.add.outer(index, index) % 17)  # the baseline program's matrix
    np.fill_diagonal(a, n)
    baseline = starpu.program("cholesky", with_blas=True)
    contenders = {
        "dpotrf in place, lower": partial(gflops, partial(dpotrf, lower=True), a),
        "dpotrf in place, upper": partial(gflops, partial(dpotrf, lower=False), a),
        "scipy.linalg.cholesky": partial(gflops, partial(scipy.linalg.cholesky, lower=True), a),
        "Starloom": partial(starloom_gflops, a),
        "Starloom, overwrite, tile 64": partial(starloom_gflops, a, overwrite=True, tile=64),
        "Starloom, overwrite, from idle": partial(starloom_gflops, a, warm=False, overwrite=True),
        "Starloom, overwrite, BLAS alone": partial(blas_alone_gflops, a),
        "Starloom, overwrite": partial(starloom_gflops, a, overwrite=True),
    }
    contenders |= {f"StarPU, tile {tile}": partial(baseline, n, tile) for tile in STARPU_TILES}
    contenders["dgemm"] = partial(dgemm_gflops, a)
    with threadpool_limits(WORKERS):
        rate = medians(contenders, chosen.rounds)
    show(f"n = {n} (GFLOP/s)", rate)

    def best(prefix: str) -> float:
        return max(value for name, value in rate.items() if name.startswith(prefix))

    in_place = rate["Starloom, overwrite"]
    small = rate["Starloom, overwrite, tile 64"]
    targets = Targets(enforced=not chosen.smoke)
    targets.at_least("overwrite against StarPU's best tile", in_place / best("StarPU"), 1.0)
    targets.at_least("overwrite against dgemm", in_place / rate["dgemm"], 0.88)
    targets.at_least("overwrite against the faster dpotrf", in_place / best("dpotrf"), 1.0)
    targets.at_least("copying against SciPy", rate["Starloom"] / best("scipy"), 1.4)
    targets.at_least("tile 64 against StarPU's tile 64", small / rate["StarPU, tile 64"], 0.8)
    targets.report()


if __name__ == "__main__":
    main()
