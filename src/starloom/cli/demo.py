"""`starloom demo`."""

import math
import os
import time
from enum import StrEnum
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from starloom import linalg
from starloom.cli.output import BAD_INPUT, CHECK_FAILED, JsonOption, fail, print_json
from starloom.runtime import SCHEDULERS, Runtime

_EXAMPLE = "Example: starloom demo cholesky --n 8192 --dtype float32"
_PROBES = 8
_TOLERANCE_IN_EPSILONS = 100

app = typer.Typer(
    help="Run a built-in program and check its answer.",
    epilog=_EXAMPLE,
    no_args_is_help=True,
    rich_markup_mode=None,
)


class Precision(StrEnum):
    float32 = "float32"
    float64 = "float64"


@app.command(epilog=_EXAMPLE)
def cholesky(
    n: Annotated[int, typer.Option("--n", min=1, help="Order of the matrix.")] = 4096,
    tile: Annotated[int | None, typer.Option(min=1, help="Tile size; chosen if left out.")] = None,
    dtype: Annotated[Precision, typer.Option(help="Precision.")] = Precision.float64,
    scheduler: Annotated[str, typer.Option(help=f"One of {', '.join(SCHEDULERS)}.")] = "auto",
    opencl: Annotated[
        int | None, typer.Option(min=0, help="OpenCL devices; by default, GPUs only.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Factorise a random positive definite matrix on all cores and GPUs."""
    try:
        runtime = Runtime(opencl=opencl, scheduler=scheduler, progress=not as_json)
        a = _positive_definite(n, np.dtype(dtype.value))
        factor = a.copy()
    except (ValueError, RuntimeError, MemoryError) as error:
        fail(str(error), BAD_INPUT)

    linalg.cholesky(np.eye(1))  # loads BLAS before the clock starts
    with runtime:
        start = time.perf_counter()
        linalg.cholesky(factor, tile=tile, overwrite=True)
        seconds = time.perf_counter() - start

    residual = _residual(a, factor)
    tolerance = _TOLERANCE_IN_EPSILONS * float(np.finfo(a.dtype).eps)
    gflops = n**3 / 3 / seconds / 1e9
    tasks = runtime.stats().tasks_by_device
    passed = residual <= tolerance
    if as_json:
        print_json(
            {
                "n": n,
                "dtype": dtype.value,
                "scheduler": scheduler,
                "seconds": seconds,
                "gflops": gflops,
                "residual": residual if math.isfinite(residual) else None,
                "passed": passed,
                "tasks_by_device": tasks,
            }
        )
    else:
        typer.echo(f"Cholesky, n = {n}, {dtype.value}, {runtime.cpus} CPU worker(s)")
        where = ", ".join(f"{count} on {kind}" for kind, count in tasks.items())
        typer.echo(
            f"{sum(tasks.values())} tasks ({where}) in {seconds:.3f} s: {gflops:.1f} GFLOP/s"
        )
        typer.echo(f"relative residual {residual:.1e}: {'correct' if passed else 'WRONG'}")
    if not passed:
        fail(f"the residual {residual:.1e} is above {tolerance:.1e}", CHECK_FAILED)


def _positive_definite(n: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    needed = 2 * n * n * dtype.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise MemoryError(
            f"--n {n} needs {needed / 2**30:.1f} GiB, and this machine has {memory / 2**30:.1f} GiB"
        )
    noise = np.random.default_rng(0).random((n, n), dtype)
    noise -= 0.5
    a: NDArray[Any] = noise + noise.T
    # The eigenvalues of the noise stay within about sqrt(n) of zero. A far heavier diagonal would
    # hide errors in the rest.
    a[np.diag_indices(n)] += 2 * math.sqrt(n)
    return a


def _residual(a: NDArray[Any], factor: NDArray[Any]) -> float:
    """|A X - L L' X| / |A X| for a few random vectors X, which costs far less than L L' would."""
    x = np.random.default_rng(1).standard_normal((len(a), _PROBES), a.dtype)
    expected = a @ x
    return float(np.linalg.norm(expected - factor @ (factor.T @ x)) / np.linalg.norm(expected))
