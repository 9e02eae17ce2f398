"""Runs every benchmark in turn, keeps what each prints, and draws the charts.

It exits with 1 if a benchmark fails or misses a target. One that this machine can't run, or whose
input was not given, is listed as skipped.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from charts import draw_npbench, draw_targets
from harness import TARGETS_FILE, Target

import starloom as sl

HERE = Path(__file__).resolve().parent
# The benchmarks that need other people's programs, and the option that gives them.
INPUTS = {"npbench": "npbench", "public_programs": "clones"}


def benchmarks() -> list[str]:
    scripts = (path for path in HERE.glob("*.py") if "\nif __name__" in path.read_text())
    return sorted({path.stem for path in scripts} - {"run_all", "charts"})


def why_skipped(name: str, chosen: argparse.Namespace) -> str | None:
    if name in INPUTS and getattr(chosen, INPUTS[name]) is None:
        return f"it needs --{INPUTS[name]}"
    if name.startswith("gpu_"):
        try:
            sl.devices.find("cuda")
        except sl.devices.Unavailable as absent:
            return absent.why
    return None


def run(name: str, chosen: argparse.Namespace) -> tuple[int, list[Target]]:
    arguments = [str(getattr(chosen, INPUTS[name]))] if name in INPUTS else []
    arguments += ["--peers"] * (name == "npbench") + ["--smoke"] * chosen.smoke
    figures = chosen.output.resolve() / f"{name}.json"
    figures.unlink(missing_ok=True)
    with (chosen.output / f"{name}.txt").open("w") as printed:
        status = subprocess.call(
            [sys.executable, HERE / f"{name}.py", *arguments],
            env={**os.environ, TARGETS_FILE: str(figures)},
            stdout=printed,
            stderr=subprocess.STDOUT,
        )
    rows = json.loads(figures.read_text()) if figures.exists() else []
    return status, [Target(*row) for row in rows]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks(), metavar="NAME")
    parser.add_argument("--npbench", type=Path, metavar="DIR", help="a clone of spcl/npbench")
    parser.add_argument("--clones", type=Path, metavar="DIR", help="see public_programs.py")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes: check only the results")
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent / "build" / "benchmarks")
    return parser.parse_args()


def main() -> None:
    chosen = parse()
    chosen.output.mkdir(parents=True, exist_ok=True)
    results, statuses = {}, []
    for name in chosen.only or benchmarks():
        print(f"{name:<22}", end="", flush=True)
        if why := why_skipped(name, chosen):
            print(f"skipped: {why}")
            continue
        start = time.monotonic()
        status, results[name] = run(name, chosen)
        statuses.append(status)
        missed = sum(not target.met for target in results[name])
        if status and missed and not chosen.smoke:
            verdict = f"MISSED {missed} of {len(results[name])} targets"
        else:
            verdict = f"FAILED: see {chosen.output / name}.txt" if status else "passed"
        print(f"{time.monotonic() - start:6.0f} s  {verdict}")

    if any(results.values()):
        title = "Tiny sizes, so not a measurement" if chosen.smoke else "Every target"
        draw_targets(results, title, chosen.output / "targets.svg")
    if "npbench" in results:
        try:
            draw_npbench((chosen.output / "npbench.txt").read_text(), chosen.output / "npbench.svg")
        except ValueError as error:
            print(f"NPBench has no chart, since {error}")
    print(f"The results and charts are in {chosen.output}.")
    sys.exit(any(statuses) or not statuses)


if __name__ == "__main__":
    main()
