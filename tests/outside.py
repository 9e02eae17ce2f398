"""What tests need from outside the repository: skipped if absent, but required in CI."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# PYTHON_GIL=1 turns the GIL of a free-threaded build on.
FREE_THREADED = "t" in sys.abiflags
GIL_IS_OFF = not getattr(sys, "_is_gil_enabled", lambda: True)()
# These would turn it on for all later tests, so conftest.py hides them.
TURN_THE_GIL_ON = ("pyopencl",) if GIL_IS_OFF else ()
needs_gil = pytest.mark.skipif(GIL_IS_OFF, reason="the GIL is off")


def skip_if_it_needs_the_gil(name):
    if name in TURN_THE_GIL_ON:
        pytest.skip(f"{name} needs the GIL: run with PYTHON_GIL=1", allow_module_level=True)


def missing(what, kind="packages"):
    """STARLOOM_TEST_REQUIRE lists the kinds that must be there: data, programs, packages."""
    if kind in os.environ.get("STARLOOM_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{what} is required here", pytrace=False)
    pytest.skip(f"{what} is not here", allow_module_level=True)


def shared_data(*parts):
    path = SHARED_DATA.joinpath(*parts)
    return path if path.exists() else missing(f"../shared/data/{'/'.join(parts)}", "data")


def program(name):
    return shutil.which(name) or missing(f"the program {name}", "programs")


def module(name):
    skip_if_it_needs_the_gil(name)
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(f"the Python package {name}")
