"""`array.flat`. NumPy's own iterator takes only a plain array as a mask."""

import operator
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays.classes import StandIn
from starloom.arrays.functions import wrap


def _forwarded(function: Any) -> Any:
    call = wrap(function)
    return lambda self, *args: call(self._plain, *args)


class Flat(metaclass=StandIn):
    __slots__ = ("_plain", "base")
    _kinds = (np.flatiter,)

    def __init__(self, array: Any) -> None:
        self.base, self._plain = array, native.expose(array, False).flat

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def __iter__(self) -> Any:
        return self._plain

    def copy(self, /) -> Any:
        return native.adopt(self._plain.copy())

    def __array__(self, /, dtype: Any = None, *, copy: bool | None = None) -> Any:
        return np.array(self._plain, dtype, copy=copy)

    __next__, __len__ = _forwarded(next), _forwarded(len)
    __getitem__, __setitem__ = _forwarded(operator.getitem), _forwarded(operator.setitem)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _forwarded(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )
