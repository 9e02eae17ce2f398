"""`babel`'s bandwidth on the CPU against plain C loops, and the time of the default suite.

With --rvs FOLDER, it only counts the actions that we run in RVS's own configuration files.
"""

import ctypes
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import harness
import numpy as np
from validate_rate import validate

from starloom.devices.cpu import usable_cores
from starloom.validate import config

ARRAYS = {"copy": 2, "add": 3, "triad": 3}
PASSES = 5


def plain_rates(library: ctypes.CDLL, elements: int) -> dict[str, float]:
    threads, rates = usable_cores(), {}
    a, b, c = (np.array_split(np.full(elements, value), threads) for value in (1.0, 2.0, 0.0))
    for name, arrays in ARRAYS.items():

        def loop(part: int, name: str = name) -> None:
            pointers = [ctypes.c_void_p(x[part].ctypes.data) for x in (a, b, c)]
            for _ in range(PASSES):
                library[name](*pointers, ctypes.c_size_t(len(c[part])))

        rates[name] = PASSES * arrays * 8e-9 * elements / harness.seconds_on_threads(loop, threads)
    harness.require((c[-1] == 2).all(), "the plain triad")
    return rates


def our_rates(elements: int) -> dict[str, float]:
    keys = {"array_size": elements, "test_type": 2, "num_iter": PASSES}
    report = validate("--device", "cpu", module="babel", **keys, **dict.fromkeys(ARRAYS, True))
    return {
        part["name"]: part["gbytes_per_s"] for part in report["actions"][0]["results"][0]["parts"]
    }


def count_actions(folder: Path) -> None:
    actions = [action for path in folder.rglob("*.conf") for action in config.load(path)[0]]
    counts = Counter(action.module for action in actions if not action.unsupported)
    harness.show(f"Of {len(actions)} actions, we run", {**counts, "in all": counts.total()})


def main() -> None:
    if "--rvs" in sys.argv:
        count_actions(Path(sys.argv[sys.argv.index("--rvs") + 1]))
        return
    options = harness.options(__doc__, rounds=5)
    elements, targets = 1 << (16 if options.smoke else 25), harness.Targets(not options.smoke)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/loops.so"
        subprocess.run(
            ["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    rounds = [(our_rates(elements), plain_rates(library, elements)) for _ in range(options.rounds)]
    for name in ARRAYS:
        ours, plain = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
        harness.show(f"{name} (GB/s)", {"starloom validate": ours, "a C loop": plain})
    if not options.smoke:
        targets.at_most("the default suite (s)", validate("--margin", "1")["seconds"], 30)
    targets.report()


if __name__ == "__main__":
    main()
