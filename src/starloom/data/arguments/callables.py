"""Partials and bound methods. What they hold takes the mode of the parameter that it is for."""

import functools
import inspect
from collections.abc import Sequence
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any
from weakref import WeakKeyDictionary

from starloom import _core
from starloom.data.annotations import globals_of, mode_in, signature_of
from starloom.data.arguments.code import Use, changes_parameter, is_own_function
from starloom.data.arguments.generators import used_by_libraries
from starloom.data.arguments.kinds import Kind, Rule
from starloom.data.arguments.objects import attributes, flat, paired
from starloom.data.arguments.registry import register
from starloom.data.modes import MODES, Mode

_declared: WeakKeyDictionary[Any, dict[str | int, tuple[str, Mode | None]]] = WeakKeyDictionary()


def _declared_by(function: Any) -> dict[str | int, tuple[str, Mode | None]]:
    """Each parameter's name and mode, by its name and its position, or else by "*" or "**"."""
    if not isinstance(function, FunctionType | _core.Callable):
        return {}
    if function not in _declared:
        modes = {}
        if isinstance(function, _core.Callable):
            modes = _core.task_of(function).definition.planner.declared_modes()
        found: dict[str | int, tuple[str, Mode | None]] = {}
        for position, (name, each) in enumerate(signature_of(function).parameters.items()):
            mode = modes.get(name) or mode_in(each.annotation, globals_of(function), name)
            if each.kind is each.VAR_POSITIONAL or each.kind is each.VAR_KEYWORD:
                found["**" if each.kind is each.VAR_KEYWORD else "*"] = name, mode
                continue
            found[name] = name, mode
            if each.kind is not each.KEYWORD_ONLY:
                found[position] = name, mode
        _declared[function] = found
    return _declared[function]


def _mode_for(function: Any, key: str | int, value: object) -> object:
    """An entry for `Rule.modes`, for a value that is bound to this parameter of the function."""
    if isinstance(function, MethodType):
        return _mode_for(function.__func__, key + 1 if isinstance(key, int) else key, value)
    if is_own_function(call := inspect.getattr_static(type(function), "__call__", None)):
        return _mode_for(MethodType(call, function), key, value)
    title = getattr(function, "__name__", "a function")
    if key == "out" and not is_own_function(function) and not isinstance(function, _core.Callable):
        return f"{title}() argument 'out'", MODES["InOut"], True
    declared = _declared_by(function)
    name, mode = declared.get(key) or declared.get("**" if type(key) is str else "*", ("", None))
    if mode is None and not changes_parameter(function, key, value):
        return None
    return f"{title}() argument {name!r}", mode or MODES["InOut"], mode is None


def _partial_parts(call: Any) -> tuple[object, ...]:
    return (call.func, len(call.args), *call.args, *flat(call.keywords))


def _partial_modes(call: Any) -> list[object]:
    method = inspect.getattr_static(type(call.func), "__call__", None)
    of_object = _mode_for(method, 0, call.func) if is_own_function(method) else None
    modes = [of_object, None, *(_mode_for(call.func, *each) for each in enumerate(call.args))]
    for key, value in call.keywords.items():
        modes += [None, _mode_for(call.func, key, value)]
    return modes


def _rebuild_partial(original: Any, parts: Sequence[Any]) -> object:
    function, count, *rest = parts
    made: Any = functools.partial.__new__(type(original), function)
    made.__setstate__((function, tuple(rest[:count]), paired(rest[count:]), attributes(original)))
    return made


def _method_parts(method: MethodType) -> tuple[object, ...]:
    is_library = not is_own_function(method.__func__)
    draws = used_by_libraries([getattr(method, "__name__", "")], ()) if is_library else ()
    return method.__func__, method.__self__, draws or None


def _built_in_modes(method: Any) -> list[object]:
    use = Use("self")
    use.attribute(method.__name__)
    label = f"the object of {method.__name__}()"
    return [(label, MODES["InOut"], True) if use.changes(method.__self__) else None]


def _wrapped(wrapper: object) -> list[object]:
    names = ("__wrapped__", "__func__", "fget", "fset", "func", "pyfunc")
    return [found for name in names if callable(found := getattr(wrapper, name, None))]


register(
    functools.partial, Rule(Kind.CUSTOM, _partial_parts, _rebuild_partial, modes=_partial_modes)
)
register(
    MethodType,
    Rule(
        Kind.CUSTOM,
        _method_parts,
        lambda _, parts: MethodType(*parts[:2]),
        modes=lambda method: (None, _mode_for(method.__func__, 0, method.__self__), None),
    ),
)
for _kind in (BuiltinMethodType, MethodWrapperType):
    register(
        _kind,
        Rule(
            Kind.CUSTOM,
            lambda method: (method.__self__,),
            lambda method, parts: getattr(parts[0], method.__name__),
            modes=_built_in_modes,
            host_only=True,
        ),
    )
# These hold nothing that matters besides the function that they wrap.
for _wrapper in (
    *(staticmethod, classmethod, property, functools.cached_property, functools.partialmethod),
    *("functools._lru_cache_wrapper", "numpy.vectorize"),
):
    register(_wrapper, Rule(Kind.CUSTOM, _wrapped, by_reference=True))
