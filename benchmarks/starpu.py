"""Builds and runs the StarPU baseline programs."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import scipy
from harness import WORKERS

_HERE = Path(__file__).resolve().parent
_BUILD = _HERE.parent / "build" / "peers"


def program(name: str, with_blas: bool = False) -> Callable[..., float]:
    """A function that runs the baseline under `lws` and returns the figure that it prints."""
    source, binary = _HERE / f"starpu_{name}.c", _BUILD / name
    command = ["gcc", "-O2", str(source), "-o", str(binary), *_starpu_flags(), "-lm"]
    if with_blas:
        # The very library that Starloom calls, so that only the runtimes differ.
        libraries = Path(scipy.__file__).parent.parent / "scipy.libs"
        blas = next(libraries.glob("libscipy_openblas*.so"))
        command += ["-DSCIPY_BLAS", str(blas), f"-Wl,-rpath,{libraries}"]
    _BUILD.mkdir(parents=True, exist_ok=True)
    subprocess.run(command, check=True)
    environment = {
        **os.environ,
        "STARPU_HOME": str(_BUILD),
        "STARPU_SILENT": "1",
        "STARPU_NCPU": str(WORKERS),
        "STARPU_NOPENCL": "0",
        "STARPU_SCHED": "lws",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def run(*arguments: object) -> float:
        line = [str(binary), *map(str, arguments)]
        return float(subprocess.check_output(line, env=environment))

    return run


def _starpu_flags() -> list[str]:
    for package in ("starpu-1.4", "starpu-1.3"):
        found = subprocess.run(
            ["pkg-config", "--cflags", "--libs", package], capture_output=True, text=True
        )
        if found.returncode == 0:
            return found.stdout.split()
    sys.exit("StarPU is missing: apt-get install libstarpu-dev pkg-config")
