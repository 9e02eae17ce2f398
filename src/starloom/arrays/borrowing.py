"""Runs functions that NumPy wrote in Python on sl.Arrays, by giving them other globals.

Their code stays NumPy's, so their results and errors do, and each step in them is recorded.
"""

from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from starloom.arrays.classes import ndarray
from starloom.arrays.functions import FUNCTIONS, function_for, is_function


def borrowed(function: Any) -> FunctionType | None:
    """None if this version of NumPy has it in C."""
    plain = getattr(function, "__wrapped__", function)
    if not isinstance(plain, FunctionType):
        return None
    names = _Globals(plain.__globals__)
    copy = FunctionType(plain.__code__, names, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


class _Globals(dict[str, object]):
    def __init__(self, real: dict[str, object]) -> None:
        super().__init__(__name__=real["__name__"], __builtins__=real["__builtins__"])
        self._real = real

    def __missing__(self, name: str) -> object:
        self[name] = value = _translated(self._real[name])
        return value


class _Module:
    def __init__(self, real: ModuleType) -> None:
        self._real = real

    def __getattr__(self, name: str) -> object:
        vars(self)[name] = value = _translated(getattr(self._real, name))
        return value


def _translated(value: Any) -> object:
    if value is np.ndarray:
        return ndarray
    if isinstance(value, ModuleType):
        return _Module(value) if value.__name__.partition(".")[0] == "numpy" else value
    return _translated_function(value) if is_function(value) else value


@cache
def _translated_function(function: Any) -> object:
    if function in FUNCTIONS or vars(np).get(function.__name__) is function:
        return function_for(function)
    is_helper = isinstance(function, FunctionType) and function.__module__.startswith("numpy")
    return borrowed(function) if is_helper else function
