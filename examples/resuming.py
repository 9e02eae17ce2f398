"""A run that goes on where it stopped. A batch system may end it at any time, and start it again.

Under Slurm, `sbatch resuming.sbatch` runs it until it is done.
"""

import argparse
import tempfile
from dataclasses import dataclass
from typing import Any

import starloom as sl
import starloom.numpy as np


@dataclass
class State:
    step: int
    height: Any
    rng: np.random.Generator


def grow(state: State) -> None:
    """One step of a surface that noise roughens and diffusion smooths."""
    h = state.height
    around = np.roll(h, 1, 0) + np.roll(h, -1, 0) + np.roll(h, 1, 1) + np.roll(h, -1, 1)
    h += 0.2 * (around - 4 * h) + 0.1 * state.rng.standard_normal(h.shape)
    state.step += 1


def run(folder: str, size: int, steps: int, save_every: int) -> float:
    checkpoint = sl.Checkpoint(folder)
    state = checkpoint.load() or State(0, np.zeros((size, size)), np.random.default_rng(0))
    print(f"starting at step {state.step}")
    while state.step < steps:
        grow(state)
        if state.step % save_every == 0:  # steps, unlike seconds, are the same on all ranks
            checkpoint.save(state)
    checkpoint.save(state).result()
    return float(state.height.std())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="without one, it shows a small run in two parts")
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS")
    chosen = parser.parse_args()
    if chosen.folder:
        print(f"roughness {run(chosen.folder, chosen.size, chosen.steps, chosen.save_every)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        run(f"{folder}/parts", 100, 30, 60)
        assert run(f"{folder}/parts", 100, 50, 60) == run(f"{folder}/whole", 100, 50, 60)


if __name__ == "__main__":
    main()
