import json
import sys

import yaml
from in_process import invoke

from starloom.cli import app

COMMAND = [sys.executable, "-m", "starloom", "validate"]
SIZE = 100  # at 1 GFLOP/s, a simulated call takes 2 ms
# Too small for BLAS to use threads, which can stall for seconds on a busy machine.
UNTHREADED = {f"matrix_size_{letter}": 24 for letter in "abc"}


def action(module="gst", **keys):
    """A small one. A key that is None is left out."""
    target = {"target_power" if module == "iet" else "target_stress": 0.001}
    sizes = {f"matrix_size_{letter}": SIZE for letter in "abc"}
    usual = {"name": "a", "device": "all", "module": module, "wait": 0, "duration": 200}
    merged = {**usual, **target, **sizes, **keys}
    return {key: value for key, value in merged.items() if value is not None}


def write(folder, *actions):
    path = folder / "node.conf"
    path.write_text(yaml.safe_dump({"actions": list(actions)}, sort_keys=False))
    return path


def validate(*arguments, status=0):
    return invoke(app, "validate", *arguments, status=status)


def report(*arguments, status=0):
    return json.loads(validate(*arguments, "--json", status=status).stdout)


def results(*arguments, status=0):
    return [r for entry in report(*arguments, status=status)["actions"] for r in entry["results"]]


def small(module, **keys):
    """An action of babel, mem, pebb or pbqt. A key that is None is left out."""
    usual = {
        "babel": {"array_size": 40_000, "num_iter": 3},
        "mem": {"mem_blocks": 1, "exclude": 9},
    }.get(module, {"block_size": 100_000, "duration": 0, "hot_calls": 3})
    merged = {"name": "a", "device": "all", "module": module, "wait": 0, **usual, **keys}
    return {key: value for key, value in merged.items() if value is not None}
