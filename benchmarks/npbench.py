"""NPBench's kernels with only their import changed, against NumPy, and beside Numba and JAX.

It needs a clone of https://github.com/spcl/npbench. Each kernel has a process of its own, in which
NumPy and Starloom take turns. The clock starts with the inputs copied, and stops with all work
finished. Speeds are multiples of NumPy's. A peer runs the clone's own rewrite of the kernel.
"""

import argparse
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

VARIANTS = {"Numba": ("numba_n", "numba_np", "numba_npr"), "JAX": ("jax", "jax_lib")}
BUDGET_S = 3.0  # a kernel gets no further round once it has used this
SETTLE_S = 0.15  # outlasts the spinning of BLAS threads
NUMPY_IMPORT = re.compile(r"^import numpy as np\b", re.MULTILINE)


@dataclass
class Contender:
    function: Callable[..., Any]
    copy: Callable[[Any], Any]
    finish: Callable[[Any], object] = lambda _: None


class Kernel:
    def __init__(self, clone: Path, name: str) -> None:
        self.info = json.loads((clone / "bench_info" / f"{name}.json").read_text())["benchmark"]
        self._folder = clone / "npbench" / "benchmarks" / self.info["relative_path"]

    def source(self, variant: str) -> Path:
        return self._folder / f"{self.info['module_name']}_{variant}.py"

    def inputs(self, preset: str) -> dict[str, Any]:
        values = dict(self.info["parameters"][preset])
        if init := self.info.get("init"):
            module = runpy.run_path(str(self._folder / f"{self.info['module_name']}.py"))
            made = module[init["func_name"]](*(values[name] for name in init["input_args"]))
            names = init["output_args"]
            values.update(zip(names, made if len(names) > 1 else [made], strict=True))
        return {name: values[name] for name in self.info["input_args"]}

    def load(self, variant: str, numpy: str = "numpy") -> Callable[..., Any]:
        path = self.source(variant)
        text, found = NUMPY_IMPORT.subn(f"import {numpy} as np", path.read_text())
        if not found and numpy != "numpy":
            sys.exit(f"{path} has no `import numpy as np`")
        # Numba looks a function's module up by name.
        module = sys.modules[path.stem] = type(sys)(path.stem)
        exec(compile(text, path, "exec"), vars(module))
        return getattr(module, self.info["func_name"])

    def call(self, contender: Contender, inputs: dict[str, Any]) -> tuple[float, list, list]:
        """Seconds, the values returned, and the array arguments as the call left them."""
        arrays = {name: contender.copy(inputs[name]) for name in self.info["array_args"]}
        arguments = list({**inputs, **arrays}.values())
        contender.finish(arguments)
        start = time.perf_counter()
        result = contender.function(*arguments)
        contender.finish(result)
        elapsed = time.perf_counter() - start
        returned = list(result) if isinstance(result, tuple | list) else [result]
        return elapsed, [value for value in returned if value is not None], list(arrays.values())

    def agreement(self, ours: list, plain: list) -> str:
        if len(ours) != len(plain):
            return "WRONG"
        verdict = "bit for bit"
        for got, expected in zip(map(np.asarray, ours), map(np.asarray, plain), strict=True):
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return "WRONG"
            if got.tobytes() != expected.tobytes():
                if not self._close(got, expected):
                    return "WRONG"
                verdict = "close"
        return verdict

    def _close(self, got: np.ndarray, expected: np.ndarray) -> bool:
        """NPBench's own rule, except that integers must be equal."""
        if expected.dtype.kind not in "fc":
            return False
        rtol, atol = self.info.get("rtol", 1e-5), self.info.get("atol", 1e-8)
        if np.allclose(expected, got, rtol=rtol, atol=atol, equal_nan=True):
            return True
        error = np.linalg.norm(expected - got) / np.linalg.norm(expected)
        return bool(error < self.info.get("norm_error", 1e-5))


def settle(threaded: bool) -> None:
    """Wait while other threads spin, which would slow the next contender."""
    deadline = time.perf_counter() + SETTLE_S
    while threaded and time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.02)
        threaded = time.process_time() - before > 0.002


def measure_ours(kernel: Kernel, chosen: argparse.Namespace) -> dict[str, Any]:
    import starloom as sl
    import starloom.numpy as snp

    contenders = {
        "numpy": Contender(kernel.load("numpy"), np.array),
        "ours": Contender(kernel.load("numpy", "starloom.numpy"), snp.array, lambda _: sl.wait()),
    }
    inputs = kernel.inputs(chosen.preset)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    verdicts = set()
    start = time.perf_counter()
    for done in range(1, chosen.rounds + 1):
        outputs = {}
        for name, contender in contenders.items():
            settle(not chosen.smoke)
            elapsed, returned, arrays = kernel.call(contender, inputs)
            samples[name].append(elapsed)
            outputs[name] = returned + arrays
            del returned, arrays
        late = time.perf_counter() - start > BUDGET_S and done >= chosen.min_rounds
        # Checks of large arrays cost more than their kernels. The last call has cached plans.
        if done in (1, chosen.rounds) or late:
            verdicts.add(kernel.agreement(outputs["ours"], outputs["numpy"]))
        if late:
            break
    return {
        "numpy": statistics.median(samples["numpy"]),
        "first": samples["ours"][0],
        "ours": statistics.median(samples["ours"]),
        "rounds": done,
        "agreement": next(v for v in ("WRONG", "close", "bit for bit") if v in verdicts),
    }


def measure_peer(kernel: Kernel, variant: str, chosen: argparse.Namespace) -> dict[str, Any]:
    if variant in VARIANTS["JAX"]:
        import jax

        jax.config.update("jax_enable_x64", True)
        peer = Contender(kernel.load(variant), jax.numpy.array, jax.block_until_ready)
    else:
        peer = Contender(kernel.load(variant), np.array)
    inputs = kernel.inputs(chosen.preset)
    first = kernel.call(peer, inputs)[0]
    warm: list[float] = []
    while not warm or (len(warm) < chosen.rounds and sum(warm) < BUDGET_S / 2):
        warm.append(kernel.call(peer, inputs)[0])
    return {"first": first, "warm": statistics.median(warm)}


