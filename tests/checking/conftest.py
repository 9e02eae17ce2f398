import ctypes
from pathlib import Path

import pytest
from device_tasks import require
from support import compile_bodies

import starloom as sl


@pytest.fixture
def rt():
    with sl.Runtime(2, 0, 0, check=True) as runtime:
        yield runtime


@pytest.fixture
def impatient(monkeypatch):
    """A call gives up at once on a task that waits for the program."""
    monkeypatch.setattr("starloom.checking.pacing.IDLE_PATIENCE_S", 0.01)
    monkeypatch.setattr("starloom.checking.pacing.POLL_S", 0.01)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a loaded machine, a body that is kept off the CPU looks like one that waits."""
    monkeypatch.setattr("starloom.checking.pacing.IDLE_PATIENCE_S", 30)


@pytest.fixture(params=["opencl", "cuda"])
def kind(request):
    require(request.param)
    return request.param


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = compile_bodies(Path(__file__).with_name("faulty.c"), tmp_path_factory)
    return ctypes.CDLL(path)
