"""Arrays and plain values inside objects."""

import abc
import copy
import dataclasses
import functools
import typing
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from data.sequential import are_ordered, each, interleave, sequential, step
from support import run_python

import starloom as sl


@dataclasses.dataclass
class Fields:
    x: object
    dt: float = 0.5


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


class Slots:
    __slots__ = ("never_set", "x")

    def __init__(self, x):
        self.x = x


class SlotsAndDict(Slots):
    def __init__(self, x):
        self.x, self.other = x, 1


class Private:
    __slots__ = ("__x",)

    def __init__(self, x):
        self.__x = x

    @property
    def x(self):
        return self.__x


class Delegating:
    def __init__(self, x):
        self._inner = Plain(x)

    def __getattr__(self, name):
        return getattr(self._inner, name)


class Uncopyable(Plain):
    def __reduce_ex__(self, protocol):
        raise TypeError("no copies")

    def __eq__(self, other):
        raise TypeError("no comparisons")

    __bool__ = __len__ = __iter__ = __eq__


class WithFinalizer(Plain):
    def __del__(self):
        self.x = None


class HashedByValue(Plain):
    def __hash__(self):
        return 1


T = typing.TypeVar("T")


class Generic(Plain, typing.Generic[T], abc.ABC):
    pass


class Quantity(float):
    def __new__(cls, x):
        made = super().__new__(cls, 1.5)
        made.x = x
        return made


class AttributeDict(dict):
    def __init__(self, x):
        self.__dict__ = self
        self.x = x


def cyclic(x):
    a, b = Plain(x), Plain(None)
    a.other, b.other, b.all = b, a, [a, b, (a, b)]
    return a


HOLDERS = each(
    **{
        kind.__name__: kind
        for kind in (
            *(Fields, Frozen, FrozenSlots, Plain, Slots, SlotsAndDict, Private, Delegating),
            *(Uncopyable, WithFinalizer, HashedByValue, Generic, Quantity),
            *(AttributeDict, cyclic),
        )
    },
    namespace=lambda x: SimpleNamespace(x=x),
)


@pytest.mark.parametrize("make", HOLDERS)
@sequential
def test_an_attribute_is_ordered_by_its_bytes(run, make):
    x = np.arange(6)
    return interleave(run, x[:4], make(x[2:]), lambda holder: holder.x)


@pytest.mark.parametrize("make", HOLDERS)
def test_objects_with_separate_tiles_are_independent(make):
    x = np.zeros((4, 4))
    assert not are_ordered(make(x[:, :2]), make(x[:, 2:]))
    assert are_ordered(make(x[:, :3]), make(x[:, 2:]))


def test_readers_of_one_object_are_independent():
    fields = Fields(np.zeros(2))
    assert not are_ordered(fields, fields, sl.In, sl.In)
    assert are_ordered(fields, fields, sl.In, sl.InOut)


@pytest.mark.parametrize("make", [Fields, Plain, Slots, SlotsAndDict, AttributeDict, cyclic])
@sequential
def test_plain_values_are_those_at_the_call(run, make):
    holder, seen = make({"rates": [0]}), []
    read = run.task(lambda holder: repr(holder.x))
    for k in range(3):
        holder.x["rates"].append(k)
        seen.append(read(holder))
        holder.x = {"rates": [k], k: {k}}
        seen.append(read(holder))
    return seen


@sequential
def test_a_heat_solver_with_its_fields_in_a_dataclass(run):
    @dataclasses.dataclass
    class Heat:
        u: np.ndarray
        new: np.ndarray
        time: float = 0.0

        @run.task
        def advance(self: sl.InOut, dt):
            self.new[1:-1] = self.u[1:-1] + dt * np.diff(self.u, 2)
            self.u, self.new = self.new, self.u
            self.time += dt

        @run.task
        def report(self):
            return self.time, self.u.copy()

    heat, reports = Heat(np.arange(8.0) ** 3, np.zeros(8)), []
    for k in range(5):
        heat.advance(0.1 * k)
        reports.append(heat.report())
    return reports, vars(heat)


@sequential
def test_a_cycle_arrives_as_a_cycle(run):
    ring = [np.ones(2)]
    ring.append({"ring": ring, "tuple": (ring, ring[0])})

    @run.task
    def look(ring, a):
        inner = ring[1]
        return (
            [inner["ring"] is ring, inner["tuple"][0] is ring, inner["tuple"][1] is ring[0]],
            [a.other.other is a, a.other.all[0] is a, a.other.all[2][1] is a.other],
        )

    return look(ring, cyclic(ring[0]))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    each(
        objects=(Plain, lambda outer: outer.x),
        lists=(lambda x: [x], lambda outer: outer[0]),
        tuples=(lambda x: (x, 1), lambda outer: outer[0]),
    ),
)
@sequential
def test_depth_has_no_limit(run, wrap, unwrap):
    x, depth = np.arange(3), 5000

    def bottom(chain):
        for _ in range(depth):
            chain = unwrap(chain)
        return chain

    return interleave(run, x, functools.reduce(lambda x, _: wrap(x), range(depth), x), bottom)