def in_process(name: str, variant: str, chosen: argparse.Namespace) -> dict[str, Any] | None:
    """What a new process measured, or None if it failed or ran out of time."""
    ours = variant == "ours"
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        try:
            subprocess.run(
                [sys.executable, __file__, *sys.argv[1:], "--child", name, variant, str(figures)],
                env={**os.environ, "STARLOOM_HOME": folder, "JAX_PLATFORMS": "cpu"},
                stdout=subprocess.DEVNULL,
                stderr=None if ours else subprocess.DEVNULL,
                timeout=chosen.limit * (5 if ours else 1),
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
            return None
        return json.loads(figures.read_text())


def best_variant(name: str, peer: str, chosen: argparse.Namespace) -> dict[str, Any] | None:
    kernel = Kernel(chosen.clone, name)
    runs = [in_process(name, v, chosen) for v in VARIANTS[peer] if kernel.source(v).exists()]
    return min(filter(None, runs), key=lambda run: run["warm"], default=None)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", nargs="?", type=Path, help="the path of a clone of spcl/npbench")
    parser.add_argument("--preset", choices=("S", "M", "L", "paper"), help="M by default")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these kernels")
    parser.add_argument("--peers", action="store_true", help="add Numba and JAX")
    parser.add_argument("--rounds", type=int, default=7, help="the most runs of each contender")
    parser.add_argument("--min-rounds", type=int, default=3, help="the fewest, for slow kernels")
    parser.add_argument(
        "--limit", type=float, default=60, help="seconds for a peer's process; ours has five times"
    )
    parser.add_argument(
        "--smoke", action="store_true", help="preset S, once: check the results, not the targets"
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    chosen.preset = chosen.preset or ("S" if chosen.smoke else "M")
    chosen.rounds = 1 if chosen.smoke else max(chosen.rounds, 1)
    if chosen.clone is None and chosen.smoke:
        print("Nothing to check: this needs the path of a clone of spcl/npbench.")
        sys.exit(0)
    if chosen.clone is None or not (chosen.clone / "bench_info").is_dir():
        parser.error("give the path of a clone of spcl/npbench")
    known = sorted(path.stem for path in chosen.clone.glob("bench_info/*.json"))
    if unknown := set(chosen.only or ()) - set(known):
        parser.error(f"no kernel {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    chosen.only = chosen.only or known
    return chosen


def summarise(speeds: dict[str, dict[str, float]]) -> None:
    print(f"\n{'Geometric means':<20}{'kernels':>8}{'speed':>8}{'ours on the same':>18}")
    for column, values in speeds.items():
        if values:
            mean = statistics.geometric_mean(values.values())
            ours = speeds["first" if column.endswith("first") else "ours"]
            same = statistics.geometric_mean(ours[name] for name in values)
            print(f"  {column:<18}{len(values):>8}{mean:>8.2f}{same:>18.2f}")


def compare(chosen: argparse.Namespace) -> None:
    from harness import Targets, require  # here, so that a peer's process has no Starloom

    from starloom.devices.cpu import model_name, usable_cores

    peers = list(VARIANTS) if chosen.peers else []
    columns = ["ours", "first", *(f"{p} {call}" for p in peers for call in ("warm", "first"))]
    speeds: dict[str, dict[str, float]] = {column: {} for column in columns}
    wrong = []
    print(f"{model_name()}, {usable_cores()} cores, preset {chosen.preset}\n")
    heads = "".join(f"{column:>12}" for column in columns)
    print(f"{'':<26}{'NumPy ms':>10}{'ours ms':>10}{heads}{'rounds':>8}", flush=True)
    for name in chosen.only:
        run = in_process(name, "ours", chosen)
        if run is None or run["agreement"] == "WRONG":
            wrong.append(name)
        if run is None:
            print(f"{name:<26}FAILED, or ran out of time", flush=True)
            continue
        times = {"ours": run["ours"], "first": run["first"]}
        for peer in peers:
            best = best_variant(name, peer, chosen) or {}
            times |= {f"{peer} {call}": seconds for call, seconds in best.items()}
        for column, seconds in times.items():
            speeds[column][name] = run["numpy"] / seconds
        cells = "".join(
            f"{speeds[c][name]:>12.2f}" if c in times else f"{'-':>12}" for c in columns
        )
        print(
            f"{name:<26}{run['numpy'] * 1e3:>10.1f}{run['ours'] * 1e3:>10.1f}{cells}"
            f"{run['rounds']:>8}  {run['agreement']}",
            flush=True,
        )

    summarise(speeds)
    require(not wrong, ", ".join(wrong))
    ours = speeds["ours"]
    slowest = min(ours, key=ours.__getitem__)
    targets = Targets(enforced=not chosen.smoke)
    mean = statistics.geometric_mean(ours.values())
    targets.at_least(f"geometric mean of {len(ours)} kernels, against NumPy", mean, 1.6)
    targets.at_least(f"the lowest, {slowest}", ours[slowest], 0.7)
    targets.report()


def main() -> None:
    chosen = parse()
    if not chosen.child:
        compare(chosen)
        return
    name, variant, figures = chosen.child
    kernel = Kernel(chosen.clone, name)
    run = (
        measure_ours(kernel, chosen) if variant == "ours" else measure_peer(kernel, variant, chosen)
    )
    Path(figures).write_text(json.dumps(run))


if __name__ == "__main__":
    main()
