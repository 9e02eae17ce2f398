"""NumPy's functions, wrapped so that they take and give sl.Arrays."""

from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from starloom._core import arrays as native

FUNCTIONS: dict[Any, native.Function] = {}  # by NumPy's own

_KINDS = (FunctionType, BuiltinFunctionType, MethodType, type(np.sum))
_READERS = ("numpy.linalg", "numpy.fft")  # their functions change neither of two first arguments


def is_function(value: object) -> bool:
    return isinstance(value, _KINDS) or type(value).__name__ == "cython_function_or_method"


def function_for(original: Any) -> native.Function:
    """Unless the table says more, it runs NumPy's code, which may write to any argument."""
    if original not in FUNCTIONS:
        reads = 0b11 if getattr(original, "__module__", None) in _READERS else 0
        FUNCTIONS.setdefault(original, wrap(original, only_reads=reads))
    return FUNCTIONS[original]


def wrap(original: Any, **options: Any) -> native.Function:
    name = getattr(original, "__name__", "an attribute")
    function = native.make_function(original, name, opens_lists=name != "shuffle", **options)
    function.__doc__, function.__module__ = original.__doc__, getattr(original, "__module__", "")
    return function


def _numba_type(self: native.Function) -> object:
    from starloom.arrays.numba import type_of_function

    return type_of_function(self.__wrapped__)


# Tables that are keyed by NumPy's functions, as for `__array_function__`, find these too.
for _kind in (native.Function, native.Method):
    for _name, _member in {
        "__getattr__": lambda self, name: getattr(self.__wrapped__, name),
        "__repr__": lambda self: repr(self.__wrapped__),
        "__eq__": lambda self, other: self is other or self.__wrapped__ == other,
        "__hash__": lambda self: hash(self.__wrapped__),
        "__reduce__": lambda self: (function_for, (self.__wrapped__,)),
        "_numba_type_": property(_numba_type),
    }.items():
        setattr(_kind, _name, _member)
