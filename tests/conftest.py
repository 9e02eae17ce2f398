import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from outside import GIL_IS_OFF, TURN_THE_GIL_ON

import starloom as sl
from starloom import keep_alive

# A background job inherits an ignored Ctrl-C, and would pass that on to the tests' children.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # read when OpenCL first loads
sys.modules.update(dict.fromkeys(TURN_THE_GIL_ON))


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    """`mktemp` lists all the folders that it has made, so one for each test would be slow."""
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def home(homes, monkeypatch):
    """An empty model store for each test, so that none learns from another or from the user."""
    folder = Path(tempfile.mkdtemp(dir=homes))
    monkeypatch.setenv("STARLOOM_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _empty_keep_alive_cache():
    """Otherwise a kept runtime's threads would end in the middle of a later test."""
    yield
    keep_alive.cache.clear()


@pytest.fixture(autouse=True, scope="module")
def _no_default_runtime():
    """Later tests count threads, runtimes and idle memory."""
    yield
    if default_run := sys.modules.get("starloom.api.default_run"):
        default_run.release()


@pytest.fixture(autouse=GIL_IS_OFF)
def _gil_stays_off():
    was_on = sys._is_gil_enabled()
    yield
    assert was_on or not sys._is_gil_enabled(), "this test turned the GIL on"


@pytest.fixture
def as_if_no_test_had_imported_jax(monkeypatch):
    monkeypatch.setattr("starloom.runtime.hooks._WITH_THREAD_MODES", ())


@pytest.fixture
def rt():
    with sl.Runtime(2, 0, 0) as runtime:
        yield runtime


@pytest.fixture(params=["inline", "runtime"])
def anywhere(request):
    """Runs the test without a runtime and with one. Gives a function that waits for all tasks."""
    if request.param == "inline":
        yield lambda: None
    else:
        with sl.Runtime(2, 0, 0) as runtime:
            yield runtime.wait
