"""The kinds of thing that a call can reach, and the form of a rule for opening one."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


class Kind(enum.IntEnum):
    """In the order of native/python/arguments/rules.hpp, which explains them."""

    CONSTANT = 0
    HANDLE = 1
    TEXT = 2
    ARRAY = 3
    RESIDENT = 4
    GENERATOR = 5
    KNOWN = 6
    DATA = 7
    FUTURE = 8
    FOREIGN = 9
    LAZY = 10
    OPAQUE = 11
    LOCAL = 12
    TUPLE = 13
    LIST = 14
    DICT = 15
    INSTANCE = 16
    CUSTOM = 17
    VARIABLE = 18
    FUNCTION = 19
    NAMESPACE = 20


Parts = Callable[[Any], Iterable[object]]
Rebuild = Callable[[Any, Sequence[Any]], object]


class Rule(NamedTuple):
    """How objects of one type are opened into their parts: the values that they hold.

    An object with parts is called a holder. Rules are cached weakly by class, so a rule must not
    refer to its class.
    """

    kind: Kind
    parts: Callable[[Any], Any] | None = None  # for a generator, what keeps its state
    # A copy is either rebuilt from parts, or made blank and then assigned to.
    rebuild: Rebuild | None = None
    blank: Callable[[Any], object] | None = None
    assign: Callable[[Any, Sequence[Any]], None] | None = None
    by_reference: bool = False  # it can't be copied, so a body gets the object itself
    is_mutable: bool = False  # its parts can be replaced
    is_live: bool = False  # tasks may change its parts by way of other objects
    is_container: bool = False  # a kind of list, tuple or dict
    wraps_array: bool = False  # its first part is its own elements
    host_only: bool = False  # its parts are never put on a device
    has_dict: bool = False
    has_members: bool = False  # its class is the program's, so its methods may matter
    # For parts with modes of their own. Each is None, or (label, mode, whether it is inferred).
    modes: Callable[[Any], Any] | None = None
    # Whether a rebuilt copy is still as it was made from these parts.
    is_unchanged: Callable[[Any, Sequence[Any]], bool] | None = None


CONSTANT = Rule(Kind.CONSTANT)
HANDLE = Rule(Kind.HANDLE)
