"""Turns a state into JSON and back. Reading it runs no code that the file names.

None, booleans, text and ordinary numbers stand for themselves. Any other value is a list that
starts with the name of its kind.
"""

import collections
import dataclasses
import enum
import math
import random
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from starloom import _core
from starloom.errors import CheckpointError

MOST_LEVELS = 100
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {each.__name__: each for each in (dict, collections.OrderedDict)}
_OF_NUMPY = (
    "Generator",
    "RandomState",
    "SeedSequence",
    "PCG64",
    "PCG64DXSM",
    "MT19937",
    "Philox",
    "SFC64",
)

Tree = Any


class Encoder:
    """`store` gives the tree for any kind of array, and None for what is no array.

    `settle` waits until no task is changing an object. With True, its parts count too.
    """

    def __init__(
        self, store: Callable[[Any, str], Tree], settle: Callable[[object, bool], None]
    ) -> None:
        self._store, self._settle = store, settle
        self._seen: dict[int, tuple[int, object]] = {}  # the object keeps its id from being reused

    def encode(self, value: Any, where: str = "state", level: int = 0) -> Tree:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**53 else ["int", hex(value)]
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind is _core.Future:
            return self.encode(value.result(), where, level)
        if tree := _constant(value, where):
            return tree
        if level >= MOST_LEVELS:
            raise ValueError(f"{where[:200]} holds itself, or is over {MOST_LEVELS} levels deep")
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        tree = self._store(value, where) or self._compound(value, where, level + 1)
        self._seen[id(value)] = len(self._seen), value
        return tree

    def _compound(self, value: Any, where: str, level: int) -> Tree:
        def encoded(parts: Iterable[tuple[str, object]]) -> list[Tree]:
            return [self.encode(part, where + step, level) for step, part in parts]

        kind: Any = type(value)
        self._settle(value, kind is random.Random or kind.__name__ in _OF_NUMPY)
        if kind in _COLLECTIONS.values():
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [kind.__name__, *encoded((f"[{at}]", each) for at, each in enumerate(items))]
        if kind in _MAPPINGS.values():
            pairs = ((f"[{key!r}]", part) for key in value for part in (key, value[key]))
            return [kind.__name__, *encoded(pairs)]
        if dataclasses.is_dataclass(kind) or (
            isinstance(value, tuple) and hasattr(kind, "_fields")
        ):
            names = getattr(kind, "_fields", None) or [f.name for f in dataclasses.fields(kind)]
            names = [*names, *getattr(value, "__dict__", ())]
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
            parts = encoded((f".{name}", part) for name, part in fields.items())
            return ["object", _name_of(kind, where), [*fields], *parts]
        if (parts_of_generator := _generator_parts(value)) is None:
            raise TypeError(
                f"a checkpoint can't hold {where}, which is a {kind.__name__}. It takes arrays, "
                "numbers, text and random generators, in dicts, lists, tuples, sets and dataclasses"
            )
        name, *states = parts_of_generator
        return [name, *encoded(("", state) for state in states)]


def _constant(value: Any, where: str) -> Tree:
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind not in "OV":
        return ["scalar", (array := np.asarray(value)).dtype.str, array.tobytes().hex()]
    if isinstance(value, enum.Enum):
        return ["enum", _name_of(kind, where), value.name]
    if kind is complex:
        return ["complex", repr(value.real), repr(value.imag)]
    if isinstance(value, Path):
        return ["path", str(value)]
    return ["bytes", value.hex()] if kind is bytes else None


def _generator_parts(value: Any) -> tuple[Any, ...] | None:
    """Its kind, and what makes it again. Those of `starloom.numpy` draw sl.Arrays."""
    kind, name = type(value), type(value).__name__
    if kind is random.Random:
        return name, value.getstate()
    if name not in _OF_NUMPY or kind != getattr(np.random, name):
        return None
    name = name if kind is getattr(np.random, name) else f"lazy {name}"
    if isinstance(value, np.random.Generator):
        return name, value.bit_generator
    if isinstance(value, np.random.RandomState):
        return name, value._bit_generator, value.get_state(legacy=False)
    if isinstance(value, np.random.SeedSequence):  # it says what `spawn` gives next
        return name, value.state
    seeds = value.seed_seq
    return name, seeds if isinstance(seeds, np.random.SeedSequence) else None, value.state


def _name_of(kind: type, where: str) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _class_named(name) is not kind:
        raise TypeError(f"{where} could not be loaded again: define {kind.__name__} in a module")
    return name


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


class Decoder:
    """`load` gives the array for a tree that the encoder's `store` gave."""

    def __init__(self, load: Callable[..., Any]) -> None:
        self._load = load
        self._seen: list[Any] = []

    def decode(self, tree: Tree) -> Any:
        match tree:
            case ["int", digits]:
                return int(digits, 16)
            case ["float", digits]:
                return float(digits)
            case ["complex", real, imaginary]:
                return complex(float(real), float(imaginary))
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["path", path]:
                return Path(path)
            case ["scalar", dtype, digits]:
                return np.frombuffer(bytes.fromhex(digits), dtype)[0]
            case ["enum", name, member]:
                return _require_class(name, lambda kind: issubclass(kind, enum.Enum))[member]
            case ["same", number]:
                return self._seen[number]
            case [kind, *parts]:
                value = self._compound(kind, parts)
                self._seen.append(value)
                return value
        return tree

    def _compound(self, kind: str, trees: list[Tree]) -> Any:
        if kind in ("array", "data", "tiled"):
            return self._load(kind, *trees)
        if kind == "object":
            name, names, *trees = trees
            return _object(name, dict(zip(names, map(self.decode, trees), strict=True)))
        parts = [*map(self.decode, trees)]
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](parts)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](zip(parts[::2], parts[1::2], strict=True))
        return _generator(kind, *parts)


def _require_class(name: str, suits: Callable[[type], bool]) -> Any:
    if not ((kind := _class_named(name)) and suits(kind)):
        raise CheckpointError(f"the checkpoint holds a {name}; import or define it before loading")
    return kind


def _object(name: str, fields: dict[str, Any]) -> Any:
    """A field that the class has gained since gets its default."""
    kind = _require_class(name, lambda k: dataclasses.is_dataclass(k) or hasattr(k, "_fields"))
    if issubclass(kind, tuple):
        named: Any = kind
        fields, names = named._field_defaults | fields, named._fields
    else:
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        for field in dataclasses.fields(kind):
            if field.name not in fields and callable(field.default_factory):
                fields[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                fields.setdefault(field.name, field.default)
    if missing := [each for each in names if each not in fields]:
        raise CheckpointError(f"the checkpoint's {name} has no `{missing[0]}`; give that a default")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[each] for each in names])
    made = object.__new__(kind)
    for key, value in fields.items():
        object.__setattr__(made, key, value)
    return made


def _generator(kind: str, first: Any, state: Any = None) -> Any:
    made: Any
    if kind == "Random":
        (made := random.Random()).setstate(first)
        return made
    if (name := kind.removeprefix("lazy ")) not in _OF_NUMPY:
        raise CheckpointError(f"the checkpoint holds a value of the unknown kind {kind!r}")
    make = getattr(np.random if name == kind else import_module("starloom.numpy").random, name)
    made = make(**first) if name == "SeedSequence" else make(first)
    if name == "RandomState":
        made.set_state(state)
    elif state:
        made.state = state
    return made
