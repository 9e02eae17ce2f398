"""Gives sl.Array the rest of the methods and attributes that a plain array has."""

from functools import wraps
from operator import attrgetter
from types import GenericAlias
from typing import Any

import numpy as np

from starloom._core import arrays as native
from starloom.arrays import table
from starloom.arrays.flags import Flags
from starloom.arrays.flat import Flat
from starloom.arrays.functions import wrap

_CONVERSIONS = """__bool__ __complex__ __float__ __int__ __index__ __format__ __repr__ __str__
    __contains__ __copy__ __deepcopy__ __dlpack__"""


def attach() -> None:
    members: dict[str, object] = {
        name: wrap(getattr(np.ndarray, name), is_method=True, **table.options_of_method(name))
        for name in (*_CONVERSIONS.split(), *(name for name in dir(np.ndarray) if name[0] != "_"))
        if callable(getattr(np.ndarray, name))
    }
    members |= {name: member for name, member in vars(_Members).items() if name not in _NOT_MEMBERS}
    members["view"] = _taking_our_class(members["view"])
    for name, member in members.items():
        setattr(native.Array, name, member)


def _taking_our_class(view: Any) -> Any:
    """As in `x.view(type(x))`. NumPy would take that class for the dtype `object`."""

    @wraps(np.ndarray.view)
    def method(self: Any, /, *given: Any, **options: Any) -> Any:
        named = {name: each for name, each in options.items() if each is not native.Array}
        return view(self, *(each for each in given if each is not native.Array), **named)

    return method


def _view(array: Any) -> Any:
    return native.expose(array, False)


def _part(name: str) -> property:
    def assign(array: Any, value: object) -> None:
        if array.dtype.kind == "c":
            get(array)[...] = value
        else:
            setattr(_view(array), name, value)

    get = wrap(attrgetter(name), is_method=True, shortcut="only_views", only_reads=1)
    return property(get, assign)


def set_layout(array: Any, name: str, value: Any) -> None:
    """For an assignment to `shape`, `strides` or `dtype`."""
    other = native.reshaped_view(array, value) if name == "shape" else NotImplemented
    if other is NotImplemented:
        setattr(view := _view(array), name, value)
        other = native.adopt(view)
    if not isinstance(other, native.Array):
        raise TypeError(f"an sl.Array can't take this {name} in place; use its view() method")
    native.rebind(array, other)


class _Members:
    __array_priority__ = 0.0
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    device = "cpu"
    real, imag = _part("real"), _part("imag")
    mT = property(wrap(attrgetter("mT"), is_method=True, shortcut="only_views"))
    flags = property(Flags)
    data = property(memoryview)
    flat = property(Flat, lambda self, to: setattr(_view(self), "flat", to))
    __array_struct__ = property(lambda self: _view(self).__array_struct__)
    # These give out an address with nothing that shows how long it is in use.
    ctypes = property(lambda self: native.expose(self, True).ctypes)
    __array_interface__ = property(lambda self: native.expose(self, True).__array_interface__)

    def __array__(self: Any, dtype: Any = None, *, copy: bool | None = None) -> Any:
        return np.array(_view(self), dtype, copy=copy)

    def __array_wrap__(
        self, array: Any, context: object = None, return_scalar: bool = False
    ) -> Any:
        plain = np.asarray(array)
        return plain[()] if return_scalar and not plain.ndim else native.adopt(plain)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __reduce__(self) -> Any:
        """As a plain array, so that the file opens anywhere."""
        return _view(self).__reduce__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _view(self).__reduce_ex__(protocol)

    def __sizeof__(self: Any) -> int:
        return object.__sizeof__(self) + (self.nbytes if self.base is None else 0)

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        if align is not None or uic is not None:
            _view(self).setflags(align=align, uic=uic)
        if write is not None:
            native.set_writeable(self, bool(write))

    def resize(self: Any, *shape: Any, refcheck: bool = True) -> None:
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise ValueError("resize only works on single-segment arrays")
        resized = _view(self).copy("A")
        resized.resize(*shape, refcheck=False)
        if resized.size == self.size:
            return native.rebind(self, native.strided_view(self, resized.shape, resized.strides))
        if self.base is not None:
            raise ValueError("cannot resize this array: it does not own its data")
        if refcheck and native.has_other_views(self):
            raise ValueError("cannot resize an array that another array is a view of")
        native.rebind(self, native.adopt(resized))


_NOT_MEMBERS = {*vars(type("Empty", (), {})), "__firstlineno__", "__static_attributes__"}
