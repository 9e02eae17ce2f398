"""The rate that `starloom validate` reports, against a bare loop, and the cost of its checks.

On the CPU the loop calls the same BLAS through SciPy. With --gpu it calls torch.matmul.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from harness import Targets, options, require, show
from scipy.linalg import blas
from typer.testing import CliRunner

from starloom.cli import app

SETTLE_S = 0.15
VERIFY_EVERY_CALL = ("babel", "mem")  # by design: finding wrong words is their job
CPU_TYPES = {"fp64": {"ops_type": "dgemm"}, "fp32": {"ops_type": "sgemm"}}
GPU_TYPES = CPU_TYPES | {
    "tf32": {"data_type": "fp32_r", "compute_type": "xf32_r"},
    "fp16": {"data_type": "fp16_r"},
    "bf16": {"data_type": "bf16_r"},
}

Loop = Callable[[int], None]


def validate(*arguments: str, **action: object) -> dict[str, Any]:
    """In a store of its own, so that it neither uses nor changes the machine's history."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STARLOOM_HOME"] = folder
        if action:
            path = Path(folder, "benchmark.conf")
            path.write_text(json.dumps({"actions": [{"target_stress": 0, **action}]}))
            arguments = (str(path), *arguments)
        done = CliRunner().invoke(app, ["validate", *arguments, "--json"], catch_exceptions=False)
    require(done.exit_code == 0, done.output)
    return json.loads(done.stdout)


def scipy_loop(name: str, n: int) -> Loop:
    routine, dtype = {"fp64": (blas.dgemm, np.float64), "fp32": (blas.sgemm, np.float32)}[name]
    a, b, c = (x.T for x in np.random.default_rng(0).uniform(-1, 1, (3, n, n)).astype(dtype))

    def loop(calls: int) -> None:
        for _ in range(calls):
            routine(1.0, a, b, 0.0, c, trans_a=True, overwrite_c=True)

    loop(1)
    require(np.allclose(c[0], a[:, 0] @ b, atol=1e-2), "SciPy's product")
    return loop


def torch_loop(name: str, n: int) -> Loop:
    import torch

    dtypes = {"fp64": torch.float64, "fp16": torch.float16, "bf16": torch.bfloat16}
    a, b, c = (torch.rand(3, n, n, device="cuda") * 2 - 1).to(dtypes.get(name, torch.float32))

    def loop(calls: int) -> None:
        torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
        for _ in range(calls):
            torch.matmul(a, b.T, out=c)  # in BLAS's terms, the first factor is transposed
        torch.cuda.synchronize()

    loop(1)
    error = (c[0].double() - b.double() @ a[0].double()).abs().max()
    require(float(error) < 0.02 * n**0.5, "PyTorch's product")
    return loop


def bare_gflops(loop: Loop, n: int, calls: int, warm_calls: int) -> float:
    loop(warm_calls)
    start = time.perf_counter()
    loop(calls)
    return 2 * n**3 * calls / (time.perf_counter() - start) / 1e9


def compare(kind: str, name: str, n: int, seconds: float, rounds: int) -> tuple[float, ...]:
    """The medians of our rate, the loop's, and the ratio in each pair."""
    loop = (torch_loop if kind == "cuda" else scipy_loop)(name, n)
    calls = max(2, round(seconds * bare_gflops(loop, n, 3, 1) * 1e9 / (2 * n**3)))
    warm_calls = max(1, round(calls * 0.1 / seconds))  # as long as validate warms up
    shape = {"matrix_size": n, "transa": 1, "transb": 0, "beta": 0, "copy_matrix": False}

    def ours() -> float:
        keys = {"module": "perf", "hot_calls": calls, **shape, **GPU_TYPES[name]}
        [result] = validate("--device", kind, "-i", "0", **keys)["actions"][0]["results"]
        require(result["correct"] and result["calls"] == calls, result)
        return result["gflops"]

    runs = [ours, lambda: bare_gflops(loop, n, calls, warm_calls)]
    pairs = []
    for turn in range(rounds):
        pair = {}
        for i in (turn % 2, 1 - turn % 2):  # neither always gets the cooler device
            time.sleep(SETTLE_S)
            pair[i] = runs[i]()
        pairs.append((pair[0], pair[1], pair[0] / pair[1]))
    return tuple(statistics.median(column) for column in zip(*pairs, strict=True))


def verifying_percent(report: dict[str, Any], without: Collection[str] = ()) -> float:
    results = [r for a in report["actions"] if a["module"] not in without for r in a["results"]]
    return 100 * sum(r["verify_s"] for r in results) / sum(r["run_s"] for r in results)


def main() -> None:
    if on_gpu := "--gpu" in sys.argv:
        sys.argv.remove("--gpu")
    chosen = options(__doc__, rounds=20)
    kind, peer, bound = ("cuda", "torch.matmul", 3) if on_gpu else ("cpu", "a bare loop", 5)
    targets = Targets(enforced=not chosen.smoke)
    for name in GPU_TYPES if on_gpu else CPU_TYPES:
        n = 256 if chosen.smoke else 1024 if not on_gpu else 4096 if name == "fp64" else 8192
        ours, bare, ratio = compare(kind, name, n, 0.02 if chosen.smoke else 0.3, chosen.rounds)
        show(f"{name}, n = {n} (GFLOP/s)", {"starloom validate": ours, peer: bare})
        targets.at_most(f"{name}: difference from {peer} (%)", 100 * abs(ratio - 1), bound)

    if not chosen.smoke:
        suite = validate("--device", kind, "--margin", "1")
        targets.at_most("the default suite (s)", suite["seconds"], 30)
        show("Verification (%)", {"the whole default suite": verifying_percent(suite)})
        share = verifying_percent(suite, without=VERIFY_EVERY_CALL)
        targets.at_most("verification in the default suite's loads (%)", share, 5)
        keys = {"matrix_size": 8192, "data_type": "fp16_r"} if on_gpu else {"matrix_size": 2048}
        stress = validate("--device", kind, "-i", "0", module="gst", duration=5000, **keys)
        targets.at_most("verification in 5 s of gst (%)", verifying_percent(stress), 5)
    targets.report()


if __name__ == "__main__":
    main()
