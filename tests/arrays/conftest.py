import warnings

import pytest
from arrays.on_devices import forced
from arrays.random_programs import tiny_tiles
from device_tasks import require
from support import STRESS


@pytest.fixture
def tiny():
    """Warnings that are errors would make each operation run at its own line."""
    with tiny_tiles(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.fixture
def quiet():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.fixture(params=["opencl", "cuda"])
def kind(request, quiet):
    require(request.param)
    return request.param


@pytest.fixture
def failures(kind):
    with forced(kind) as found:
        yield found


@pytest.fixture
def _many_kernels(kind):
    if kind == "opencl" and STRESS == 1:
        pytest.skip("PoCL compiles for too long; STARLOOM_TEST_STRESS=2 runs it")
