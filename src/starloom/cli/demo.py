"""`starloom demo`."""

import math
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import numpy as np
import typer

from starloom.api.runtime import Runtime
from starloom.arrays import demo as array_demo
from starloom.cli.output import BAD_INPUT, CHECK_FAILED, JsonOption, fail, print_json
from starloom.runtime.options import SCHEDULERS

_EXAMPLE = (
    "Example: starloom demo cholesky --n 8192 --dtype float32\n\n"
    "On four ranks: mpiexec -n 4 starloom demo cholesky"
)
_TOLERANCE_IN_EPSILONS = 100

app = typer.Typer(help="Run a built-in program and check its answer.", epilog=_EXAMPLE)


@app.command(epilog=_EXAMPLE)
def cholesky(
    n: Annotated[int, typer.Option("--n", min=1, help="Order of the matrix.")] = 4096,
    tile: Annotated[int | None, typer.Option(min=1, help="Tile size; chosen if left out.")] = None,
    dtype: Annotated[Literal["float32", "float64"], typer.Option(help="Precision.")] = "float64",
    scheduler: Annotated[str, typer.Option(help=f"One of {', '.join(SCHEDULERS)}.")] = "auto",
    opencl: Annotated[
        int | None, typer.Option(min=0, help="OpenCL devices; by default, GPUs only.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Record a trace there, for `starloom explain DIR`."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Factorise a random positive definite matrix on all cores, GPUs and MPI ranks."""
    from starloom import mpi
    from starloom.linalg import demo

    comm = None

    def stop(message: str, status: int) -> NoReturn:
        if comm is None or comm.rank == 0:
            fail(message, status)
        raise typer.Exit(status)

    try:
        comm = mpi.world()
        is_root = comm is None or comm.rank == 0
        runtime = Runtime(
            opencl=opencl,
            scheduler=scheduler,
            trace=trace,
            comm=comm,
            progress=is_root and not as_json,
        )
        if comm is None:
            outcome = demo.on_one_process(runtime, n, tile, np.dtype(dtype))
        else:
            outcome = demo.on_ranks(runtime, comm, n, tile, np.dtype(dtype))
    except (ValueError, RuntimeError, MemoryError, ImportError, OSError) as error:
        stop(str(error), CHECK_FAILED if isinstance(error, np.linalg.LinAlgError) else BAD_INPUT)

    seconds, residual, stats = outcome
    shares = [(runtime.cpus, stats)] if comm is None else comm.allgather((runtime.cpus, stats))
    tasks = Counter[str]()
    for _, share in shares:
        tasks.update(share.tasks_by_device)
    messages = sum(share.messages_sent for _, share in shares)
    tolerance = _TOLERANCE_IN_EPSILONS * float(np.finfo(dtype).eps)
    gflops = n**3 / 3 / seconds / 1e9
    passed = residual <= tolerance
    if is_root and as_json:
        print_json(
            {
                "n": n,
                "dtype": dtype,
                "scheduler": scheduler,
                "ranks": len(shares),
                "seconds": seconds,
                "gflops": gflops,
                "residual": residual if math.isfinite(residual) else None,
                "passed": passed,
                "tasks_by_device": dict(tasks),
                "messages_sent": messages,
            }
        )
    elif is_root:
        workers = f"{sum(cpus for cpus, _ in shares)} CPU worker(s)"
        spread = "" if comm is None else f" on {len(shares)} ranks, {messages} messages"
        typer.echo(f"Cholesky, n = {n}, {dtype}, {workers}{spread}")
        where = ", ".join(f"{count} on {kind}" for kind, count in tasks.items())
        typer.echo(f"{tasks.total()} tasks ({where}) in {seconds:.3f} s: {gflops:.1f} GFLOP/s")
        typer.echo(f"relative residual {residual:.1e}: {'correct' if passed else 'WRONG'}")
        if trace is not None:
            typer.echo(f"To see where the time went: starloom explain {shlex.quote(str(trace))}")
    if not passed:
        stop(f"the residual {residual:.1e} is above {tolerance:.1e}", CHECK_FAILED)


def _add_array_demo(program: array_demo.Program) -> None:
    name = program.__name__

    @app.command(name, help=program.__doc__, epilog=f"Example: starloom demo {name} --n 2000")
    def command(
        n: Annotated[int, typer.Option("--n", min=3, help="Cells along each side.")] = 1000,
        steps: Annotated[int, typer.Option(min=1, help="Time steps.")] = 100,
        as_json: JsonOption = False,
    ) -> None:
        import starloom.numpy

        try:
            outcome = array_demo.compare(program, starloom.numpy, n, steps)
        except (MemoryError, ValueError) as error:
            fail(str(error), BAD_INPUT)
        plain, ours, passed = outcome
        if as_json:
            times = {"numpy_seconds": plain, "starloom_seconds": ours}
            print_json({"n": n, "steps": steps, **times, "passed": passed})
        else:
            typer.echo(f"The same {name} program on {n} x {n} cells, for {steps} steps")
            typer.echo(f"  import numpy as np           {plain:7.3f} s")
            typer.echo(
                f"  import starloom.numpy as np  {ours:7.3f} s, {plain / ours:.1f} times as fast"
            )
            typer.echo(f"The results {'agree bit for bit' if passed else 'DIFFER'}.")
        if not passed:
            fail("the results differ", CHECK_FAILED)


for _program in array_demo.PROGRAMS:
    _add_array_demo(_program)
