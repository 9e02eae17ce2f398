"""Whole NumPy programs under `starloom run` against the same files under `python`.

Each run is a process, timed from start to exit. A first run has an empty STARLOOM_HOME, and a
later one has the folder that earlier runs left. Leading arguments pick programs of simulations/
by name, or give the paths of other scripts, which are timed but not checked.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from harness import Targets, medians, options, require

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).parent.glob("simulations/*.py"))}
SMOKE_ARGUMENTS = ["--size", "24", "--steps", "20"]
TOLERANCE = 1e-9  # of a field's largest value

# A child's peak memory starts at its parent's size, so a small process starts and measures it.
LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


def run_process(arguments: list[str], home: Path) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    seconds, peak, status = subprocess.check_output(
        [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *arguments],
        env={**os.environ, "STARLOOM_HOME": str(home), "MPLBACKEND": "Agg"},
    ).split()
    if int(status):
        sys.exit(f"python {' '.join(arguments)} ended with status {int(status)}")
    return float(seconds), float(peak)


def deviation(
    ours_file: Path, numpy_file: Path, name: str, tolerance: float = TOLERANCE
) -> float | None:
    """The largest error as a share of its field's largest value, or None if all bits agree."""
    errors = []
    with np.load(ours_file) as ours, np.load(numpy_file) as plain:
        require(ours.files == plain.files, f"{name} saved other fields")
        for field in plain.files:
            got, expected, what = ours[field], plain[field], f"{name}, {field}"
            require(np.isfinite(expected).all(), f"{what} diverged under NumPy")
            require((got.shape, got.dtype) == (expected.shape, expected.dtype), f"{what}: its type")
            if got.tobytes() != expected.tobytes():
                error = np.abs(got - expected).max() / (np.abs(expected).max() or 1.0)
                require(error <= tolerance, f"{what} is off by {error:.1e}")
                errors.append(error)
    return max(errors, default=None)


def compare(name: str, rounds: int, smoke: bool, targets: Targets) -> None:
    checked = name in PROGRAMS
    command = [str(PROGRAMS.get(name, name)), *(SMOKE_ARGUMENTS if smoke and checked else [])]
    peaks: dict[str, list[float]] = defaultdict(list)
    errors: list[float] = []

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        homes: list[Path] = []

        def seconds(contender: str) -> float:
            if contender == "first run":
                homes.append(Path(tempfile.mkdtemp(dir=folder)))
            saved = folder / f"{contender}.npz"
            saved.unlink(missing_ok=True)
            runner = [] if contender == "NumPy" else ["-m", "starloom", "run"]
            saving = ["--save", str(saved)] if checked else []
            elapsed, peak = run_process([*runner, *command, *saving], (homes or [folder])[0])
            peaks[contender].append(peak)
            if checked and runner:
                error = deviation(saved, folder / "NumPy.npz", name)
                errors.extend([] if error is None else [error])
            return elapsed

        contenders = ["NumPy", "first run"] + ([] if smoke else ["later run"])
        runs = {contender: partial(seconds, contender) for contender in contenders}
        # A toy run is all start-up, which the pauses between runs would only add to.
        times = {key: run() for key, run in runs.items()} if smoke else medians(runs, rounds)

    agreement = f"close, within {max(errors):.1e}" if errors else "bit for bit"
    print(f"\n{name}: {agreement if checked else 'not checked'}")
    speed = {contender: times["NumPy"] / elapsed for contender, elapsed in times.items()}
    peak = {contender: max(values) for contender, values in peaks.items()}
    for key in contenders:
        print(
            f"  {key:<12}{times[key]:>8.2f} s{speed[key]:>8.2f} x{peak[key]:>8.0f} MiB", flush=True
        )
    if not smoke:
        label = Path(name).stem
        extra = max(peak["first run"], peak["later run"]) - peak["NumPy"]
        targets.at_least(f"{label}: speed against NumPy", speed["later run"], 3)
        targets.at_least(f"{label}: speed of the first run", speed["first run"], 2.5)
        targets.at_most(f"{label}: peak MiB beyond NumPy's", extra, 100)


def main() -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    del sys.argv[1 : 1 + len(names)]
    chosen = options(f"{__doc__}\nThe names are {', '.join(PROGRAMS)}.", rounds=3)
    for name in names:
        if name not in PROGRAMS and not Path(name).is_file():
            sys.exit(f"{name} is neither a file nor one of {', '.join(PROGRAMS)}")
    targets = Targets(enforced=not chosen.smoke)
    for name in names or PROGRAMS:
        compare(name, chosen.rounds, chosen.smoke, targets)
    targets.report()


if __name__ == "__main__":
    main()
