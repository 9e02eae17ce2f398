"""How often the first finding of `explain` names a planted cause, and how well it knows its cost.

A share's name seeds its cases. Change the rules only by what the share `tuning` shows, and report
the figures of a share whose name has not been used before.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import mpi_jobs
import verdict_gpus
import verdict_programs as programs
from harness import Targets, require

import starloom as sl

_HEALTHY = (None, None)
# Each source's program, whether it needs two ranks, its faults, and how many runs of each.
SOURCES: dict[str, tuple[Any, bool, tuple[str | None, ...], int]] = {
    "gpu": (None, False, (*verdict_gpus.FAULTS, *_HEALTHY * 2), 10),
    "starloom": (
        programs.starloom,
        False,
        (
            "serial_chain",
            "slow_submitter",
            "early_wait",
            "window",
            "straggling_worker",
            "gil",
            "small_tasks",
            *_HEALTHY,
        ),
        4,
    ),
    "starloom-mpi": (
        programs.starloom_on_ranks,
        True,
        ("straggling_rank", "serial_chain", None),
        4,
    ),
    "mpi": (programs.mpi, True, ("late_rank", "network", None), 8),
    "pytorch": (programs.pytorch, False, ("data_loader", "slow_submitter", None), 6),
    "pytorch-gloo": (
        programs.pytorch,
        True,
        ("late_rank", "rank_with_slow_loader", "network", None),
        4,
    ),
}


def record(source: str, share: str, smoke: bool, folder: Path) -> list[dict[str, Any]]:
    """Makes one source's traces, each in a folder of its own."""
    program, _, faults, repeats = SOURCES[source]
    if source == "pytorch-gloo":
        programs.join_gloo(folder)
    cases = []
    for at, fault in enumerate(
        faults[:1] if smoke and program else faults * (1 if smoke else repeats)
    ):
        seed, where = f"{share} {source} {at}", folder / f"{source}-{at}"
        where.mkdir(exist_ok=True)
        expected = (
            program(fault, random.Random(seed), where)
            if program
            else verdict_gpus.plant(fault, seed, where)
        )
        cases.append({**expected, "fault": fault, "folder": str(where)})
    return cases


def judge(case: dict[str, Any], tally: Counter[str]) -> None:
    result = sl.trace.explain(case["folder"])
    idle = sum(result.worker_time_s.values()) - result.worker_time_s["computing"]
    require(abs(sum(row["time_s"] for row in result.causes) - idle) < 1e-6, "the causes' sum")
    first = result.findings[0] if result.findings else None
    if case["fault"] is None:
        tally.update(healthy=1, quiet=first is None)
        is_right = first is None
    else:
        named = bool(
            first
            and first.kind == case["kind"]
            and case.get("says", "") in f"{first.title} {first.evidence}"
            and case.get("rank") in (None, first.facts.get("rank"))
        )
        is_right = bool(first and named and abs(first.cost_s / case["cost_s"] - 1) <= 0.2)
        tally.update(planted=1, named=named, right=is_right)
    if not is_right:
        planted = f"{case['fault']}, {case['cost_s'] * 1e3:.0f} ms" if case["fault"] else "nothing"
        print(f"  {Path(case['folder']).name}: planted {planted}. {result.verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", default="tuning", help="any name")
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the traces")
    parser.add_argument("--smoke", action="store_true", help="a few cases, and no targets")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.as_rank:
        cases = record(chosen.only[0], chosen.share, chosen.smoke, chosen.keep)
        if sl.mpi.world().rank == 0:
            print(json.dumps(cases))
        return
    tallies: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STARLOOM_HOME"] = str(Path(scratch, "home"))
        folder = chosen.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for source in ["gpu", "starloom", "mpi"] if chosen.smoke else chosen.only:
            if SOURCES[source][1]:
                flags = ["--only", source, "--share", chosen.share, *["--smoke"] * chosen.smoke]
                ranks = [*mpi_jobs.mpiexec(), "-n", 2, sys.executable, __file__, "--as-rank"]
                cases = mpi_jobs.run([*ranks, "--keep", folder, *flags])
            else:
                cases = record(source, chosen.share, chosen.smoke, folder)
            for case in cases:
                judge(case, tallies.setdefault(source, Counter()))
    print(f"Load average: {os.getloadavg()[0]:.1f}. Other programs can make a healthy rank late.")
    tallies["all"] = total = sum(tallies.values(), Counter[str]())
    columns = {
        "planted": "planted",
        "named": "cause named",
        "right": "and cost in 20%",
        "healthy": "healthy",
        "quiet": "no finding",
    }
    print(f"\n{chosen.share:<14}{''.join(f'{title:>17}' for title in columns.values())}")
    for source, tally in tallies.items():
        print(f"{source:<14}{''.join(f'{tally[key]:>17}' for key in columns)}")
    require(total["named"], "no planted cause was named")
    targets = Targets(enforced=not chosen.smoke)
    targets.at_least("share with the cause and its cost", total["right"] / total["planted"], 0.95)
    targets.at_most("healthy runs with a finding", total["healthy"] - total["quiet"], 0)
    targets.report()


if __name__ == "__main__":
    main()
