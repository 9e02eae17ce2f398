"""A call's description, as the checks read it."""

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.findings import Name
from starloom.data.arguments.arrays import BUFFER
from starloom.data.arguments.kinds import Entry, Kind
from starloom.data.arguments.names import name_of
from starloom.data.modes import Reduction

_IN, _OUT = 0, 1
# Other subclasses, such as masked arrays, have state besides their elements.
PLAIN_ARRAYS = (np.ndarray, np.memmap, np.recarray, np.matrix)


class Reach(enum.IntEnum):
    """As in native/python/arguments/description.hpp."""

    ARGUMENT = 1 << 0
    DIRECT = 1 << 2
    PINNED = 1 << 3
    HOST_ONLY = 1 << 6
    DECLARED = 1 << 8


class Node:
    def __init__(
        self,
        earlier: list["Node"],
        fields: tuple[Any, ...],
        given: Any,
        holder: _core.Holder | None,
        reduction: Reduction | None,
        label: str | None,
    ) -> None:
        self.entry = entry = Entry(*fields)
        self.kind, self.object, self.given = entry.kind, entry.object, given
        self.holder, self.reduction, self._label = holder, reduction, label
        self.is_written, self.is_out = entry.mode != _IN, entry.mode == _OUT
        self.parent = earlier[entry.parent] if entry.parent >= 0 else None
        self.outer_kinds: int = (
            self.parent.outer_kinds | 1 << self.parent.kind if self.parent else 0
        )

    def has(self, flags: int) -> bool:
        return bool(self.entry.flags & flags)

    def is_inside(self, kind: Kind) -> bool:
        return bool(self.outer_kinds >> kind & 1)

    @property
    def key(self) -> object:
        """The same for a holder in any call, while it exists."""
        return id(self.object), self.entry.detail if self.kind == Kind.VARIABLE else None

    @property
    def is_in_buffer(self) -> bool:
        """For an array: it shows a buffer's memory, and does not keep that alive."""
        return bool(self.parent and getattr(self.parent.entry.detail, "parts", 0) is BUFFER.parts)

    @property
    def may_move(self) -> bool:
        """That buffer may even be resized or closed by the body."""
        return bool(self.is_in_buffer and self.parent and self.parent.entry.detail.by_reference)

    @property
    def is_plain(self) -> bool:
        """For an array: it is not a part of a subclass that has other state."""
        outer = self.parent and self.parent.object
        return not isinstance(outer, np.ndarray) or type(outer) in PLAIN_ARRAYS

    @property
    def name(self) -> Name:
        trail = [self]
        while trail[-1].parent:
            trail.append(trail[-1].parent)
        name = name_of(trail[-1]._label, [node.entry for node in trail])
        if name.role == "body":
            return Name("the bound object", f"self{name.path}")
        return Name({"default": "a default of"}.get(name.role, name.role), name.path)


def nodes_from(survey: Iterable[tuple[Any, ...]]) -> list[Node]:
    nodes: list[Node] = []
    for fields in survey:
        nodes.append(Node(nodes, *fields))
    return nodes


def lasting_arrays(nodes: list[Node]) -> list[Node]:
    """Those that stay where they are for as long as something refers to them."""
    return [node for node in nodes if node.kind == Kind.ARRAY and not node.is_in_buffer]
