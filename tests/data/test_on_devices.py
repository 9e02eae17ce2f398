"""An argument means the same on a device."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import scipy.sparse
from data.sequential import each
from device_tasks import EVERYWHERE, blend, bump, counting, kernel, require, runtime_with

import starloom as sl


@pytest.fixture(params=["opencl", "cuda"])
def kind(request):
    require(request.param)
    return request.param


@pytest.fixture
def rt(kind):
    with runtime_with(kind) as runtime:
        yield runtime


@dataclasses.dataclass
class State:
    x: object
    steps: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


Pair = collections.namedtuple("Pair", "x other")


class Options(dict):
    @property
    def x(self):
        return self["x"]


def add_to(x, k):
    """Returns whether it ran on a device."""
    if hasattr(x, "queue"):
        kernel(x.queue, "bump")(x.queue, (x.size,), None, x.data, np.uint64(k))
    else:
        x += np.uint64(k)
    return not isinstance(x, np.ndarray)


@sl.task(on=EVERYWHERE)
def advance(state: sl.InOut, k=1):
    return add_to(state.x, k), type(state)


@pytest.mark.parametrize("make", [State, Frozen, lambda x: Pair(x, 1), lambda x: Options(x=x)])
def test_an_object_goes_to_a_device_and_result_shows_its_writes(rt, kind, make):
    x = counting(4)
    state = make(x)
    assert advance.options(on=kind)(state, 2).result() == (True, type(state))
    assert x.tolist() == [2, 3, 4, 5]
    assert state.x is x


def test_plain_changes_and_swaps_come_back(rt, kind):
    def leapfrog(a: sl.InOut, b: sl.InOut):
        blend(a.x, b.x, 3, a.steps)
        a.x, b.x = b.x, a.x
        a.steps += 1

    def program(leapfrog):
        a, b = State(counting(4)), State(counting(4) * 2)
        arrays = a.x, b.x
        for _ in range(5):
            leapfrog(a, b)
        rt.wait()
        return a.steps, a.x is arrays[1], [x.tolist() for x in arrays]

    assert program(sl.task(leapfrog, on=kind)) == program(leapfrog)


def test_a_new_array_that_a_body_stores_comes_home(rt, kind):
    @sl.task(on=kind)
    def renew(state: sl.InOut):
        state.x = state.x.copy()
        add_to(state.x, 1)

    state = State(old := counting(2))
    renew(state), renew(state)
    rt.wait(state)
    assert (type(state.x), state.x.tolist(), old.tolist()) == (np.ndarray, [2, 3], [0, 1])


def test_a_returned_object_comes_home(rt, kind):
    returned = sl.task(lambda x: State(Pair(x.copy(), 1)), on=kind)(counting(2)).result()
    assert (type(returned.x.x), returned.x.x.tolist()) == (np.ndarray, [0, 1])


def test_one_array_passed_twice_is_one_array(rt, kind):
    x = counting(2)
    same = sl.task(lambda a, b: a.x is b[0], on=kind, modes={"a": sl.InOut})
    assert same(State(x), [x]).result()


def test_a_partial_puts_its_array_on_the_device(rt, kind):
    def write(x: sl.InOut, k):
        return add_to(x, k)

    x = counting(2)
    assert sl.task(functools.partial(write, x), on=kind)(3).result()
    assert x.tolist() == [3, 4]


def test_closures_and_buffers_see_what_a_device_wrote(rt, kind):
    x, seen = counting(2), []
    view = memoryview(x)
    for read in (sl.task(lambda: int(x[0])), sl.task(lambda: int(x[0]), on=kind)):
        bump.options(on=kind)(x)
        seen.append(read())
    bump.options(on=kind)(x)
    seen.append(sl.task(lambda view: view[0])(view))
    assert [future.result() for future in seen] == [1, 2, 3]


def test_a_device_sees_what_a_closure_wrote(rt, kind):
    x = counting(2)
    bump.options(on=kind)(x)
    sl.task(lambda: x.fill(x[1]))()
    bump.options(on=kind)(x).result()
    assert x.tolist() == [3, 3]


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize(
    "make",
    each(
        masked=lambda: np.ma.array([1, 2], mask=[0, 1]),
        subclass=lambda: np.zeros(2).view(Tagged),
        objects=lambda: np.array([None]),
        swapped=lambda: np.zeros(2, ">f8"),
        record=lambda: np.zeros(2, "f8,f8")[0],
        sparse=lambda: scipy.sparse.eye_array(2).tocsr(),
        buffer=lambda: bytearray(2),
    ),
)
@pytest.mark.parametrize("mode", [sl.In, sl.InOut], ids=str)
def test_what_a_device_cannot_hold_runs_on_a_cpu(kind, make, mode):
    look = sl.task(lambda state: repr(state.x), on=EVERYWHERE, modes={"state": mode})

    class PrefersTheDevice:
        def place(self, task, workers):
            return workers[-1]

    with runtime_with(kind, scheduler=PrefersTheDevice()) as rt:
        assert look(State(make())).result() == repr(make())
        assert look(sl.task(lambda: State(make()))()).result() == repr(make())
        with pytest.raises((TypeError, sl.AccessError), match="argument 'state'"):
            look.options(on=kind)(State(make()))
        assert not rt.stats().tasks_by_device.get(kind)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {0: x}])
def test_out_keeps_what_the_body_leaves(rt, kind, wrap):
    @sl.task(on=kind)
    def first_half(out: sl.Out):
        out[0][:2].fill(np.uint64(9))

    x = counting(4)
    first_half(wrap(x)).result()
    assert x.tolist() == [9, 9, 2, 3]


def test_a_reduction_in_an_object(rt, kind):
    accumulate = sl.task(lambda s, k: add_to(s.x, k), on=EVERYWHERE, modes={"s": sl.Reduce})
    sums = Frozen(counting(2))
    for k, place in enumerate([kind, "cpu", kind, "cpu"]):
        accumulate.options(on=place)(sums, k)
    rt.wait(sums)
    assert sums.x.tolist() == [6, 7]


def test_a_future_in_an_object(rt, kind):
    future = sl.task(counting)(2)
    assert advance.options(on=kind)(State(future)).result()[0]
    assert future.result().tolist() == [1, 2]


def test_a_generator_on_a_device(rt, kind):
    source, x = np.random.default_rng(1), counting(1)
    draw = sl.task(lambda x: add_to(x, source.integers(99)), on=EVERYWHERE, modes={"x": sl.InOut})
    for place in (kind, "cpu", kind):
        draw.options(on=place)(x)
    rt.wait()
    assert x[0] == np.random.default_rng(1).integers(99, size=3).sum()
