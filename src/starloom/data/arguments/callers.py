"""Finds out whether the calling code draws from a random generator that its tasks draw from.

If it does, such a call has to wait for its task, or else the numbers would be drawn out of order.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from starloom.data.arguments import generators
from starloom.data.arguments.code import Analysis, Use, analyse, is_own_function, is_scalar
from starloom.data.arguments.objects import attributes
from starloom.data.arguments.origins import is_own_class, is_own_frame

_COPY_THEIR_ARGUMENT = frozenset({"copy", "deepcopy", "dump", "dumps"})
_CALL_THEIR_ARGUMENT = frozenset({"map", "filter", "starmap", "iter"})

Scope = dict[Use, Any]  # the value of each use that is known


def program_draws_from(states: list[object]) -> bool:
    """Looks at the functions that are making this call, and at those that they call."""
    search = _Search(states)
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code, names = frame.f_code, frame.f_globals
        if is_own_frame(frame):
            found = _analyse_caller(code, names.get("__name__"))
            if search.in_code(found, _locals_of(frame), names):
                return True
        frame = frame.f_back
    return False


@functools.lru_cache(256)
def _analyse_caller(code: CodeType, module: object) -> Analysis:
    return Analysis(code, module, as_caller=True)


def _locals_of(frame: FrameType) -> Mapping[str, Any]:
    names = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED or type(names) is not dict:
        return names
    # Before Python 3.13 it is a copy that the frame keeps, which would keep dropped arrays alive.
    copy = dict(names)
    if sys.getrefcount(names) <= 3 and frame.f_trace is None:
        names.clear()
    return copy


@functools.cache
def _drawing_methods() -> frozenset[str]:
    import random

    import numpy.random

    kinds = (random.Random, numpy.random.Generator, numpy.random.RandomState)
    names = {name for kind in kinds for name in dir(kind) if name[0] != "_"}
    names |= {"advance", "jumped", "manual_seed", "random_raw", "state"}
    return frozenset(names - {"bit_generator"})


class _Search:
    """Follows the variables and calls of some code, looking for a draw from one of these states."""

    def __init__(self, states: list[object]) -> None:
        self._wanted = set(map(id, states))
        self._seen: set[tuple[FunctionType, str | int | None, int]] = set()

    def in_code(self, code: Analysis, own: Mapping[str, Any], names: Mapping[str, Any]) -> bool:
        variables = [(use, own.get(use.name)) for use in code.parameters.values()]
        variables += [(use, (names if use.cell < 0 else own).get(use.name)) for use in code.uses]
        scope: Scope = {}
        while variables:
            use, value = variables.pop()
            if is_scalar(value) or isinstance(value, np.ndarray):
                continue
            scope[use] = value
            if self._draws_directly(use, value):
                return True
            variables += _inner_uses(use, value)
        return any(self._draws_by_calls(use, value, scope) for use, value in scope.items())

    def _is_wanted(self, generator: object) -> bool:
        return id(generators.state_of(generator)) in self._wanted

    def _draws_directly(self, use: Use, value: Any) -> bool:
        if isinstance(value, ModuleType) or (callable(value) and _is_called(use)):
            return any(map(self._is_wanted, use.generators(value)))
        is_copied = any(callee.name in _COPY_THEIR_ARGUMENT for callee, _ in use.passed_to)
        is_drawn_from = not _drawing_methods().isdisjoint(use.attributes)
        return (is_copied or is_drawn_from) and self._is_wanted(value)

    def _draws_by_calls(self, use: Use, value: Any, scope: Scope) -> bool:
        if _is_called(use) and self._in_call(value, None, None):
            return True
        for callee, key in use.passed_to:
            function = scope.get(callee)
            is_library = isinstance(function, FunctionType | MethodType) and not is_own_function(
                getattr(function, "__func__", function)
            )
            if is_library and key in generators.SEED_KEYWORDS and self._is_wanted(value):
                return True
            if self._in_call(function, key, value):
                return True
        return False

    def _in_call(self, function: Any, key: str | int | None, value: object) -> bool:
        """Whether a plain function draws, if it is given this value as that parameter."""
        if not isinstance(function, FunctionType | MethodType) and callable(function):
            is_class = isinstance(function, type)
            method = function.__init__ if is_class else type(function).__call__
            function = MethodType(method, function) if is_own_function(method) else None
        if isinstance(function, MethodType):
            if key is None:
                return self._in_call(function.__func__, 0, function.__self__)
            return self._in_call(function.__func__, key + 1 if isinstance(key, int) else key, value)
        if not is_own_function(function) or (function, key, id(value)) in self._seen:
            return False
        self._seen.add((function, key, id(value)))
        code = function.__code__
        own = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                own[name] = cell.cell_contents
        if isinstance(key, str):
            own[key] = value
        elif key is not None and key < code.co_argcount:
            own[code.co_varnames[key]] = value
        return self.in_code(analyse(function), own, function.__globals__)


def _is_called(use: Use) -> bool:
    return use.is_called or any(callee.name in _CALL_THEIR_ARGUMENT for callee, _ in use.passed_to)


def _inner_uses(use: Use, value: Any) -> list[tuple[Use, Any]]:
    """The items and attributes that the code takes from this value, if that runs no code."""
    found: list[tuple[Use, Any]] = []
    item = use.item
    if item and (item.attributes or item.item) and isinstance(value, dict | list | tuple):
        found += [(item, each) for each in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, ModuleType):
        return [(inner, vars(value).get(name)) for name, inner in use.attributes.items()]
    for name, inner in use.attributes.items():
        attribute: Any = inspect.getattr_static(value, name, None)
        if isinstance(attribute, FunctionType) and name not in attributes(value):
            attribute = attribute if isinstance(value, type) else MethodType(attribute, value)
        elif isinstance(attribute, MemberDescriptorType | GetSetDescriptorType):
            is_safe = name == "bit_generator" or is_own_class(type(value))
            attribute = getattr(value, name, None) if is_safe else None
        found.append((inner, attribute))
    return found
