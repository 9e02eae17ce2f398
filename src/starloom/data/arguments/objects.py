"""Reads, sets and compares the attributes of ordinary objects, without running their code."""

import functools
import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.arguments.origins import HEAP_TYPE, is_own_class

_POINTER_BYTES = 8


def _own_slots(kind: type) -> list[Any]:
    members = vars(kind).values() if "__slots__" in vars(kind) else ()
    return [m for m in members if type(m) is MemberDescriptorType and m.__objclass__ is kind]


def slots_of(kind: type) -> list[Any]:
    return [slot for base in kind.__mro__ for slot in _own_slots(base)]


def has_hidden_state(kind: type) -> bool:
    """Whether compiled code keeps something in its instances, besides their attributes."""
    for base in kind.__mro__:
        if base in (object, SimpleNamespace) or base.__base__ is None:
            continue
        added = base.__basicsize__ - base.__base__.__basicsize__
        if (
            not base.__flags__ & HEAP_TYPE
            or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
            or added > _POINTER_BYTES * (len(_own_slots(base)) + 2)
        ):
            return True
    return False


def attributes(value: object) -> dict[str, Any]:
    """Those in its slots and in its `__dict__`."""
    found = {}
    for slot in slots_of(type(value)):
        with suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def set_attributes(value: object, new: dict[str, Any]) -> None:
    rest = dict(new)
    for slot in slots_of(type(value)):
        if slot.__name__ in rest:
            slot.__set__(value, rest.pop(slot.__name__))
    with suppress(AttributeError):
        own = object.__getattribute__(value, "__dict__")
        own.clear()
        own.update(rest)


def flat(pairs: Any) -> Iterator[Any]:
    """A mapping as parts: each key, followed by its value. `paired` undoes it."""
    for pair in list(pairs.items()):
        yield from pair


def visible_parts(value: object) -> list[object]:
    """For an object that can't be copied: its attributes, and arrays that compiled code keeps."""
    named = attributes(value)
    shown = set(map(id, named.values()))
    kept = [each for each in gc.get_referents(value) if id(each) not in shown]
    kept += [item for each in kept if type(each) is tuple for item in each]
    return [*flat(named), "_", tuple(each for each in kept if isinstance(each, np.ndarray)) or None]


def copy_of(value: object) -> object:
    made = object.__new__(type(value))
    set_attributes(made, attributes(value))
    return made


def paired(parts: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def attributes_in(kind: type, parts: Sequence[Any]) -> dict[str, Any]:
    """An instance's attributes from its parts, which are its slots and then its flat `__dict__`."""
    slots = slots_of(kind)
    named = zip((slot.__name__ for slot in slots), parts, strict=False)
    return {k: v for k, v in named if v is not _core.UNSET} | paired(parts[len(slots) :])


def changes_between(kind: type, before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The attributes that differ, except those that only keep a computed value for later."""
    is_library = not is_own_class(kind)

    def is_cache(name: str) -> bool:
        if isinstance(getattr(kind, name, None), functools.cached_property):
            return name not in before
        was_empty = isinstance(before.get(name), bool | None)
        return is_library and ("cache" in name or (name[:1] == "_" and was_empty))

    missing = object()
    return [
        name
        for name in {**before, **after}
        if not _is_same(before.get(name, missing), after.get(name, missing))
        and not is_cache(str(name))
    ]


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)
