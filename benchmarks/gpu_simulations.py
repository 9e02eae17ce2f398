"""The programs of simulations/ under `starloom run` on one GPU, against the same files under CuPy.

Each run is a process, timed from start to exit. Starloom starts on the CPUs and finds the GPU by
itself. An untimed run of each comes first, to fill its cache of kernels and to compare the results.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from array_simulations import PROGRAMS, run_process
from harness import Targets, medians, options, require, show

from starloom.devices import discovery

# By their bytes, these should take CuPy some twenty seconds each on an H100.
SIZES_AND_STEPS = {
    "convection": (4096, 150),
    "dendrite": (4096, 200),
    "euler": (4096, 200),
    "fdtd": (256, 2500),
    "lattice_boltzmann": (4096, 600),
    "shallow_water": (4096, 700),
}
SMOKE = 72, 1
# CuPy fuses multiplications with additions, and a cell on a threshold may go either way.
TOLERANCE, SHARE_OF_CELLS = 1e-6, 0.99
UNDER_CUPY = Path(__file__).with_name("under_cupy.py")


def check(name: str, ours_file: Path, their_file: Path) -> None:
    with np.load(ours_file) as ours, np.load(their_file) as theirs:
        require(ours.files == theirs.files, f"{name} saved other fields")
        for field in theirs.files:
            expected = theirs[field]
            is_near = np.abs(ours[field] - expected) <= TOLERANCE * np.abs(expected).max()
            require(is_near.mean() >= SHARE_OF_CELLS, f"{name}, {field} differs from CuPy's")


def compare(name: str, rounds: int, smoke: bool, folder: Path) -> dict[str, float]:
    size, steps = SMOKE if smoke else SIZES_AND_STEPS[name]
    program = [str(PROGRAMS[name]), "--size", str(size), "--steps", str(steps)]
    commands = {
        "Starloom": ["-m", "starloom", "run", *program],
        "CuPy": [str(UNDER_CUPY), *program],
    }

    def seconds(contender: str, *more: str) -> float:
        return run_process([*commands[contender], *more], folder)[0]

    first = {key: seconds(key, "--save", str(folder / f"{key}.npz")) for key in commands}
    check(name, folder / "Starloom.npz", folder / "CuPy.npz")
    times = first if smoke else medians({key: partial(seconds, key) for key in commands}, rounds)
    show(f"{name}, size {size}, {steps} steps (s)", times)
    return times


def main() -> None:
    chosen = options(__doc__, rounds=3, selects=True)
    if not discovery.exists("cuda"):
        sys.exit("this needs a CUDA device; `starloom info` says why there is none")
    print(discovery.find("cuda")[0].name)
    if chosen.smoke:  # a toy would never leave the CPUs
        os.environ["STARLOOM_ARRAY_DEVICE"] = "cuda:always"
    targets = Targets(enforced=not chosen.smoke)
    for name in PROGRAMS:
        if any(part in name for part in chosen.only):
            with tempfile.TemporaryDirectory() as folder:
                times = compare(name, chosen.rounds, chosen.smoke, Path(folder))
            targets.at_least(f"{name}: speed against CuPy", times["CuPy"] / times["Starloom"], 2)
    targets.report()


if __name__ == "__main__":
    main()
