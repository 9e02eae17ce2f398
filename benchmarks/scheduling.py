"""Simulated makespans on StarPU's published machines and on generated ones."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import generated_cases as generated
import numpy as np
import task_graphs as graphs
from harness import Targets, medians, options, require, show
from scipy.optimize import linprog

import starloom as sl
from starloom.models import Footprint

Program = Callable[[int, bool], None]
DATA = Path(os.environ.get("STARLOOM_DATA", Path(__file__).parents[2] / "shared" / "data"))
RIVALS = ("dmda", "dmdas", "heteroprio")
# Milliseconds for N = 10, 20 and 30, from StarPU 1.4.12 under SimGrid with no fixed costs.
STARPU_DMDAS = {"attila": (665, 1851, 4599), "sirocco": (150, 484, 1134)}
ARGUMENTS = {"potrf": 1, "trsm": 2, "syrk": 2, "gemm": 3}


def published(host: str) -> sl.Machine:
    starpu = DATA / "starpu"
    return sl.Machine.from_starpu(starpu / "perfmodels" / "public-v45", starpu / "bus", host)


def makespans(machine: sl.Machine, program: Program, n: int) -> dict[str, float]:
    """In milliseconds. Only `auto` does without priorities."""
    figures = {}
    for scheduler in (*RIVALS, "auto"):
        with sl.Runtime(simulate=machine, scheduler=scheduler) as runtime:
            program(n, scheduler != "auto")
        figures[scheduler] = runtime.stats().makespan_s * 1e3
    return figures


def cholesky_bound_ms(machine: sl.Machine, n: int) -> float:
    """The critical path or the work bound, whichever is longer, both without transfers."""
    places = range(1 + len(machine.devices))
    tile = ((graphs.TILE, graphs.TILE), "<f4")
    cost = np.array(
        [
            [machine.cost(f"chol_model_{k}", p, Footprint((tile,) * count)).mean for p in places]
            for k, count in ARGUMENTS.items()
        ]
    )
    potrf, trsm, syrk, _ = cost.min(axis=1)
    path = n * potrf + (n - 1) * (trsm + syrk)
    counts = [n, n * (n - 1) / 2, n * (n - 1) / 2, n * (n - 1) * (n - 2) / 6]
    return max(path, work_bound(machine, cost, counts)) * 1e3


def work_bound(machine: sl.Machine, cost: np.ndarray, counts: list[float]) -> float:
    """The time that calls take if they can be split at will. `cost` is by kernel and place."""
    kernels, places = cost.shape
    # The unknowns are each kernel's calls at each place, and then the makespan.
    workers = [machine.cpus] + [1] * len(machine.devices)
    load = np.hstack([*(np.diag(row / workers) for row in cost), -np.ones((places, 1))])
    calls = np.hstack([np.kron(np.eye(kernels), np.ones(places)), np.zeros((kernels, 1))])
    return linprog([0] * cost.size + [1], load, np.zeros(places), calls, counts).fun


def generated_bound(case: generated.Case) -> float:
    counts = Counter(call.kernel for call in case.calls)
    cost = np.array([case.seconds[kernel] for kernel in counts])
    path = max(generated.paths_after(case.calls, lambda kernel: min(case.seconds[kernel])))
    return max(path, work_bound(case.machine, cost, list(counts.values())))


def row(label: str, figures: dict[str, float], extra: str = "") -> None:
    print(f"  {label:<28}" + "".join(f"{value:>11.0f}" for value in figures.values()) + extra)


def cholesky_table(sizes: tuple[int, ...], targets: Targets) -> None:
    print(f"\nCholesky (simulated ms){'':<7}" + "".join(f"{s:>11}" for s in (*RIVALS, "auto")))
    to_ours, to_starpu, to_best, gaps = [], [], [], []
    for host, theirs in STARPU_DMDAS.items():
        machine = published(host)
        for n, starpu in zip(sizes, theirs, strict=False):
            ms, bound = makespans(machine, graphs.cholesky, n), cholesky_bound_ms(machine, n)
            row(f"{host}, N = {n}", ms, f"   StarPU's dmdas {starpu}, bound {bound:.0f}")
            require(min(ms.values()) >= bound, "a makespan is below the bound")
            to_ours.append(ms["auto"] / ms["dmdas"])
            to_starpu.append(ms["auto"] / starpu)
            to_best.append(ms["auto"] / min(ms[rival] for rival in RIVALS))
            gaps.append(abs(ms["dmdas"] / starpu - 1))
    targets.at_most("our dmdas against StarPU's, largest gap", max(gaps), 0.15)
    targets.at_most("auto against our dmdas, mean", statistics.geometric_mean(to_ours), 0.90)
    targets.at_most("auto against StarPU's dmdas, mean", statistics.geometric_mean(to_starpu), 0.95)
    targets.at_most("auto against our dmdas, worst row", max(to_ours), 1.03)
    targets.at_most("auto against the best rival, mean", statistics.geometric_mean(to_best), 1.0)


def other_graphs(sizes: tuple[int, ...], targets: Targets) -> None:
    cases = {
        "LU": (graphs.lu, 0.0),
        "stencil": (graphs.stencil, 0.0),
        "random": (graphs.random_graph, 0.0),
        "Cholesky, 20% noise": (graphs.cholesky, 0.2),
    }
    for name, (program, noise) in cases.items():
        print(f"\n{name} (simulated ms)")
        ratios = []
        for host in STARPU_DMDAS:
            for n in sizes:
                ms = makespans(published(host).replace(noise=noise, seed=n), program, n)
                row(f"{host}, N = {n}", ms)
                ratios.append(ms["auto"] / ms["dmdas"])
        label = f"{name}: auto against dmdas (worst {max(ratios):.2f})"
        targets.at_most(label, statistics.geometric_mean(ratios), 1.0)


def held_out(seeds: range, targets: Targets) -> None:
    ratios: dict[str, list[tuple[float, float]]] = {graph: [] for graph in generated.GRAPHS}
    for case in map(generated.generate, seeds):
        seconds = {}
        for scheduler in ("dmdas", "auto"):
            with sl.Runtime(simulate=case.machine, scheduler=scheduler) as runtime:
                case.submit(priorities=scheduler != "auto")
            seconds[scheduler] = runtime.stats().makespan_s
        auto = seconds["auto"]
        ratios[case.graph].append((auto / seconds["dmdas"], auto / generated_bound(case)))
    ratios["all"] = [pair for pairs in ratios.values() for pair in pairs]
    columns = ("to dmdas", "median", "worst", "to bound", "slower")
    print(f"\n{f'auto on {len(seeds)} held-out cases':<30}" + "".join(f"{c:>11}" for c in columns))
    for graph, pairs in ratios.items():
        to_dmdas, to_bound = np.transpose(pairs)
        mean, over_bound = map(statistics.geometric_mean, (to_dmdas, to_bound))
        figures = (mean, np.median(to_dmdas), max(to_dmdas), over_bound)
        slower = np.mean(to_dmdas > 1)
        print(f"  {graph:<28}" + "".join(f"{x:>11.3f}" for x in figures) + f"{slower:>11.0%}")
    targets.at_most("held out: auto against dmdas, mean", mean, 0.90)


def simulator_speed(n: int, rounds: int, targets: Targets) -> None:
    def microseconds(**runtime_options: object) -> float:
        with sl.Runtime(**runtime_options) as runtime:
            start = time.perf_counter()
            graphs.cholesky(n)
            runtime.drain()
            seconds = time.perf_counter() - start
        return seconds / sum(runtime.stats().tasks_by_device.values()) * 1e6

    runs = {
        "simulated on sirocco": partial(microseconds, simulate=published("sirocco")),
        "run, with empty bodies": partial(microseconds, cpus=2, cuda=0, opencl=0),
    }
    figures = medians(runs, rounds)
    show(f"Cholesky's graph, N = {n} (µs of real time per task)", figures)
    simulated, real = figures.values()
    targets.at_most("simulating against running empty tasks", simulated / real, 10)


def main() -> None:
    chosen = options(__doc__, rounds=3)
    targets = Targets(enforced=not chosen.smoke)
    sizes = (10,) if chosen.smoke else (10, 20, 30)
    cholesky_table(sizes, targets)
    other_graphs(sizes, targets)
    held_out(generated.HELD_OUT_SEEDS[: len(generated.GRAPHS) if chosen.smoke else None], targets)
    simulator_speed(10 if chosen.smoke else 84, chosen.rounds, targets)  # 102,340 tasks
    targets.report()


if __name__ == "__main__":
    main()
