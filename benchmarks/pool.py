"""A loop of large temporaries, with the host memory pool and with fresh pages for each."""

import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import WORKERS, Targets, interleaved, medians_of, options, paired_ratio, require, show

import starloom as sl

# A plain array is the same to the runtime in every way, except that it is not from the pool.
MAKERS = {"sl.empty": sl.empty, "numpy.empty": np.empty}


@sl.task
def step(x: sl.In, y: sl.Out) -> None:
    np.add(x, 1, out=y)


def milliseconds(make: Callable[[int], Any], items: int, steps: int, faults: list[float]) -> float:
    with sl.Runtime(WORKERS, 0, 0) as rt:
        x = np.zeros(items)
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        for _ in range(steps):
            step(x, x := make(items))
        with rt.acquire(x, sl.In) as last:
            elapsed = time.perf_counter() - start
            faults.append((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / steps)
            require(last.min() == last.max() == steps, "the last temporary")
    return elapsed / steps * 1e3


def main() -> None:
    chosen = options(__doc__, rounds=9)
    targets = Targets(enforced=not chosen.smoke)
    steps = 5 if chosen.smoke else 50
    for megabytes in [40] if chosen.smoke else [8, 64, 256]:
        faults: dict[str, list[float]] = {name: [] for name in MAKERS}
        contenders = {
            name: partial(milliseconds, make, megabytes * 10**6 // 8, steps, faults[name])
            for name, make in MAKERS.items()
        }
        samples = interleaved(contenders, chosen.rounds)
        show(f"Temporaries of {megabytes} MB (page faults per step)", medians_of(faults))
        show(f"Temporaries of {megabytes} MB (ms per step)", medians_of(samples))
        ratio = paired_ratio(samples["sl.empty"], samples["numpy.empty"])
        # malloc reuses blocks of up to 32 MiB by itself, for the most part.
        bound = 0.8 if megabytes > 32 else 1.05
        targets.at_most(f"{megabytes} MB: time against fresh arrays", ratio, bound)
    targets.report()


if __name__ == "__main__":
    main()
