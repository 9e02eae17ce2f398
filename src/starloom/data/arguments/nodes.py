"""A call's description as Python reads it: one node for each thing that the call can reach."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import CellType
from typing import Any

from starloom import _core
from starloom.data.arguments.kinds import Kind
from starloom.data.arguments.objects import slots_of
from starloom.data.arguments.origins import is_own_class
from starloom.data.modes import Reduction

_MOST_STEPS = 12


class Name(str):
    """Such as "step() argument 'state' (state.h)", or "step()'s global `table`"."""

    role: str  # "argument", "global", and so on
    path: str  # an expression
    is_in_cache: bool  # the path leads through a cache in a library's object


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """The extension makes these in `Description::to_python`, with the fields in this order."""

    kind: int  # a `Kind`
    object: Any
    given: Any  # what the body gets in its place, if the task has started
    parts: tuple[Any, ...] | None  # what it held at the call
    detail: Any  # a holder's rule, a function's analysis, a variable's name, a generator's state
    holder: _core.Holder | None  # reads and restores the parts of `given`, if they can be assigned
    parent: "Node | None"  # the first node that led to it
    part: int  # which of the parent's parts it is
    label: str | None  # with no parent, that of its parameter
    is_written: bool
    is_out: bool
    reduction: Reduction | None
    is_argument: bool  # a parameter leads to it, and not only a closure or a global
    is_direct: bool  # a parameter leads to it through nothing but lists, tuples and dicts
    is_declared: bool  # the user gave it a writing mode
    stays_on_host: bool
    is_fixed: bool  # its parts are written, but it must itself stay as it is

    def trail(self) -> Iterator["Node"]:
        """This node, its parent, and so on up to a parameter or a body."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    @property
    def name(self) -> Name:
        return _name_of([*self.trail()][::-1])


def _name_of(nodes: list[Node]) -> Name:
    """Names the last node by the way that leads to it from the first."""
    label = nodes[0].label or "a result"
    task, _, parameter = label.partition(" argument ")
    role = "argument" if parameter else "body"
    start = parameter.strip("'") if parameter[:1] in ("'", "") else f"args[{parameter}]"
    steps: list[str] = []
    is_in_cache = False
    for outer, inner in pairwise(nodes):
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
        text = text if label.endswith("()") and nodes[0].kind == Kind.CUSTOM else label
    else:
        text = f"{task}'s {role} `{path}`"
    name = Name(text)
    name.role, name.path, name.is_in_cache = role, path, is_in_cache
    return name


def _step(outer: Node, inner: Node) -> str:
    """The index or attribute that leads from one node to the next, such as "[2]" or ".h"."""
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
