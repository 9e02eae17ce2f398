from functools import partial

import pytest
import scipy.linalg  # noqa: F401  (loads the BLAS that is limited below)
from doubles.simulated_engine import SimulatedEngine
from threadpoolctl import ThreadpoolController
from validate.helpers import write

from starloom.validate import measure
from starloom.validate.engines import discovery
from starloom.validate.traffic import sweep


@pytest.fixture
def short_warm_up(monkeypatch):
    for module in (measure, sweep):
        monkeypatch.setattr(module, "WARM_UP_S", 0.002)


@pytest.fixture
def conf(tmp_path):
    return partial(write, tmp_path)


@pytest.fixture(scope="session")
def blas():
    return ThreadpoolController()


@pytest.fixture
def one_thread(blas):
    """On a busy machine, BLAS threads make small products a hundred times slower."""
    with blas.limit(limits=1):
        yield


@pytest.fixture
def devices(monkeypatch, one_thread):
    """Replaces the machine's devices by simulated ones, given as engines or as their speeds."""

    def install(*wanted):
        engines = [
            item if isinstance(item, SimulatedEngine) else SimulatedEngine(index, item)
            for index, item in enumerate(wanted)
        ]
        monkeypatch.setattr(discovery, "find", lambda *_, **__: engines)
        return engines

    return install
