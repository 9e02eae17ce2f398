"""What arrives in a body is what was passed."""

import collections
import types
import typing

import numpy as np
import pytest
from data.sequential import are_ordered, each, interleave, sequential, step

import starloom as sl


class WithUnit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class Forgetful(np.ndarray):
    """Its views lack its attributes."""


def tagged(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


ARRAYS = each(
    with_unit=lambda x: tagged(x.view(WithUnit), unit="m"),
    forgetful=lambda x: tagged(x.view(Forgetful), unit="m"),
    masked=lambda x: np.ma.array(x, mask=[[0, 1], [0, 0]], fill_value=7, hard_mask=True),
    masked_subclass=lambda x: np.ma.array(tagged(x.view(WithUnit), unit="m"), mask=True),
    unmasked=np.ma.array,
    records=lambda x: x.view(np.recarray),
    matrix=lambda x: x.view(np.matrix),
)


@pytest.mark.parametrize("make", ARRAYS)
@sequential
def test_a_subclass_of_ndarray_is_ordered(run, make):
    x = np.arange(4).reshape(2, 2)
    return interleave(run, x[1], make(x), np.asarray)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("mode", [sl.In, sl.InOut], ids=str)
@pytest.mark.parametrize("make", ARRAYS)
@sequential
def test_a_subclass_of_ndarray_arrives_whole(run, make, mode):
    def look(x):
        named = [getattr(x, name, None) for name in ("unit", "fill_value", "hardmask", "mask")]
        return type(x), repr(x), repr(x * x), repr(x.sum()), named

    return run.task(look, modes={"x": mode})(make(np.arange(4).reshape(2, 2)))


@sequential
def test_an_attribute_of_an_array_is_as_at_the_call_and_ordered(run):
    x, errors = np.zeros(2).view(Forgetful), np.arange(2)
    x.errors, unit = errors, run.task(lambda x: x.unit)
    units = [unit(x) for x.unit in "ms"]
    return units, interleave(run, errors, x, lambda x: x.errors)


@sequential
def test_a_mask_that_tasks_make_and_change(run):
    x, seen = np.ma.array([1, 2, 4, 8]), []

    @run.task
    def hide(x: sl.InOut, i):
        x[i] = np.ma.masked

    for i in range(3):
        hide(x, i)
        seen.append(run.task(np.ma.sum)(x))
    return seen, x


@sequential
def test_a_mask_is_ordered_as_an_array(run):
    x, seen = np.ma.array([1, 2, 4], mask=False), []
    for i in range(2):
        run.task(lambda mask, i: mask.put(i, True), modes={"mask": sl.InOut})(x.mask, i)
        seen.append(run.task(np.ma.sum)(x))
    return seen


@sequential
def test_a_returned_masked_view_keeps_its_mask(run):
    return run.task(lambda x: x[1:])(np.ma.array([1, 2, 4], mask=[0, 1, 0]))


def test_tiles_of_masked_arrays_and_maps_are_independent(tmp_path):
    masked = np.ma.array(np.zeros(4), mask=[0, 1, 0, 1], fill_value=3)
    for x in (masked, np.memmap(tmp_path / "x", float, "w+", shape=4)):
        assert not are_ordered(x[:2], x[2:])
        assert are_ordered(x[:3], x[2:])


@sequential
def test_a_memory_map(run, tmp_path):
    x = np.memmap(tmp_path / type(run).__name__, int, "w+", shape=4, offset=8)
    look = run.task(lambda x: (x.flush(), type(x), x.offset, x.mode, x.filename.parent))
    return interleave(run, np.asarray(x), x[1:], np.asarray), look(x)


@sequential
def test_a_record_is_a_view(run):
    particles = np.zeros(3, [("position", int, 2), ("mass", int)])
    seen = interleave(run, particles["position"], particles[1], lambda one: one["position"])
    record = particles.view(np.recarray)[2]
    return seen, run.task(lambda one: (type(one), one.position.tolist()))(record)


def test_records_are_independent():
    particles = np.zeros(2, [("position", int, 2), ("mass", int)])
    assert not are_ordered(particles[0], particles[1])


@pytest.mark.parametrize("dtype", [object, [("tile", object)]], ids=["plain", "structured"])
@sequential
def test_an_object_array_of_views(run, dtype):
    x, tiles = np.arange(4), np.empty(2, dtype)

    def field(tiles):
        return tiles["tile"] if tiles.dtype.names else tiles

    field(tiles)[0], field(tiles)[1] = x[:2], x[2:]
    return interleave(run, x, tiles, lambda tiles: field(tiles)[1])


@sequential
def test_an_object_array_that_tasks_fill(run):
    tiles = np.empty(2, object)

    @run.task
    def make(slot: sl.Out, k):
        slot[0] = np.arange(2) + k

    for k in range(2):
        make(tiles[k : k + 1], k)
    run.task(lambda tiles: step(tiles[1]), modes={"tiles": sl.InOut})(tiles)
    return run.task(lambda tiles: tiles.sum())(tiles)


@pytest.mark.parametrize("dtype", ["U3", "S3", "T", "M8[D]", ">i4", "?"])
@sequential
def test_other_element_types(run, dtype):
    x = np.arange(3).astype(dtype)
    roll = run.task(lambda x: np.copyto(x, np.roll(x, 1)), modes={"x": sl.InOut})
    return [(roll(x), run.task(np.copy)(x[1:])) for _ in range(2)]


class Pair(typing.NamedTuple):
    x: object
    other: int = 1


class Point(tuple):
    def __new__(cls, x, y):
        return tagged(super().__new__(cls, (x, y)), unit="m")


class Stack(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


class Options(dict):
    __getattr__ = dict.__getitem__


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key * 2, value)


def reordered(x):
    made = collections.OrderedDict([(0, x), (1, 2)])
    made.move_to_end(0)
    return made


CONTAINERS = each(
    named_tuple=Pair,
    tuple_subclass=lambda x: Point(x, 2),
    list_subclass=lambda x: Stack("stack", [x]),
    dict_with_getattr=lambda x: Options({0: x}),
    dict_with_setitem=lambda x: Doubling({0: x, 1: 2}),
    ordered=reordered,
    default=lambda x: collections.defaultdict(list, {0: x}),
    counter=lambda x: collections.Counter({0: x}),
    deque=lambda x: collections.deque([x], 3),
    chain=lambda x: collections.ChainMap({}, {0: x}),
    user_dict=lambda x: collections.UserDict({0: x}),
    user_list=lambda x: collections.UserList([x]),
    proxy=lambda x: types.MappingProxyType({0: x}),
    numpy_result=lambda x: type(np.linalg.eigh(np.eye(1)))(x, 1),
)


@pytest.mark.parametrize("make", CONTAINERS)
@sequential
def test_a_container_is_ordered_and_arrives_whole(run, make):
    x = np.arange(3)
    look = run.task(lambda x: (type(x), repr(x), repr(getattr(x, "__dict__", None))))
    return look(make(x)), interleave(run, x, make(x), lambda container: container[0])


@pytest.mark.parametrize("make", [dict, collections.OrderedDict])
@sequential
def test_views_of_a_dict(run, make):
    x = np.arange(3)
    values, items = make(x=x).values(), make(x=x).items()
    return (
        interleave(run, x, values, lambda values: next(iter(values))),
        interleave(run, x, items, lambda items: dict(items)["x"]),
    )


@sequential
def test_a_set_keeps_its_order(run):
    numbers = set(range(0, 2000, 7))
    for number in range(0, 1900, 7):
        numbers.remove(number)
    return run.task(list)(numbers)


@sequential
def test_overlapping_views_of_an_object_array(run):
    x = np.arange(5).astype(object)
    run.task(lambda a, b: np.copyto(b, a), modes={"b": sl.Out})(x[1:], x[:-1])
    return x
