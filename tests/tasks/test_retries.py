"""`retries=`: the outcome is that of a body which had not failed."""

import itertools
import operator
import pickle
import random
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from device_tasks import EVERYWHERE, blend, require, runtime_with
from support import add

import starloom as sl


class Flaky:
    """Raises on its first calls. Tasks take it opaque, or they would put its count back too."""

    def __init__(self, failures, kind=OSError):
        self.failures, self.kind, self.calls = failures, kind, 0

    def __call__(self):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.kind(f"failure {self.calls}")


@dataclass
class State:
    grid: np.ndarray
    log: list = field(default_factory=list)
    names: dict = field(default_factory=dict)
    seen: set = field(default_factory=set)
    text: bytearray = field(default_factory=bytearray)
    steps: int = 0


def make_state():
    generators = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
    return State(np.arange(12.0).reshape(3, 4)[:, ::-2]), np.full(4, 7.0), np.ones(3), generators


def step(state: sl.InOut, out: sl.Out, total: sl.Reduce, generators, fail, kept):
    first, second, third = generators
    state.grid *= first.random() + second.standard_normal() + third.random()
    state.log.append(state.steps)
    state.names[len(state.names)] = state.grid.sum()
    state.seen.add(len(state.seen))
    state.text += b"x" * 1000
    state.steps += 1
    total += 2
    out[0 if fail.calls < fail.failures else slice(kept, None)] = 0
    fail()
    return first.random()


@pytest.mark.parametrize("how", ["inline", "runtime", "checked"])
def test_a_half_written_state_is_put_back(how):
    expected, found, flaky = make_state(), make_state(), Flaky(3)
    result = step(*expected, Flaky(0), kept := 0 if how == "checked" else 2)
    retried = sl.task(step, retries=3)
    if how == "inline":
        future = retried(*found, sl.opaque(flaky), kept)
    else:
        with sl.Runtime(2, 0, 0, check=how == "checked"):
            future = retried(*found, sl.opaque(flaky), kept)
    assert (future.result(), flaky.calls) == (result, 4)
    np.testing.assert_equal([vars(found[0]), *found[1:3]], [vars(expected[0]), *expected[1:3]])
    assert [each.random() for each in found[3]] == [each.random() for each in expected[3]]


def test_what_a_closure_holds_is_put_back_and_the_error_says_so(anywhere):
    calls = []

    @sl.task(retries=2)
    def counting():
        calls.append(1)
        raise OSError(len(calls))

    with pytest.raises(OSError, match=r"(?s)^1.*`calls` as it was.*sl\.opaque"):
        counting().result()


@sl.task(retries=2, retry_on=(OSError, KeyError))
def attempt(x: sl.InOut, fail, *others):
    x += 1
    fail()


def test_the_last_error_shows_the_earlier_ones(rt):
    x = np.zeros(3)
    error = attempt(x, sl.opaque(Flaky(9))).exception()
    assert str(error) == "failure 3"
    earlier = [note for note in error.__notes__ if note.startswith("Attempt")]
    assert [note[-18:] for note in earlier] == ["OSError: failure 1", "OSError: failure 2"]
    assert __file__ in earlier[0]
    assert isinstance(add(x, 1).exception(), sl.DependencyError)


def test_other_errors_are_final(rt):
    flaky = Flaky(1, ValueError)
    assert isinstance(attempt(np.zeros(3), sl.opaque(flaky)).exception(), ValueError)
    assert flaky.calls == 1


def test_a_body_whose_input_cannot_be_put_back_runs_once(rt):
    flaky = Flaky(1)
    with pytest.raises(OSError, match="can't be put back"):
        attempt(np.zeros(3), sl.opaque(flaky), itertools.count()).result()
    with pytest.raises(OSError, match="argument 'lock' can't be put back"):
        sl.task(lambda lock, fail: fail(), modes={"lock": sl.InOut}, retries=1)(
            threading.Lock(), sl.opaque(Flaky(1))
        ).result()
    assert flaky.calls == 1


def test_later_tasks_see_only_the_attempt_that_succeeded(rt):
    x = np.zeros(100)
    for _ in range(20):
        attempt(x, sl.opaque(Flaky(2)))
        add(x, 10)
    rt.wait()
    assert (x == 220).all()


def test_a_native_body_is_retried(rt):
    import ctypes

    flaky = Flaky(0)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_double))
    def body(x):
        x[0] += 1
        flaky()
        return flaky.calls < 3

    x = np.zeros(1)
    sl.task(sl.native(body, error=OSError), modes={0: sl.InOut}, retries=5)(x).result()
    assert (x[0], flaky.calls) == (1, 3)


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_arrays_on_a_device_are_put_back(kind):
    def body(source, target: sl.InOut, fail):
        blend(source, target, 3, 5)
        fail()

    require(kind)
    source, found = np.arange(9, dtype=np.uint64), np.arange(50, dtype=np.uint64)
    body(source, expected := found.copy(), Flaky(0))
    with runtime_with(kind) as rt:
        retried = sl.task(body, on=EVERYWHERE, retries=2).options(on=kind)
        retried(source, found, sl.opaque(Flaky(2)))
    assert (found == expected).all()
    assert rt.stats().tasks_by_device[kind] == 1


def test_a_trace_shows_each_attempt(tmp_path):
    with sl.Runtime(1, 0, 0, trace=tmp_path):
        attempt(np.zeros(3), sl.opaque(Flaky(2)))
    trace = sl.trace.load(tmp_path)
    (task,), failed = trace.tasks.to_pylist(), trace.marks.to_pylist()
    assert [each["name"] for each in failed] == [
        f"attempt: attempt {number} raised OSError" for number in (1, 2)
    ]
    assert failed[0]["end"] <= failed[1]["start"] < failed[1]["end"] <= task["start"]


def test_a_pickled_task_keeps_its_retries():
    retried = sl.task(operator.call, retries=1, retry_on=OSError)
    pickle.loads(pickle.dumps(retried))(sl.opaque(Flaky(1))).result()


@pytest.mark.parametrize(
    "options", [{"retries": -1}, {"retries": 1.5}, {"retries": True}, {"retry_on": OSError()}]
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sl.task(print, **options)
