"""Python state that a body can change, in a form that can be compared and put back."""

import array
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np

Contents = tuple[Any, ...]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (list, dict, set, deque, bytearray, array.array)


class Place(NamedTuple):
    key: object  # the same for the same place, while it exists
    read: Callable[[], Contents]
    write: Callable[[Contents], None]
    is_random: bool = False

    def restore(self, contents: Contents) -> None:
        if not same_contents(self.read(), contents):
            self.write(contents)


def same_contents(first: Contents, second: Contents) -> bool:
    if len(first) != len(second):
        return False
    return all(map(operator.is_, first, second)) or all(
        a is b or (type(a) is type(b) and (type(a) in SCALARS or np.isscalar(a)) and a == b)
        for a, b in zip(first, second, strict=True)
    )


def container(target: Any) -> Place:
    def read() -> Contents:
        if isinstance(target, dict):
            items = list(target.items())
            return tuple(part for item in items for part in item)
        return (bytes(target),) if isinstance(target, bytearray | array.array) else tuple(target)

    def write(contents: Contents) -> None:
        if isinstance(target, bytearray):
            target[:] = contents[0]
        elif isinstance(target, array.array):
            target[:] = array.array(target.typecode, contents[0])
        elif isinstance(target, dict):
            target.clear()
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                target[key] = value
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(contents)

    return Place(id(target), read, write)


def variable(namespace: dict[str, Any], name: str) -> Place:
    def write(contents: Contents) -> None:
        if contents:
            namespace[name] = contents[0]
        else:
            namespace.pop(name, None)

    def read() -> Contents:
        with suppress(KeyError):
            return (namespace[name],)
        return ()

    return Place((id(namespace), name), read, write)


def class_attribute(kind: type, name: str) -> Place:
    def write(contents: Contents) -> None:
        type.__setattr__(kind, name, contents[0]) if contents else type.__delattr__(kind, name)

    return Place((id(kind), name), lambda: (vars(kind)[name],) if name in vars(kind) else (), write)


def slot(owner: object, descriptor: Any) -> Place:
    def read() -> Contents:
        with suppress(AttributeError, ValueError):  # it is unset
            return (descriptor.__get__(owner),)
        return ()

    def write(contents: Contents) -> None:
        descriptor.__set__(owner, contents[0]) if contents else descriptor.__delete__(owner)

    return Place((id(owner), descriptor.__name__), read, write)


def cell(target: CellType) -> Place:
    return slot(target, vars(CellType)["cell_contents"])


def generator(source: Any) -> Place | None:
    """The state of a source of random numbers, or None for any other object."""
    numpy_random = sys.modules.get("numpy.random")
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return _state(id(source), source.getstate, source.setstate)
    if numpy_random is None:
        return None
    if isinstance(source, numpy_random.RandomState):
        return _state(id(source), lambda: source.get_state(legacy=False), source.set_state)
    if isinstance(source, numpy_random.Generator):
        source = source.bit_generator
    if isinstance(source, numpy_random.BitGenerator):
        return _state(id(source), lambda: source.state, lambda to: setattr(source, "state", to))
    return None


def shared_generators() -> list[Place]:
    """Those behind the functions of `random` and `np.random`."""
    return [
        _state("random", random.getstate, random.setstate),
        _state("np.random", partial(np.random.get_state, legacy=False), np.random.set_state),
    ]


def _state(key: object, get: Callable[[], Any], put: Callable[[Any], None]) -> Place:
    return Place(key, lambda: (pickle.dumps(get()),), lambda to: put(pickle.loads(to[0])), True)
