"""The methods and class attributes that some code may use."""

from types import FunctionType
from typing import Any

from starloom import _core
from starloom.data.arguments.code import Study, Use, is_own_function
from starloom.data.arguments.origins import is_own_class

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NEVER_CALLED = frozenset({"__annotate_func__", "__del__", "__init_subclass__"})


def members(kind: type, code: Study | None, is_class: bool) -> tuple[tuple[str, bool], ...]:
    """Each name, and whether the code changes its value. With no code: those that operators call.

    `is_class` says that the class itself was reached, and so may be called.
    """
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        found |= vars(base) if is_own_class(base) else {}
    if code is None:
        names = [n for n, v in found.items() if n[:2] == "__" and _is_written_out(v)]
        skipped = _NEVER_CALLED.union(() if is_class else _CONSTRUCTORS)
        return tuple((name, False) for name in names if name not in skipped)
    uses = [*code.uses, *code.parameters.values()]
    return tuple(
        (name, any(_changes(use.attributes.get(name), found[name]) for use in uses))
        for name in sorted(code.mentions & found.keys())
    )


def _is_written_out(method: object) -> bool:
    """The methods that `dataclass` makes refer to nothing that could matter."""
    method = getattr(method, "__wrapped__", method) if isinstance(method, FunctionType) else None
    return is_own_function(method) and (
        method.__name__ == "__init__" or "__create_fn__" not in method.__code__.co_qualname
    )


def _changes(use: Use | None, value: object) -> bool:
    return use is not None and not hasattr(value, "__get__") and use.changes(value)


def attributes_of_function(value: object) -> dict[str, Any] | None:
    is_function = isinstance(value, FunctionType | _core.Callable)
    return getattr(value, "__dict__", None) if is_function else None
