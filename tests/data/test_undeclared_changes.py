"""A change with no writing mode gives the sequential result, or an error that names it."""

import collections
import dataclasses
import heapq
import itertools

import numpy as np
import pytest
from data.sequential import each, sequential

import starloom as sl


@dataclasses.dataclass
class State:
    x: object
    count: int = 0

    def advance(self, k):
        self.count = 2 * self.count + k


def through_an_alias(x, k):
    alias = x
    alias[0] = 2 * alias[0] + k


def rebind(state, k):
    state.count = 2 * state.count + k


def reshape(x, k):
    x.shape = (1,) * k + (-1,)


CHANGES = each(
    array=(lambda: np.arange(3), through_an_alias),
    view=(lambda: np.arange(3), lambda x, k: through_an_alias(x.reshape(-1)[1:], k)),
    out=(lambda: np.arange(3), lambda x, k: np.add(x, x + k, x)),
    copyto=(lambda: np.arange(3), lambda x, k: np.copyto(x, 2 * x + k)),
    at=(lambda: np.arange(3), lambda x, k: np.add.at(x, [0, 0], x[0] + k)),
    flat=(lambda: np.arange(3), lambda x, k: through_an_alias(x.flat, k)),
    shuffle=(lambda: np.arange(9), lambda x, k: np.random.default_rng(k).shuffle(x)),
    masked=(lambda: np.ma.array([1, 2], mask=[0, 1]), through_an_alias),
    mask=(lambda: np.ma.array([1, 2, 3, 4]), lambda x, k: x.__setitem__(k, np.ma.masked)),
    list=(lambda: [1], through_an_alias),
    append=(list, lambda x, k: x.append(k)),
    heap=(list, lambda x, k: heapq.heappush(x, -k)),
    dict=(lambda: {0: 1}, through_an_alias),
    inner_list=(lambda: ({"log": []},), lambda x, k: x[0]["log"].append(k)),
    set=(set, lambda x, k: x.add(len(x) * k)),
    deque=(collections.deque, lambda x, k: x.appendleft(k)),
    counter=(collections.Counter, lambda x, k: x.update([k])),
    default_dict=(lambda: collections.defaultdict(list), lambda x, k: x[k]),
    bytearray=(lambda: bytearray(1), through_an_alias),
    attribute=(lambda: State(None), rebind),
    new_attribute=(lambda: State(None), lambda x, k: setattr(x, "x", (x.x, k))),
    method=(lambda: State(None), lambda x, k: x.advance(k)),
    array_in_an_object=(lambda: State(np.arange(2)), lambda x, k: through_an_alias(x.x, k)),
    object_array=(lambda: np.array([[], None], object), lambda x, k: x[0].append(k)),
)


def shown(value):
    return repr(value)


@pytest.mark.parametrize(("make", "change"), CHANGES)
@sequential(or_refuses="victim")
def test_a_change_to_an_argument(run, make, change):
    value, task = make(), run.task(lambda victim, k: type(change(victim, k)))
    for k in (1, 2, 3):
        task(value, k)
    run.wait()
    return shown(value)


@pytest.mark.parametrize(("make", "change"), CHANGES)
@sequential(or_refuses="victim")
def test_a_change_to_a_closure_variable(run, make, change):
    victim = make()
    for k in (1, 2, 3):
        run.task(lambda k: type(change(victim, k)))(k)
    run.wait()
    return shown(victim)


class Changer:
    def change(self, change, k):
        change(VICTIM, k)


@pytest.mark.parametrize(("make", "change"), CHANGES)
@sequential(or_refuses="VICTIM")
def test_a_change_to_a_global_of_a_method(run, make, change):
    global VICTIM
    VICTIM = make()
    for k in (1, 2, 3):
        run.task(lambda changer, k: changer.change(change, k))(Changer(), k)
    run.wait()
    return shown(VICTIM)


@sequential(or_refuses="VICTIM")
def test_a_change_to_a_large_global_of_a_method(run):
    global VICTIM
    VICTIM = np.zeros(100_000)
    for k in (1, 2, 3):
        run.task(lambda changer, k: changer.change(through_an_alias, k))(Changer(), k)
    run.wait()
    return VICTIM[0]


