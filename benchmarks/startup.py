"""How long `import starloom` and opening a runtime take in the base install, against NumPy.

Each figure comes from a new interpreter and is timed inside it, so the interpreter's own start does
not flatter the ratio. `starloom run` is timed from outside, as a user sees it.
`STARTUP_PROFILE=1` also lists the slowest imports.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
import venv
from functools import partial
from importlib import metadata
from pathlib import Path

from harness import Targets, medians, options, require, show

import starloom as sl

BASE_LIBRARIES = ("numpy", "scipy", "threadpoolctl")  # the others serve commands and traces
OPEN = "import starloom as sl\nwith sl.Runtime(): pass"
FIRST_TASK = """import numpy as np, starloom as sl
@sl.task
def double(x: sl.InOut): x *= 2
x = np.ones(8)
with sl.Runtime(): double(x)
assert x.sum() == 16"""
PROGRAMS = {
    "import numpy": "import numpy",
    "import starloom": "import starloom",
    "and open and close a runtime": OPEN,
    "and run a first task, with its model": FIRST_TASK,
}
ENTRY_POINT = "from starloom.cli import main; main()"  # what the installed command holds


class BaseInstall:
    """An environment laid out as a wheel leaves it: no extras, and no editable install's hooks."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for part in sl.__path__:
            shutil.copytree(part, packages / "starloom", dirs_exist_ok=True)
        for library in map(metadata.distribution, BASE_LIBRARIES):
            for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
                (packages / name).symlink_to(library.locate_file(name))
        self._command = [folder / "bin/python", "-I", "-X", f"pycache_prefix={folder / 'bytecode'}"]
        self._environment = os.environ | {"STARLOOM_HOME": str(folder / "home")}
        self.store = folder / "home/models.sqlite"

    def run(self, program: str, *flags: str) -> subprocess.CompletedProcess[str]:
        command = [*self._command, *flags, "-c", program]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        require(done.returncode == 0, done.stderr)
        return done

    def milliseconds(self, program: str) -> float:
        timed = f"from time import perf_counter as t\nstart = t()\n{program}\nprint(t() - start)"
        return float(self.run(timed).stdout) * 1e3

    def process_milliseconds(self, program: str) -> float:
        start = time.perf_counter()
        self.run(program)
        return (time.perf_counter() - start) * 1e3

    def imports(self, program: str) -> dict[str, float]:
        """Milliseconds in each module, without those that it imports."""
        rows = [line.split("|") for line in self.run(program, "-Ximporttime").stderr.splitlines()]
        return {name.strip(): int(own.split(":")[1]) / 1e3 for own, _, name in rows[1:]}


def profile(install: BaseInstall) -> None:
    runs = [install.imports(OPEN) for _ in range(7)]
    ours = runs[0].keys() - install.imports("import numpy").keys()
    least = {name: min(run[name] for run in runs) for name in ours}
    slowest = dict(sorted(least.items(), key=lambda item: -item[1])[:60])
    show(f"{len(ours)} modules beyond NumPy's take {sum(least.values()):.1f} ms", slowest)


def main() -> None:
    chosen = options(__doc__, rounds=21)
    with tempfile.TemporaryDirectory() as folder:
        install = BaseInstall(Path(folder))
        install.run(FIRST_TASK)  # fills the bytecode cache and the store
        require(install.store.exists(), "the store has no models")
        timers = {name: partial(install.milliseconds, text) for name, text in PROGRAMS.items()}
        figures = medians(timers, chosen.rounds)
        show("Milliseconds", figures)
        script = Path(folder, "empty.py")
        script.touch()
        launch = f"import sys; sys.argv[1:] = 'run', {str(script)!r}; {ENTRY_POINT}"
        install.run(launch)
        commands = {'python -c "import numpy"': "import numpy", "starloom run empty.py": launch}
        timers = {name: partial(install.process_milliseconds, c) for name, c in commands.items()}
        whole = medians(timers, chosen.rounds)
        show("Milliseconds for the whole process", whole)
        if os.environ.get("STARTUP_PROFILE"):
            profile(install)
    targets = Targets(not chosen.smoke)
    ratio = figures["and open and close a runtime"] / figures["import numpy"]
    targets.at_most("Import, open and close / import numpy", ratio, 1.5)
    ratio = whole["starloom run empty.py"] / whole['python -c "import numpy"']
    targets.at_most('starloom run empty.py / python -c "import numpy"', ratio, 1.5)
    targets.report()


if __name__ == "__main__":
    main()
