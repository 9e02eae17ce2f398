"""The rules that were registered for particular classes, as by `sl.register_type`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from starloom import _core
from starloom.data.arguments.kinds import Kind, Parts, Rebuild, Rule

_by_class: WeakKeyDictionary[type, Rule] = WeakKeyDictionary()
_by_name: dict[str, Rule] = {}
_FIXED = (object, list, tuple, dict, str, bytes, int, float, bool, type(None))


def register_type(
    cls: type | str,
    parts: Parts,
    rebuild: Rebuild | None = None,
    *,
    host_only: bool = False,
    is_unchanged: Callable[[Any, Sequence[Any]], bool] | None = None,
) -> None:
    """Teach Starloom what objects of a class, and of its subclasses, hold.

    `cls` may be a name such as "pandas.DataFrame", so that nothing has to be imported.
    `parts(x)` gives the arrays and other values in `x`, and `rebuild(x, parts)` makes an object
    like `x` from other such parts. Without `rebuild`, a body gets `x` itself, on a CPU.

    With `host_only`, the parts are never put on a device. `is_unchanged(copy, parts)` says whether
    a body has left a rebuilt copy alone, if comparing `parts(copy)` would not show that.
    """
    if not isinstance(cls, type | str):
        raise TypeError(f"register_type() needs a class or its name, not {cls!r}")
    if cls in _FIXED:
        raise ValueError(f"{cls!r} is built in, and how it is opened can't be changed")
    if not callable(parts) or not (rebuild is None or callable(rebuild)):
        raise TypeError("register_type() needs functions: parts(x), and rebuild(x, parts) or None")
    rule = Rule(
        Kind.CUSTOM,
        parts,
        rebuild,
        by_reference=rebuild is None,
        is_mutable=True,
        host_only=host_only,
        is_unchanged=is_unchanged,
    )
    register(cls, rule)
    _core.forget_rules()


def register(cls: type | str, rule: Rule) -> None:
    if isinstance(cls, str):
        _by_name[cls] = rule
    else:
        _by_class[cls] = rule


@contextmanager
def as_defaults() -> Iterator[None]:
    """Rules that are registered inside this block don't replace those that exist already."""
    by_class, by_name = _by_class.copy(), _by_name.copy()
    yield
    _by_class.update(by_class)
    _by_name.update(by_name)


def registered(kind: type) -> Rule | None:
    """The rule of the nearest base that has one."""
    for base in kind.__mro__:
        names = (f"{module}.{base.__qualname__}" for module in _modules_of(base))
        rule = _by_class.get(base) or next(filter(None, map(_by_name.get, names)), None)
        if rule:
            return rule
    return None


def _modules_of(kind: type) -> list[str]:
    """Its module and the packages above that, since `pandas.DataFrame` is defined further down."""
    module = str(kind.__module__)
    return [module, *(module[:at] for at in range(len(module)) if module[at] == ".")]
