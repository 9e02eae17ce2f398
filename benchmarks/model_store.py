"""How well models predict between the sizes seen, and what the store costs a run."""

import statistics
import tempfile
import time
from collections import Counter

import harness
import numpy as np
from threadpoolctl import threadpool_limits

from starloom.models import Footprint, Key, Model, Store, Summary, code_hash

SHORTEST_S = 200e-6


def vector(n):
    return np.random.default_rng(0).random(n)


def square(n):
    return vector(n * n).reshape(n, n) + n * np.eye(n)


# Each kernel's range crosses the caches, and its inner sizes are not round numbers.
KERNELS = {
    "matmul": (lambda a: a @ a, square, 128, 1024),
    "cholesky": (np.linalg.cholesky, square, 128, 1024),
    "transpose": (lambda a: a.T.copy(), square, 300, 2400),
    "sort": (np.sort, vector, 30_000, 1_920_000),
    "exp": (np.exp, vector, 60_000, 3_840_000),
    "sum": (np.sum, vector, 250_000, 16_000_000),
}


def footprint(array):
    return Footprint(((array.shape, array.dtype.str),))


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def errors_between_sizes(kernel, make, low, high, rounds, sources):
    """Learns every third size, and predicts the others."""
    arrays = [make(round(n)) for n in np.geomspace(low, high, 13)]
    samples = [[] for _ in arrays]
    for _ in range(rounds):
        for array, times in zip(arrays, samples, strict=True):
            kernel(array)
            times.append(seconds(kernel, array))
    model = Model()
    for array, times in zip(arrays[::3], samples[::3], strict=True):
        model.set(footprint(array), Summary(rounds, np.median(times), np.var(times) * rounds))
    errors = []
    for array, times in zip(arrays, samples, strict=True):
        estimate, actual = model.predict(footprint(array)), statistics.median(times)
        harness.require(estimate.mean > 0, "a prediction")
        if estimate.source != "history" and actual > SHORTEST_S:
            errors.append(100 * abs(estimate.mean / actual - 1))
            sources[estimate.source] += 1
    return errors


def store_costs(home, rounds):
    sizes = [Footprint((((n, n), "<f8"),) * 3) for n in range(64, 704, 32)]
    keys = [Key(f"task{index}", "body", "code", "cpu", "cpu") for index in range(5)]
    updates = [(k, f, Summary(9, f.size_bytes * 1e-9), False) for k in keys for f in sizes]
    Store(home).add(updates)
    model = Store(home).load(keys[0])
    harness.require(len(model.entries) == len(sizes), "the entries loaded")
    unseen = Footprint((((100, 100), "<f8"),) * 3)
    steps = {
        "open the store and load 20 entries": lambda: Store(home).load(keys[0]),
        "save 100 entries of 5 models": lambda: Store(home).add(updates),
        "hash a body and its helpers": lambda: code_hash(errors_between_sizes),
        "fit 20 sizes and predict": lambda: Model(model.entries).predict(unseen),
        "predict again": lambda: model.predict(unseen),
    }
    return {
        name: 1e6 * statistics.median(seconds(step) for _ in range(10 * rounds))
        for name, step in steps.items()
    }


def main():
    options = harness.options(__doc__, rounds=9)
    shrink = 8 if options.smoke else 1
    sources = Counter()
    with threadpool_limits(1):
        errors = {
            name: errors_between_sizes(
                f, make, low / shrink, high / shrink, options.rounds, sources
            )
            for name, (f, make, low, high) in KERNELS.items()
        }
    typical = {name: statistics.median(found) for name, found in errors.items() if found}
    harness.show("Median error between seen sizes (%)", typical)
    harness.show("Predictions by source", sources)
    with tempfile.TemporaryDirectory() as home:
        harness.show("Costs (microseconds)", store_costs(home, options.rounds))
    targets = harness.Targets(enforced=not options.smoke)
    all_errors = [error for found in errors.values() for error in found] or [0]
    targets.at_most("median error between seen sizes (%)", statistics.median(all_errors), 20)
    targets.report()


if __name__ == "__main__":
    main()
