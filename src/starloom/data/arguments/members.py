"""Finds the methods and class attributes that some code may use, by the names that it mentions."""

from types import FunctionType, MemberDescriptorType
from typing import Any

from starloom import _core
from starloom.data.arguments.code import Analysis, Use, is_own_function
from starloom.data.arguments.origins import is_own_class

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NEVER_CALLED = frozenset({"__annotate_func__", "__del__", "__init_subclass__"})


def members(kind: type, code: Analysis | None, is_class: bool) -> list[tuple[str, bool, bool]]:
    """Each name, whether the code changes its value, and whether it may assign to it.

    With no code, these are the methods that operators call. `is_class` says that the class itself
    was reached, and so may be called.
    """
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        found |= vars(base) if is_own_class(base) else {}
    if code is None:
        names = [n for n, v in found.items() if n[:2] == "__" and _is_written_out(v)]
        skipped = _NEVER_CALLED.union(() if is_class else _CONSTRUCTORS)
        return [(name, False, False) for name in names if name not in skipped]
    uses = [*code.uses, *code.parameters.values()]
    # A slot's value is a part of the instance.
    named = sorted(
        n for n in code.mentions & found.keys() if type(found[n]) is not MemberDescriptorType
    )
    changed = {n for n in named for use in uses if _changes(use.attributes.get(n), found[n])}
    return [(name, name in changed, name in code.assigned) for name in named]


def _is_written_out(method: object) -> bool:
    """Whether the program wrote it. Those that `dataclass` generates use no variable."""
    method = getattr(method, "__wrapped__", method) if isinstance(method, FunctionType) else None
    return is_own_function(method) and (
        method.__name__ == "__init__" or "__create_fn__" not in method.__code__.co_qualname
    )


def _changes(use: Use | None, value: object) -> bool:
    return use is not None and not hasattr(value, "__get__") and use.changes(value)


def attributes_of_function(value: object) -> dict[str, Any] | None:
    """Where a function or task keeps data, as in `helper.table = ...`."""
    is_function = isinstance(value, FunctionType | _core.Callable)
    return getattr(value, "__dict__", None) if is_function else None
