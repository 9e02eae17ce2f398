"""Data four times the memory budget, beside NumPy in memory and `dask.array`; and checkpoints.

Each contender is a process of its own. "Uncached" makes every page that leaves the budget go to the
disk and leave the system's cache, as on a machine that has no more memory than the budget.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

MIB = 1 << 20
STEPS = 12
SAVE_EVERY_S = 10.0


def initial(np: Any, n: int) -> Any:
    return np.arange(n)[:, None] % 17 * 1.0 + np.arange(n) % 5


def relax(u: Any) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def stencil(np: Any, n: int, _: str) -> Any:
    u = initial(np, n)
    for _step in range(STEPS):
        relax(u)
    return u


def stencil_with_dask(np: Any, n: int, folder: str) -> Any:
    """Rewritten for it. Its threads stream chunks to a mapped file, and keep no budget."""
    import dask.array as da

    def relaxed(block: Any) -> Any:
        relax(block := block.copy())
        return block

    u = da.arange(n, chunks=n // 64)[:, None] % 17 * 1.0 + np.arange(n) % 5
    for _step in range(STEPS):
        u = u.map_overlap(relaxed, depth=(1, 0), boundary="none", dtype=float)
    da.store(u, stored := np.lib.format.open_memmap(f"{folder}/u.npy", "w+", float, (n, n)))
    return stored


def definite(np: Any, i: Any, n: int) -> Any:
    return 1 / (1 + abs(i[:, None] - np.arange(n)))


def cholesky(np: Any, n: int, _: str) -> Any:
    return np.linalg.cholesky(definite(np, np.arange(n), n))


def cholesky_with_dask(np: Any, n: int, folder: str) -> Any:
    import dask.array as da

    a = definite(np, da.arange(n, chunks=n // 8), n).rechunk(n // 8)
    stored = np.lib.format.open_memmap(f"{folder}/l.npy", "w+", float, (n, n))
    da.store(da.linalg.cholesky(a, lower=True), stored)
    return stored


PROGRAMS: dict[str, Callable[[Any, int, str], Any]] = {
    "stencil": stencil,
    "stencil, dask": stencil_with_dask,
    "cholesky": cholesky,
    "cholesky, dask": cholesky_with_dask,
}


def status(file: str, name: str) -> int:
    return int(Path(f"/proc/self/{file}").read_text().split(f"\n{name}:")[1].split()[0])


def child(program: str, way: str, n: int, budget: int) -> None:
    import numpy

    np: Any = numpy
    wait: Callable[..., None] = lambda *_: None  # noqa: E731
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        if way != "plain":
            import starloom as sl

            np, wait = sl.numpy, sl.wait
            if way != "in memory":
                cache = 0 if way == "uncached" else 1 << 60
                sl._core.set_memory_budget(budget, True, [os.fsencode(folder)], False, cache)
        start = time.perf_counter()
        wait(result := PROGRAMS[program](np, n, folder))
        seconds, peak = time.perf_counter() - start, status("status", "VmHWM") / 1024
        read = status("io", "read_bytes") / MIB
        rows = numpy.asarray(result)
        digest = hashlib.sha1(rows.data).hexdigest() if "cholesky" not in program else None
        check = digest or f"{rows[-1].sum():.8f} {rows.diagonal().sum():.6f}"
    print(json.dumps({"seconds": seconds, "peak": peak, "read": read, "check": check}))


def rank(way: str, n: int, budget: int) -> None:
    """One of two, each with half the budget. Rank 0 reports its own memory."""
    import starloom as sl
    import starloom.numpy as np

    if way != "in memory":
        cache = 0 if way == "uncached" else 1 << 60
        sl._core.set_memory_budget(budget // 2, True, [b"/var/tmp"], False, cache)
    start = time.perf_counter()
    result = stencil(np, n, "")
    result[0, 0]  # every rank has finished
    seconds, peak = time.perf_counter() - start, status("status", "VmHWM") / 1024
    read, digest = status("io", "read_bytes") / MIB, hashlib.sha1()
    for first in range(0, n, 256):
        digest.update(result[first : first + 256].tobytes())
    if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "0":
        check = digest.hexdigest()
        print(json.dumps({"seconds": seconds, "peak": peak, "read": read, "check": check}))


def run(program: str, way: str, n: int, budget: int = 0) -> dict[str, Any]:
    if program == "ranks":
        import mpi_jobs

        job = [*mpi_jobs.mpiexec(), "-n", 2, sys.executable, __file__, "--rank", way, n, budget]
        return dict(mpi_jobs.run(job))
    command = [sys.executable, __file__, "--child", program, way, str(n), str(budget)]
    found: dict[str, Any] = json.loads(subprocess.check_output(command))
    return found


def compare(name: str, n: int, budget: int, rounds: int) -> dict[str, dict[str, float]]:
    from statistics import median

    from harness import require

    ways = {way: (name, way) for way in ("plain", "in memory", "spilled", "uncached")}
    if name == "ranks":
        ways["plain"] = ("stencil", "plain")
    else:
        ways["dask.array"] = (f"{name}, dask", "plain")
    runs = [{key: run(*way, n, budget) for key, way in ways.items()} for _ in range(rounds)]
    require(len({each["check"] for turn in runs for each in turn.values()}) == 1, name)
    print(f"\n{name}, n = {n}, with a budget of {budget // MIB} MiB")
    print(f"{'':<16}{'seconds':>10}{'peak MiB':>10}{'MiB read from the disk':>24}")
    figures = {}
    for way in ways:
        row = {key: median(turn[way][key] for turn in runs) for key in ("seconds", "peak", "read")}
        label = "NumPy" if way == "plain" else way
        print(f"  {label:<14}{row['seconds']:>10.2f}{row['peak']:>10.0f}{row['read']:>24.0f}")
        figures[way] = row
    return figures


def seconds_lost_to_a_save(n: int, rounds: int) -> float:
    """The steps take longer than a save does, so they run beside all of it."""
    from harness import medians, require, show

    import starloom as sl
    import starloom.numpy as np

    def seconds(saves: bool) -> float:
        start = time.perf_counter()
        saving = checkpoint.save({"u": u}) if saves else None
        for _ in range(50):
            relax(u)
        sl.wait()
        if saving:
            saving.result()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        u, checkpoint = initial(np, n), sl.Checkpoint(folder)
        taken = medians({"alone": partial(seconds, False), "saved": partial(seconds, True)}, rounds)
        checkpoint.save({"u": u})
        require((checkpoint.load()["u"] == u).all(), "the checkpoint")
    show(f"Seconds for 50 steps of the stencil, n = {n}", taken)
    return taken["saved"] - taken["alone"]


def main() -> None:
    from harness import Targets, options

    chosen = options(__doc__, rounds=3, selects=True)
    targets = Targets(enforced=not chosen.smoke)
    n = 1024 if chosen.smoke else 11_584  # a GiB
    budget = n * n * 8 // 4

    def wanted(name: str) -> bool:
        return any(word in name for word in chosen.only)

    if wanted("stencil"):
        found = compare("stencil", n, budget, chosen.rounds)
        ratio = found["spilled"]["seconds"] / found["plain"]["seconds"]
        targets.at_most("stencil: time against NumPy's in memory", ratio, 2)
        beyond = max(found[way]["peak"] for way in ("spilled", "uncached")) - budget / MIB
        targets.at_most("stencil: resident MiB beyond the budget", beyond, 200)
    if wanted("ranks") and not chosen.smoke:
        found = compare("ranks", n, budget, chosen.rounds)
        ratio = found["spilled"]["seconds"] / found["plain"]["seconds"]
        targets.at_most("two ranks: time against NumPy's in memory", ratio, 2)
        beyond = max(found[way]["peak"] for way in ("spilled", "uncached")) - budget / 2 / MIB
        targets.at_most("two ranks: resident MiB beyond a rank's budget", beyond, 200)
    if wanted("cholesky") and not chosen.smoke:
        found = compare("cholesky", n, budget, chosen.rounds)
        share = found["in memory"]["seconds"] / found["spilled"]["seconds"]
        targets.at_least("cholesky: share of its rate in memory", share, 0.6)
    if wanted("checkpoints"):
        cost = (
            100
            * seconds_lost_to_a_save(256 if chosen.smoke else 4096, 3 * chosen.rounds)
            / SAVE_EVERY_S
        )
        targets.at_most("checkpoints: percent that a save in ten seconds costs", cost, 5)
    targets.report()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    elif sys.argv[1:2] == ["--rank"]:
        rank(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
