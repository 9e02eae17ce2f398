"""Other people's simulation programs, at about a million cells, with only their import changed.

Its argument is a folder with clones of these GitHub repositories: {}.
Their settings for size and length are replaced, and their plotting does nothing. Each run is a new
process with an empty STARLOOM_HOME. The clock starts once NumPy or Starloom has been imported.
"""

import ast
import contextlib
import importlib
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
from array_simulations import deviation
from harness import Targets, medians, options

# For each script, its settings and the variables to check.
SCRIPTS = {
    "pmocz/finitevolume-python/finitevolume.py": ({"N": 1024, "tEnd": 0.001}, "Mass Energy"),
    "pmocz/constrainedtransport-python/constrainedtransport.py": (
        {"N": 1024, "tEnd": 0.0008},
        "Mass Energy bx",
    ),
    "pmocz/latticeboltzmann-python/latticeboltzmann.py": ({"Nx": 2000, "Ny": 500, "Nt": 10}, "F"),
    "jostbr/shallow-water/swe.py": ({"N_x": 1000, "N_y": 1000, "max_time_step": 80}, "eta_n u_n"),
}
# Three parts of an ocean model, with how often each is called.
OCEAN = "dionhaefner/pyhpc-benchmarks"
KERNELS = {"equation_of_state": 6, "isoneutral_mixing": 3, "turbulent_kinetic_energy": 8}
PROGRAMS = {Path(path).stem: path for path in SCRIPTS} | dict.fromkeys(KERNELS, OCEAN)


def prepared(path: Path, numpy: str, settings: dict[str, float]) -> object:
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        match node:
            case ast.alias("numpy", "np"):
                node.name = numpy
            case ast.Assign([ast.Name(name)], ast.Constant()) if name in settings:
                node.value = ast.Constant(settings[name])
            case ast.FunctionDef("main", body=[*_, ast.Return() as last]):
                last.value = ast.parse("locals()", mode="eval").body
    return compile(ast.fix_missing_locations(tree), path, "exec")


def child(folder: Path, name: str, numpy: str, saved: str) -> None:
    module = importlib.import_module(numpy)
    wait = sys.modules["starloom"].wait if numpy != "numpy" else lambda: None
    sys.modules.update(dict.fromkeys(["matplotlib", "matplotlib.pyplot", "viz_tools"], MagicMock()))
    source, names = folder / PROGRAMS[name].partition("/")[2], {"__name__": name}
    if name in KERNELS:
        package = source / "benchmarks" / name
        given = runpy.run_path(str(package / "__init__.py"))["generate_inputs"](2**20)
        inputs = [module.array(each) for each in given]
        exec(prepared(next(package.glob("*_numpy.py")), numpy, {}), names)
        wait()
        start = time.perf_counter()
        for _ in range(KERNELS[name]):
            result = names["run"](*inputs)
            wait()
        fields = dict(enumerate(result if isinstance(result, tuple) else [result]))
    else:
        settings, checked = SCRIPTS[PROGRAMS[name]]
        code = prepared(source, numpy, {**settings, "plotRealTime": False})
        start = time.perf_counter()
        with contextlib.redirect_stdout(None):
            exec(code, names)
            names = names["main"]() if "main" in names else names
        fields = {each: np.asarray(names[each]) for each in checked.split()}
    print(time.perf_counter() - start)
    np.savez(saved, *(np.nan_to_num(np.asarray(each)) for each in fields.values()))


def compare(folder: Path, name: str, rounds: int, targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def seconds(numpy: str) -> float:
            command = [sys.executable, os.path.abspath(__file__), "--child", folder, name, numpy]
            home = {"STARLOOM_HOME": tempfile.mkdtemp(dir=scratch)}
            return float(
                subprocess.check_output([*command, numpy], cwd=scratch, env=os.environ | home)
            )

        times = medians(
            {each: partial(seconds, each) for each in ("numpy", "starloom.numpy")}, rounds
        )
        error = deviation(Path(scratch, "starloom.numpy.npz"), Path(scratch, "numpy.npz"), name)
    plain, ours = times.values()
    agreement = "bit for bit" if error is None else f"within {error:.1e}"
    print(f"{name:<26}{plain:>8.2f} s{ours:>8.2f} s{plain / ours:>8.2f} x  {agreement}", flush=True)
    targets.at_least(f"{name}: speed of the first run", plain / ours, 2.5)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        return child(Path(sys.argv[2]), *sys.argv[3:])
    given = [word for word in sys.argv[1:2] if not word.startswith("-")]
    names = [word for word in sys.argv[2:] if word in PROGRAMS]
    sys.argv = [word for word in sys.argv if word not in given + names]
    clones = sorted({"/".join(path.split("/")[:2]) for path in PROGRAMS.values()})
    chosen = options(__doc__.format(", ".join(clones)), rounds=3)
    if not given:
        return (
            print("No folder of clones was given.") if chosen.smoke else sys.exit("Give a folder.")
        )
    targets = Targets(enforced=not chosen.smoke)
    for name in names or PROGRAMS:
        compare(Path(given[0]).resolve(), name, chosen.rounds, targets)
    targets.report()


if __name__ == "__main__":
    main()
