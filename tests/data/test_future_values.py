"""A future, or `sl.empty` data, arrives as its value wherever it stands."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import pytest
from data.sequential import Plain, backwards, each, interleave, sequential, step

import starloom as sl

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Tagged(np.ndarray):
    pass


def tagged(x):
    made = np.zeros(1).view(Tagged)
    made.x = x
    return made


def first(container):
    return container[0]


def attribute(holder):
    return holder.x


def called(function):
    return function()


HOLDERS = each(
    bare=(lambda x: x, lambda x: x),
    list=(lambda x: [x], first),
    dict=(lambda x: {0: (x,)}, lambda d: d[0][0]),
    deque=(lambda x: collections.deque([x]), first),
    named_tuple=(lambda x: Pair(x, 1), attribute),
    frozen=(Frozen, attribute),
    nested=(lambda x: SimpleNamespace(x=[Frozen(x)]), lambda outer: outer.x[0].x),
    array_attribute=(tagged, attribute),
)
CODE = each(
    partial=(lambda x: functools.partial(first, [x]), called),
    closure=(lambda x: lambda: x, called),
    default=(lambda x: lambda x=x: x, called),
)


def make_future(run):
    return run.task(np.arange)(3)


def make_empty(run):
    x = np.empty(3, int) if type(run) is Plain else sl.empty(3, int)
    run.task(lambda x: x.fill(1), modes={"x": sl.Out})(x)
    return x


@pytest.mark.parametrize("make", [make_future, make_empty])
@pytest.mark.parametrize(("wrap", "get"), HOLDERS + CODE)
@sequential
def test_it_arrives_as_its_value_and_is_ordered(run, make, wrap, get):
    x = make(run)
    kind = run.task(lambda holder: type(get(holder)))(wrap(x))
    seen, _ = interleave(run, x, wrap(x), get, writes=get is not called)
    return kind, seen, run.task(np.copy)(x)


@pytest.mark.parametrize(("wrap", "get"), HOLDERS + CODE)
@sequential
def test_a_finished_future_is_ordered_with_its_array(run, wrap, get):
    future = make_future(run)
    return interleave(run, run.value(future), wrap(future), get, writes=get is not called)


@sequential
def test_futures_as_keys_and_in_sets(run):
    a, b = run.task(abs)(-1), run.task(abs)(-2)
    return run.task(lambda table, members: (table, sorted(members)))({a: b}, {a, b})


def test_a_future_in_an_object_array_is_its_value_or_refused():
    with backwards():
        cells = np.empty(1, object)
        cells[0] = sl.task(abs)(-1)
        with pytest.raises(TypeError, match="argument 'cells'"):
            sl.task(lambda cells: cells[0])(cells)


@sequential
def test_a_future_in_a_global(run):
    global LATEST
    LATEST = 0
    for _ in range(3):
        LATEST = run.task(lambda: LATEST + 1)()  # noqa: B023
    return LATEST


@sequential
def test_a_future_of_an_object_is_written_in_order(run):
    state = run.task(lambda: SimpleNamespace(x=np.arange(2), log=[]))()

    @run.task
    def advance(state: sl.InOut, k):
        step(state.x, k)
        state.log.append(k)

    return [(advance(state, k), run.task(repr)(state)) for k in range(3)]


@sequential
def test_a_written_object_that_holds_a_future(run):
    state = SimpleNamespace(rate=run.task(abs)(-2), total=1)

    @run.task
    def advance(state: sl.InOut):
        state.total *= state.rate
        state.rate += 1

    advance(state), advance(state)
    return vars(state)


@pytest.mark.parametrize(("wrap", "get"), HOLDERS + CODE)
def test_a_failure_that_was_handled_is_not_raised_at_the_exit(wrap, get):
    with backwards() as run:
        user = sl.task(lambda holder: get(holder))(wrap(sl.task(lambda: 1 / 0)()))
        run.release()
        assert isinstance(user.exception(), sl.DependencyError)
        assert isinstance(user.exception().__cause__, ZeroDivisionError)


def test_a_failure_that_a_body_handled_is_not_raised_at_the_exit(rt):
    @sl.task
    def careful():
        try:
            return sl.task(lambda: 1 / 0)().result()
        except ZeroDivisionError:
            return 0

    assert careful().result() == 0
