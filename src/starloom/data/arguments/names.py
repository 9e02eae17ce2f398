"""Names a node of a description by the way that leads to it."""

import reprlib
from collections.abc import Sequence
from itertools import pairwise
from types import CellType
from typing import Any, Self

from starloom.data.arguments.kinds import Entry, Kind
from starloom.data.arguments.objects import slots_of
from starloom.data.arguments.origins import is_own_class

_MOST_STEPS = 12


class Name(str):
    """Such as "step() argument 'state' (state.h)", or "step()'s global `table`"."""

    role: str  # "argument", "global", and so on
    path: str  # an expression
    is_in_cache: bool  # of a library's object

    @classmethod
    def make(cls, text: str, role: str, path: str, is_in_cache: bool) -> Self:
        name = cls(text)
        name.role, name.path, name.is_in_cache = role, path, is_in_cache
        return name


def name_of(label: str | None, trail: Sequence[tuple[Any, ...]]) -> Name:
    """`trail` goes from the node up to its root, whose parameter has this label."""
    entries = [Entry(*fields) for fields in reversed(trail)]
    label = label or "a result"
    task, _, parameter = label.partition(" argument ")
    role = "argument" if parameter else "body"
    start = parameter.strip("'") if parameter[:1] in ("'", "") else f"args[{parameter}]"
    steps: list[str] = []
    is_in_cache = False
    for outer, inner in pairwise(entries):
        if inner.kind == Kind.VARIABLE and outer.kind == Kind.FUNCTION:
            role = "closure variable" if isinstance(inner.object, CellType) else "global"
            start, steps = inner.detail, []
        elif outer.kind == Kind.FUNCTION:
            role = "default" if inner.part >= 0 else "callable"
            start, steps = outer.object.__name__, []
        else:
            steps.append(step := _step(outer, inner))
            is_library = outer.kind >= Kind.INSTANCE and not is_own_class(type(outer.object))
            is_in_cache |= is_library and outer.kind <= Kind.CUSTOM and "cache" in step
    steps = [step for step in steps if step]
    if len(steps) > _MOST_STEPS:
        steps[_MOST_STEPS // 2 : -_MOST_STEPS // 2] = ["..."]
    path = start + "".join(steps)
    if role == "argument":
        text = f"{label} ({path})" if steps else label
    elif role == "body":
        text = f"what {label} is bound to" + (f" ({path.lstrip('.')})" if steps else "")
        text = text if label.endswith("()") and entries[0].kind == Kind.CUSTOM else label
    else:
        text = f"{task}'s {role} `{path}`"
    return Name.make(text, role, path, is_in_cache)


def _step(outer: Entry, inner: Entry) -> str:
    at, parts = inner.part, outer.parts or ()
    if inner.kind == Kind.VARIABLE:
        return f".{inner.detail}"
    if at < 0 or outer.kind < Kind.TUPLE or outer.kind == Kind.VARIABLE:
        return ""
    if isinstance(outer.object, dict):
        return f"[{reprlib.repr(parts[at - 1])}]" if at % 2 else ".keys()"
    if isinstance(outer.object, list | tuple) and at < len(outer.object):
        return f"[{at}]"
    slots = slots_of(type(outer.object)) if outer.kind == Kind.INSTANCE else []
    if at < len(slots):
        return f".{slots[at].__name__}"
    # Attributes follow their names.
    is_named = at > 0 and isinstance(key := parts[at - 1], str) and key.isidentifier()
    return f".{parts[at - 1]}" if is_named else ""