@pytest.mark.parametrize(("make", "change"), CHANGES)
@sequential
def test_the_remedy_works(run, make, change):
    value = make()
    task = run.task(lambda victim, k: type(change(victim, k)), modes={"victim": sl.InOut})
    seen = [(task(value, k), run.task(shown)(value)) for k in (1, 2, 3)]
    run.wait()
    return seen, shown(value)


@pytest.mark.filterwarnings("ignore:Setting the shape")
@pytest.mark.parametrize("mode", [sl.In, sl.InOut], ids=str)
@sequential(or_refuses="victim")
def test_a_change_to_the_shape_of_an_array(run, mode):
    x = np.arange(4)
    run.task(lambda victim: reshape(victim, 1), modes={"victim": mode})(x)
    seen = run.task(np.shape)(x)
    run.wait()
    return seen, x.shape


def count(k):
    global COUNT
    COUNT = 2 * COUNT + k


@sequential
def test_plain_changes_to_variables_are_kept_in_order(run):
    global COUNT
    COUNT, calls, log, totals, state, memo = 0, 0, [], np.zeros(2), State(np.ones(2)), {}

    def remember(k, earlier=[]):  # noqa: B006
        earlier.append(k)
        return list(earlier)

    @run.task
    def change(k):
        nonlocal calls
        calls += 1
        count(k)
        log.append((calls, remember(k)))
        totals[k % 2] += totals.sum() + k
        state.advance(k)
        np.multiply(state.x, k + 1, out=state.x)
        memo.setdefault(k % 2, []).append(k)

    read, seen = run.task(lambda: repr((COUNT, calls, log, totals, state, memo))), []
    for k in range(4):
        change(k)
        seen.append(read())
    run.wait()
    return seen, COUNT, calls, log, totals, vars(state), memo


@pytest.mark.parametrize(
    "make",
    each(
        count=itertools.count,
        iterator=lambda: iter([1, 2, 3]),
        generator=lambda: (k * k for k in range(5)),
        zipped=lambda: zip("abc", range(3), strict=True),
    ),
)
@sequential
def test_an_iterator_is_advanced_in_order(run, make):
    source = make()
    return [run.task(next)(source), run.task(lambda: next(source))(), run.task(next)(source)]


@pytest.mark.parametrize(
    "make",
    each(
        rows=iter,
        generator=lambda x: (row for row in x),
        zipped=lambda x: zip(x, x, strict=True),
        mapped=lambda x: map(np.sum, x),
        elements=np.nditer,
    ),
)
@sequential
def test_an_iterator_over_an_array_is_ordered_by_its_bytes(run, make):
    x, take = np.zeros((2, 2)), run.task(lambda rows: np.sum(next(rows)))
    rows, fill = make(x), run.task(lambda x, k: x.fill(k), modes={"x": sl.Out})
    return [(fill(x, k), take(rows)) for k in (1, 2)]


@pytest.mark.parametrize(
    ("call", "words"),
    each(
        argument=(lambda s: sl.task(lambda state: state.x.fill(0))(s), "'state' (state.x)"),
        item=(lambda s: sl.task(lambda d: d["a"][0].x.fill(0))({"a": [s]}), "d['a'][0].x"),
        attribute=(lambda s: sl.task(rebind)(s, 1), "attribute 'count' of rebind() argument"),
        closure=(lambda s: sl.task(lambda: through_an_alias(s.x, 1))(), "closure variable `s.x`"),
    ),
)
def test_the_error_gives_the_way_to_the_data(anywhere, call, words):
    state = State(np.ones(2))
    with pytest.raises(sl.AccessError, match=r"sl\.InOut") as raised:
        call(state).result()
    assert words in str(raised.value)
    assert (state.x.tolist(), state.count) == ([1, 1], 0)


@sequential
def test_a_histogram_in_a_closure(run):
    counts = np.arange(3)
    for k in range(3):
        run.task(lambda k: np.add.at(counts, [0, k], counts.sum()))(k)
    return counts
