"""Fuzzes Starloom's parsers, one after another. See README.md."""

import argparse
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import sanitized
from targets import NAMES

HERE = Path(__file__).resolve().parent


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("targets", nargs="*", default=NAMES, metavar="TARGET", help="which to run")
    parser.add_argument("--seconds", type=float, default=180, help="CPU time for each target")
    parser.add_argument("--input-seconds", type=float, default=5, help="CPU time for each input")
    parser.add_argument("--memory-mib", type=int, default=1024, help="for the whole process")
    parser.add_argument("--input-bytes", type=int, default=1 << 15, help="the largest input")
    parser.add_argument("--sanitize", action="store_true", help="the C++ under ASan and UBSan")
    parser.add_argument("--work", type=Path, default=HERE.parent / "build/fuzz", help="for results")
    chosen = parser.parse_args()
    if unknown := set(chosen.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)!r}. Use {', '.join(NAMES)}")
    return chosen


def fuzz(name: str, chosen: argparse.Namespace) -> bool:
    """Whether the run was clean."""
    folder = chosen.work / name
    folder.mkdir(parents=True, exist_ok=True)
    # Idle threads' stacks and Arrow's reserved arenas would count against the memory cap.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    if chosen.sanitize or name == "native":
        environment |= sanitized.build(chosen.work / "sanitized")
    caps = chosen.seconds, chosen.input_seconds, chosen.memory_mib, chosen.input_bytes
    command = [sys.executable, HERE / "worker.py", name, folder, *map(str, caps)]
    with (folder / "log").open("w") as log:
        status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
    text = (folder / "log").read_text(errors="replace")
    edges = ["?", *re.findall(r" cov: (\d+)", text)][-1]
    totals = ["ended early", *re.findall(r"^totals: (.*)", text, re.MULTILINE)][-1]
    print(f"{name:<14}{edges:>6} edges, {totals}")
    for finding in re.findall(r"^(?:finding:|SUMMARY:|.*Test unit written to) .*", text, re.M):
        print(f"    {finding}")
    if (folder / "last-input").exists():
        cause = "ran out of time" if status == -signal.SIGPROF else "ended the process"
        print(f"    finding: {folder / 'last-input'} {cause}")
    if status:
        print(f"    see {folder / 'log'}")
    sys.stdout.flush()
    return status == 0


if __name__ == "__main__":
    chosen = options()
    clean = [fuzz(name, chosen) for name in chosen.targets]
    sys.exit(0 if all(clean) else 1)
