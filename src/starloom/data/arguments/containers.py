"""Sets, deques, views of dicts, and subclasses of the built-in containers."""

import gc
import operator
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from starloom import _core
from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.objects import (
    attributes,
    changes_between,
    flat,
    paired,
    set_attributes,
)
from starloom.data.arguments.origins import is_own_class
from starloom.data.arguments.registry import register

_VIEWS = {"keys": type({}.keys()), "values": type({}.values()), "items": type({}.items())}


def _parts(base: Any, value: Any) -> tuple[Any, ...]:
    """The items, then each attribute's name and value, then how many attributes there are."""
    items = list(base.items(value) if issubclass(base, dict) else base.__iter__(value))
    if issubclass(base, dict):
        items = [part for pair in items for part in pair]
    named = attributes(value)
    return (*items, *flat(named), len(named))


def _split(parts: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    end = len(parts) - 1 - 2 * parts[-1]
    return parts[:end], paired(parts[end:-1])


def _immutable(base: Any) -> Rule:
    def rebuild(original: Any, parts: Sequence[Any]) -> Any:
        items, named = _split(parts)
        made = base.__new__(type(original), items)
        set_attributes(made, named)
        return made

    return Rule(Kind.CUSTOM, lambda value: _parts(base, value), rebuild, is_container=True)


def _mutable(base: Any) -> Rule:
    """Copies are filled by the base's methods, so a subclass's side effects don't happen twice."""

    def blank(original: Any) -> Any:
        made = base.__new__(type(original))
        if base is deque:
            deque.__init__(made, (), original.maxlen)
        elif base is set:
            _core.clone_set(made, original)
        elif base is defaultdict:
            made.default_factory = original.default_factory
        return made

    def assign(target: Any, parts: Sequence[Any]) -> None:
        items, named = _split(parts)
        set_attributes(target, named)
        if base is set and _are_same(target, items):
            return  # refilling it could change its order
        base.clear(target)
        if issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(target, key, value)
        else:
            (set.update if base is set else base.extend)(target, items)

    return Rule(
        Kind.CUSTOM,
        lambda value: _parts(base, value),
        blank=blank,
        assign=assign,
        is_mutable=True,
        is_container=True,
        is_unchanged=_set_is_unchanged if base is set else None,
    )


def _are_same(members: set[Any], items: Sequence[Any]) -> bool:
    return len(members) == len(items) and all(map(operator.is_, set.__iter__(members), items))


def _set_is_unchanged(copy: set[Any], parts: Sequence[Any]) -> bool:
    """A copy may list its members in another order."""
    items, named = _split(parts)
    return set.__eq__(copy, set(items)) and not changes_between(type(copy), named, attributes(copy))


def _referent(reference: weakref.ref[Any]) -> list[object]:
    """Only the program's objects count, since a library's weak references lead to its internals."""
    value = reference() if type(reference) is weakref.ref else None
    return [value] if is_own_class(type(value)) else []


def _weak_members(container: Any) -> list[object]:
    """The members that hold data. They pass by reference, since the container has no copies."""
    is_mapping = not isinstance(container, weakref.WeakSet)
    members = [*container, *(container.values() if is_mapping else ())]
    return [each for each in members if isinstance(each, np.ndarray) or is_own_class(type(each))]


def _mapping_behind(view: object) -> list[object]:
    return [each for each in gc.get_referents(view) if not isinstance(each, type)][:1]


def _view_of(original: Any, parts: Sequence[Any]) -> Any:
    if isinstance(original, MappingProxyType):
        return MappingProxyType(parts[0])
    name = next(name for name, kind in _VIEWS.items() if isinstance(original, kind))
    return getattr(parts[0], name)()


for _base in (tuple, frozenset):
    register(_base, _immutable(_base))
for _holder in (list, dict, set, deque, OrderedDict, defaultdict):
    register(_holder, _mutable(_holder))
_view: Any
for _view in (*_VIEWS.values(), MappingProxyType):
    register(_view, Rule(Kind.CUSTOM, _mapping_behind, _view_of, is_container=True))
register(weakref.ref, Rule(Kind.CUSTOM, _referent, lambda _, parts: weakref.ref(parts[0])))
for _weak in (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
    register(_weak, Rule(Kind.CUSTOM, _weak_members, by_reference=True))
