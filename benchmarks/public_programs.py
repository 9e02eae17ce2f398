"""Other people's programs under `starloom run`, against the same under `python`.

Its argument is a folder with clones of these GitHub repositories: {}.
Their settings for size and length are replaced, and their plotting does nothing. Each run is a new
process with an empty STARLOOM_HOME. The clock starts after the program's imports.
"""

import ast
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from array_simulations import deviation
from harness import Targets, medians, options
from public_program_list import OTHERS, SIMULATIONS, Program

PROGRAMS = SIMULATIONS | OTHERS
UNUSED = """matplotlib matplotlib.pyplot matplotlib.animation matplotlib.path matplotlib.collections
    matplotlib.cm matplotlib.colors mpl_toolkits.mplot3d viz_tools PIL sklearn progressbar
    terminaltables benchpress.benchmarks"""
SCRIPT = """
import runpy, sys, time
from pathlib import Path
from unittest.mock import MagicMock
import numpy as np
sys.modules.update(dict.fromkeys({unused!r}, MagicMock()), tqdm=MagicMock(tqdm=iter))
def sibling(name): return runpy.run_path(Path({path!r}).with_name(name))
finish = sys.modules["starloom"].wait if "starloom" in sys.modules else lambda: None
np.random.seed(0)
{imports}
{program.inputs}
finish()
__name__, clock_started, clock = "program", time.perf_counter(), time.perf_counter
{body}
{call}
checked = [np.asarray(each).__array__() for each in ({program.checked})]
print(clock() - clock_started)
np.savez(sys.argv[1], *map(np.nan_to_num, checked))
"""


def script(folder: Path, program: Program) -> str:
    path = folder / program.path.partition("/")[2]
    tree, settings = ast.parse(path.read_text()), {**program.settings, "plotRealTime": False}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([target], ast.Constant() | ast.Tuple()):
                if (name := ast.unparse(target)) in settings:
                    node.value = ast.Constant(settings[name])
            case ast.FunctionDef("main"):
                node.body = [line for line in node.body if not isinstance(line, ast.Return)]
                node.body += ast.parse("globals().update(locals())").body
    lines = [ast.unparse(node) for node in tree.body if "__future__" not in ast.unparse(node)]
    imports = [line for line in lines if line.startswith(("import ", "from "))]
    return SCRIPT.format(
        unused=UNUSED.split(),
        path=str(path),
        imports="\n".join(imports),
        body="\n".join(line for line in lines if line not in imports),
        call=program.call
        or ("main()" if any(each.startswith("def main(") for each in lines) else ""),
        program=program,
    )


def speed(folder: Path, name: str, rounds: int) -> float:
    program = PROGRAMS[name]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "program.py").write_text(script(folder, program))
        if package := program.package:
            shutil.copytree(folder / program.path.split("/")[1] / package, Path(scratch, package))

        def seconds(saved: str, *runner: str) -> float:
            command = [sys.executable, "-W", "ignore", *runner, "program.py", saved]
            home = {"STARLOOM_HOME": tempfile.mkdtemp(dir=scratch)}
            return float(
                subprocess.check_output(command, cwd=scratch, env=os.environ | home).split()[-1]
            )

        contenders = {"numpy": (), "ours": ("-m", "starloom", "run")}
        times = medians({k: partial(seconds, k, *v) for k, v in contenders.items()}, rounds)
        error = deviation(
            Path(scratch, "ours.npz"), Path(scratch, "numpy.npz"), name, program.tolerance
        )
    plain, ours = times.values()
    agreement = "bit for bit" if error is None else f"within {error:.1e}"
    print(f"{name:<26}{plain:>8.2f} s{ours:>8.2f} s{plain / ours:>8.2f} x  {agreement}", flush=True)
    return plain / ours


def main() -> None:
    given = [word for word in sys.argv[1:2] if not word.startswith("-")]
    sys.argv = [word for word in sys.argv if word not in given]
    clones = sorted({"/".join(each.path.split("/")[:2]) for each in PROGRAMS.values()})
    chosen = options(__doc__.format(", ".join(clones)), rounds=3, selects=True)
    if not given:
        return (
            print("No folder of clones was given.") if chosen.smoke else sys.exit("Give a folder.")
        )
    targets = Targets(enforced=not chosen.smoke)
    for title, group, floor in (("simulations", SIMULATIONS, 2.5), ("others", OTHERS, 0.7)):
        names = [name for name in group if any(part in name for part in chosen.only)]
        speeds = {name: speed(Path(given[0]).resolve(), name, chosen.rounds) for name in names}
        if speeds:
            print(
                f"geometric mean of the {title}: {statistics.geometric_mean(speeds.values()):.2f}"
            )
            slowest = min(speeds, key=speeds.__getitem__)
            targets.at_least(f"the slowest of the {title}, {slowest}", speeds[slowest], floor)
    targets.report()


if __name__ == "__main__":
    main()
