"""Runs a program as plain functions and as tasks, and compares what it computes.

The tasks run in the worst order that their dependencies allow: none starts before the program
waits, and then the latest goes first. So a missing dependency shows on every run.
"""

import contextlib
import functools
import inspect
import queue
import threading

import numpy as np
import pytest
from support import PATIENCE_S

import starloom as sl


class Plain:
    """The oracle, in which a task is its function."""

    def task(self, function=None, **options):
        return function or (lambda function: function)

    def wait(self):
        pass

    def run_until(self, result):
        """Lets tasks run until this one has."""

    def value(self, result):
        self.wait()
        return result.result() if isinstance(result, sl.Future) else result


class Inline(Plain):
    task = staticmethod(sl.task)


class Threads(Inline):
    def __init__(self, runtime):
        self.wait = runtime.wait


class _LatestFirst:
    def place(self, task, workers):
        return workers[0], task.id


@sl.task
def _hold(started, opened, patience):
    started.set()
    return opened.wait(patience)


class Backwards(Inline):
    def __init__(self, runtime, may_block):
        self.runtime, self._may_block = runtime, may_block
        self._opened = threading.Event()
        self.run_until(None)

    def run_until(self, result):
        started, earlier, self._opened = threading.Event(), self._opened, threading.Event()
        patience = 0.03 if self._may_block else PATIENCE_S
        self._gate = _hold.options(after=result)(started, self._opened, patience)
        earlier.set()
        assert started.wait(PATIENCE_S)

    def release(self):
        self._opened.set()
        assert self._gate.result() or self._may_block, "a call waited for earlier tasks"

    def wait(self):
        self.release()
        self.runtime.wait()
        self.run_until(None)


@contextlib.contextmanager
def backwards(may_block=False):
    """`may_block` is for programs in which a call has to wait for earlier ones."""
    with sl.Runtime(1, 0, 0, _LatestFirst()) as runtime:
        run = Backwards(runtime, may_block)
        try:
            yield run
        finally:
            run.release()


def comparable(value):
    if isinstance(value, sl.Future):
        return comparable(value.result())
    if isinstance(value, type):
        return value
    if isinstance(value, np.ndarray):
        return type(value).__name__, str(value.dtype), comparable(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [comparable(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [comparable(item) for item in value]
    if hasattr(value, "toarray"):
        return type(value).__name__, comparable(value.toarray())
    if hasattr(value, "to_csv"):
        return type(value).__name__, str(value.dtypes), value.to_csv()
    return value if value == value else "NaN"


def assert_sequential(program, may_block=False, or_refuses=None):
    """`or_refuses` allows an AccessError instead, if it has these words and a remedy."""
    expected = program(Plain())
    assert expected is not None
    expected = comparable(expected)
    for context in (contextlib.nullcontext(Inline()), backwards(may_block)):
        try:
            with context as run:
                computed = program(run)
            computed = comparable(computed)
        except sl.AccessError as error:
            if or_refuses is None:
                raise
            message = str(error)
        else:
            assert computed == expected, f"{type(run).__name__}: {computed} != {expected}"
            continue
        assert or_refuses in message
        assert any(remedy in message for remedy in ("sl.InOut", "in place", "Wait for"))


def sequential(program=None, **options):
    """Makes a test of `program(run, ...)`, which returns all that it computed."""
    if program is None:
        return functools.partial(sequential, **options)

    @functools.wraps(program)
    def test(**arguments):
        assert_sequential(functools.partial(program, **arguments), **options)

    parameters = list(inspect.signature(program).parameters.values())
    test.__signature__ = inspect.Signature(parameters[1:])
    return test


def are_ordered(first, second, first_mode=sl.InOut, second_mode=sl.InOut):
    """Whether a task on `second` waits for an earlier one on `first`."""
    order = queue.SimpleQueue()
    with backwards():
        sl.task(lambda x: order.put(1), modes={"x": first_mode})(first)
        sl.task(lambda x: order.put(2), modes={"x": second_mode})(second)
    return order.get_nowait() == 1


def step(x: sl.InOut, k=1):
    """No two of these commute."""
    x *= 2
    x += k


def interleave(run, array, holder, get, writes=True):
    """Tasks on `holder`, in which `get` finds `array`, between tasks on the bare array."""

    def read(holder):
        return np.asarray(get(holder)).tolist()

    def write(holder: sl.InOut, k):
        step(np.asarray(get(holder)), k)

    seen = []
    for k in (1, 2):
        run.task(step)(array, k)
        seen.append(run.task(read)(holder))
        if writes:
            run.task(write)(holder, k + 2)
            seen.append(run.task(np.copy)(array))
    run.task(step)(array)
    return seen, array


def each(**cases):
    """For `parametrize`: the values, named by their keywords."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), id=name)
        for name, case in cases.items()
    ]
