"""Tasks and helpers that several test files use."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

import starloom as sl

PATIENCE_S = 20
THREADS = 4
STRESS = int(os.environ.get("STARLOOM_TEST_STRESS", 1))  # multiplies the work of tests for races
ROOT = Path(__file__).parent.parent


@sl.task
def fill(x: sl.Out, value):
    x[...] = value


@sl.task
def add(x: sl.InOut, value):
    x += value


@sl.task
def total(x):
    return x.sum()


@sl.task
def fail(x: sl.InOut = None, error=None):
    raise error or ValueError("planted")


@sl.task
def call(function, *args):
    return function(*args)


class Gate:
    """A task that keeps its worker and its data until the block ends."""

    def __init__(self, data=None, mode=sl.InOut):
        self.started, self.opened = threading.Event(), threading.Event()

        def gate(data):
            self.started.set()
            assert self.opened.wait(PATIENCE_S), "the gate was never opened"

        self.future = sl.task(gate, modes={"data": mode})(data)

    def __enter__(self):
        assert self.started.wait(PATIENCE_S)
        return self

    def __exit__(self, *_):
        self.opened.set()


def random_view(rng, array):
    view = array.reshape(-1) if array.flags.c_contiguous and rng.random() < 0.15 else array
    index = []
    for size in view.shape:
        start = rng.randrange(size)
        if rng.random() < 0.15:
            index.append(start)
        else:
            index.append(slice(start, rng.randint(start, size), rng.choice([1, 1, 2, 3])))
    view = view[(*index, ...)]
    view = view[(*(slice(None, None, rng.choice([1, -1])) for _ in view.shape), ...)]
    return view.transpose(rng.sample(range(view.ndim), view.ndim))


def random_array(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def positive_definite(n, dtype=np.float64):
    return (random_array(n, n) @ random_array(n, n).T / max(n, 1) + np.eye(n)).astype(dtype)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 100 * np.finfo(expected.dtype).eps * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def stays_pending(future):
    time.sleep(0.03)
    return not future.done()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return holds


def run_at_its_call(call):
    """Repeats a call until three in a row are done when they return, so that the next will be."""
    for _ in range(100):
        for _ in range(20):
            call().result()
        if all(call().done() for _ in range(3)):
            return
    raise AssertionError("no call ran where it stood")


def together(*functions):
    """Runs each on a thread of its own, from the same moment."""
    from concurrent.futures import ThreadPoolExecutor  # some children check what they have loaded

    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait(PATIENCE_S)
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


def on_all_threads(program):
    return together(*(lambda k=k: program(k) for k in range(THREADS)))


def python_command(source):
    header = "import os, sys, time, threading, numpy as np, starloom as sl\nfrom support import *\n"
    return [sys.executable, "-c", header + textwrap.dedent(source)]


_CHILD_PATH = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(_CHILD_PATH)}


def run_python(source, status=0):
    done = subprocess.run(
        python_command(source), capture_output=True, text=True, timeout=100, env=CHILD_ENVIRONMENT
    )
    assert done.returncode == status, done.stderr
    return done


def compile_bodies(source, tmp_path_factory):
    """The path of a shared library made of this C file."""
    path = tmp_path_factory.mktemp(source.stem) / f"{source.stem}.so"
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-I", sl.get_include(), source, "-o", path], check=True
    )
    return path
