"""Places in which random programs hide their arrays, and tasks that move them about."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import numpy as np

import starloom as sl


@dataclasses.dataclass(eq=False)
class Box:
    x: object
    count: int = 0

    def get(self):
        return self.x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


Pair = collections.namedtuple("Pair", "x other")


class Tagged(np.ndarray):
    pass


def _ring(x):
    made = SimpleNamespace(x=x)
    made.all = [made]
    return made


def _attribute_of_an_array(x):
    made = np.zeros(1).view(Tagged)
    made.x = x
    return made


def _object_array(x):
    made = np.empty(1, object)
    made[0] = x
    return made


def _identity(x):
    return x


ON_DEVICES = [
    *(Box, Frozen, _ring, lambda x: Pair(x, 1), lambda x: [x], lambda x: (x, "y")),
    *(lambda x: {0: x}, lambda x: collections.OrderedDict({0: x})),
    *(lambda x: collections.deque([x]), lambda x: functools.partial(_identity, x)),
]
ON_CPUS = [_attribute_of_an_array, lambda x: Box(x).get]
FOR_ARRAYS = [memoryview, np.ma.array, lambda x: x.view(Tagged)]
FOR_READERS = [lambda x: lambda: x, lambda x: lambda x=x: x]
FOR_REDUCTIONS = [Frozen, lambda x: [x], lambda x: {0: x}, lambda x: Pair(x, None)]


def hide(rng, x, places):
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        x = rng.choice(places)(x)
    return x


def disguise(rng, array):
    """As something that can't hold a future."""
    return rng.choice([*FOR_ARRAYS, _object_array])(array)


def find(holder):
    while True:
        if hasattr(holder, "x"):
            holder = holder.x
        elif callable(holder):
            holder = holder()
        elif isinstance(holder, list | tuple | dict | collections.deque):
            holder = holder[0]
        elif isinstance(holder, np.ndarray | memoryview):
            holder = np.asarray(holder)
            if holder.dtype != object:
                return holder
            holder = holder[0]
        else:
            return holder  # a device's array


def swap(a: sl.InOut, b: sl.InOut):
    a.x, b.x = b.x, a.x
    a.count += 1


def renew(box: sl.InOut):
    box.x = find(box).copy()
    box.count *= 2


def store(box: sl.InOut, x: sl.InOut):
    box.x = x


def wrap(box: sl.InOut):
    box.x = Frozen(find(box))