@sequential
def test_an_object_with_exponentially_many_paths(run):
    x = np.arange(3)
    shared = functools.reduce(lambda x, _: [x, x], range(60), x)
    return interleave(
        run, x, shared, lambda top: functools.reduce(lambda x, _: x[1], range(60), top)
    )


@pytest.mark.parametrize("make", [np.array, list, Plain, Slots, Frozen, bytearray, set, tuple])
@pytest.mark.parametrize("modes", [(sl.In, sl.In), (sl.In, sl.InOut), (sl.Out, sl.In)], ids=str)
@sequential
def test_one_object_passed_twice_is_one_object(run, make, modes):
    x = make([1, 2])
    same = run.task(
        lambda a, b, c: (a is b, c["x"] is a), modes=dict(zip("ab", modes, strict=True))
    )
    return same(x, x, {"x": x})


@sequential
def test_a_write_shows_through_another_argument(run):
    @run.task
    def shift(source, target: sl.InOut):
        target.x[0] += 5
        target.dt = 7
        return source[0].x[0], source[0].dt

    fields = Fields(np.arange(2))
    return shift([fields], fields)


MISSING, DEFAULTS = object(), Fields(1)


class Marker:
    pass


NOTHING = Marker()


@sequential
def test_sentinels_keep_their_identity(run):
    which = run.task(lambda x=MISSING: (x is MISSING, x is NOTHING, x is DEFAULTS))
    return which(), which(NOTHING), which(DEFAULTS), which(Fields(1))


@sequential
def test_objects_as_keys_are_found(run):
    a, b, c = Plain(np.ones(1)), Frozen("b"), Frozen((1, Frozen(2)))
    look = run.task(lambda table, members, *keys: [(table[k], k in members) for k in keys])
    return look({a: 1, b: 2, c: 3}, {a, c}, a, b, c)


class Vertex:
    def __init__(self, name):
        self.name, self.neighbours, self.weights = name, set(), {}

    def __hash__(self):
        return hash(self.name)

    def __eq__(self, other):
        return self.name == other.name


@sequential
def test_a_graph_whose_vertices_hash_by_value(run):
    a, b = Vertex("a"), Vertex("b")
    for one, other in ((a, b), (b, a)):
        one.neighbours.add(other)
        one.weights[other] = 2
    look = run.task(lambda a: [(a in b.neighbours, b.weights[a]) for b in a.neighbours])
    return look(a)


@sequential
def test_a_cached_property_may_be_filled_by_a_reader(run):
    class Mesh(Plain):
        @functools.cached_property
        def volume(self):
            return self.x.sum()

    mesh, volume = Mesh(np.arange(4)), run.task(lambda mesh: mesh.volume)
    return volume(mesh), volume(mesh)


@sequential
def test_a_body_may_copy_and_replace_its_argument(run):
    @run.task
    def vary(fields):
        deep = copy.deepcopy(fields)
        deep.x += 1
        return deep.x, dataclasses.replace(fields, dt=2).dt, dataclasses.asdict(fields)

    return vary(Fields(np.arange(2)))


@sequential
def test_a_weak_reference_to_a_parent(run):
    x = np.arange(3)
    parent, child = Plain(x), Plain(None)
    child.parent = weakref.ref(parent)
    computed = interleave(run, x, child, lambda child: child.parent().x)
    run.wait()
    return computed


@sequential
def test_an_array_in_a_class_attribute(run):
    class Model:
        table = np.arange(3)

        def lookup(self):
            return self.table.sum()

    lookup, seen = run.task(lambda model: model.lookup()), []
    for k in range(3):
        run.task(step)(Model.table, k)
        seen.append(lookup(Model()))
    return seen


@sequential
def test_a_list_of_numbers_may_be_refilled(run):
    values, total, seen = [], run.task(sum), []
    for k in range(4):
        values[:] = range(k * 1000)
        seen.append(total(values))
    return seen


@sequential
def test_a_key_of_a_weak_dict_is_found(run):
    key = Plain(1)
    return run.task(lambda table, key: table.get(key))(weakref.WeakKeyDictionary({key: 2}), key)


def test_a_registered_type_is_not_replaced_by_the_built_in_rule():
    run_python("""
        import collections
        sl.register_type(collections.deque, lambda items: [])
        items = collections.deque()
        with sl.Runtime(1, 0, 0):
            assert sl.task(lambda items: id(items))(items).result() == id(items)
    """)
