"""Stand-ins for those classes and objects of NumPy's that make arrays, or must accept ours."""

from abc import ABCMeta
from functools import cache, partial
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.functions import function_for, is_function, wrap


class StandIn(ABCMeta):
    """For a class that `isinstance` and `==` also take for the classes in its `_kinds`."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, vars(cls).get("_kinds", ())) or super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, vars(cls).get("_kinds", ())) or super().__subclasscheck__(kind)

    def __eq__(cls, other: object) -> bool:
        return cls is other or any(other is kind for kind in vars(cls).get("_kinds", ()))

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_kinds", [cls])[0])


_default_ufunc = wrap(np.ndarray.__array_ufunc__, gives_plain=True)


class _DefaultUfuncs:
    """For `super().__array_ufunc__` in a subclass. NumPy's own would decline an sl.Array."""

    def __get__(self, array: object, kind: type) -> Any:
        # NumPy asks the class, and then knows that it overrides nothing.
        return np.ndarray.__array_ufunc__ if array is None else partial(_default_ufunc, array)


class ndarray(np.ndarray[Any, Any], metaclass=StandIn):
    __doc__ = np.ndarray.__doc__
    __module__ = "starloom.numpy"
    __slots__ = ()
    _kinds = (np.ndarray, native.Array)
    __array_ufunc__: Any = _DefaultUfuncs()

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if cls is ndarray:
            return _new_array(*args, **options)
        return super().__new__(cls, *args, **options)


_new_array = wrap(np.ndarray)


@cache
def generator_class(real: type) -> type:
    """For the classes of `numpy.random`."""
    methods = {
        name: wrap(member, is_method=True, overrides=True)
        for name, member in vars(real).items()
        if name[0] != "_" and (is_function(member) or type(member) is type(str.join))
    }
    methods["__init__"] = wrap(vars(real)["__init__"], is_method=True)
    names = {"__doc__": real.__doc__, "__module__": "starloom.numpy.random", "__slots__": ()}
    return StandIn(real.__name__, (real,), {**methods, **names, "_kinds": (real,)})


def default_rng(seed: Any = None) -> Any:
    """As `numpy.random.default_rng`, but the generator makes sl.Arrays."""
    made = function_for(np.random.default_rng)(seed)
    return made if made is seed else generator_class(np.random.Generator)(made.bit_generator)


class Indexed:
    """For `mgrid`, `r_` and the like."""

    def __init__(self, real: Any) -> None:
        self._real, self.get = real, wrap(real.__getitem__, only_reads=1)
        self.__doc__ = real.__doc__

    def __getitem__(self, key: object) -> Any:
        return self.get(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


indexed = cache(Indexed)
