import ctypes
import os
import subprocess
from pathlib import Path

import pytest
from device_tasks import require

import starloom as sl


@pytest.fixture
def rt():
    with sl.Runtime(2, 0, 0, check=True) as runtime:
        yield runtime


@pytest.fixture
def impatient(monkeypatch):
    """A call gives up at once on a task that waits for the program."""
    monkeypatch.setattr("starloom.runtime.checking.checker.IDLE_PATIENCE_S", 0.01)
    monkeypatch.setattr("starloom.runtime.checking.checker._TURN_S", 0.01)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a loaded machine, a body that is kept off the CPU looks like one that waits."""
    monkeypatch.setattr("starloom.runtime.checking.checker.IDLE_PATIENCE_S", 30)


@pytest.fixture(params=["opencl", "cuda"])
def kind(request):
    require(request.param)
    return request.param


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("faulty") / "faulty.so"
    source = Path(__file__).with_name("faulty.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-I", sl.get_include(), source, "-o", path], check=True
    )
    return ctypes.CDLL(path)
