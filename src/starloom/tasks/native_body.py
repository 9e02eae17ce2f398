"""Task bodies that are C functions, and so run without the GIL."""

import ctypes
import keyword
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

from starloom import _core
from starloom.data.annotations import signature_of
from starloom.tasks.c_types import NativeArray as NativeArray
from starloom.tasks.c_types import Prototype, parse_prototype, prototype_of

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class NativeBody:
    """Compiled code that a task can run. Make one with `sl.native`."""

    owner: object  # keeps the code loaded
    address: int
    prototype: Prototype
    error: Callable[[Any], BaseException] | None
    source: Callable[..., Any] | None  # the Python function that Numba compiled

    def signature(self) -> Signature:
        if self.source is not None:
            return signature_of(self.source)
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return Signature([Parameter(key, kind) for key in self.prototype.parameters])


def native(
    function: object,
    prototype: str | None = None,
    *,
    error: Callable[[Any], BaseException] | None = None,
) -> NativeBody:
    """Describe a C function for `sl.task`.

    `function` is a ctypes function, a Numba cfunc, a capsule or an address. `prototype`, such as
    `"void (long n, double *x)"`, is needed unless the function carries its own. With `error`, the
    result is a status: a task that returns one other than zero fails with `error(status)`.
    """
    source = None
    described: Prototype | None = parse_prototype(prototype) if prototype else None
    if _is_capsule(function):
        address = capsule_address(function)
        described = described or parse_prototype((_capsule_name(function) or b"").decode())
    elif isinstance(function, int) and not isinstance(function, bool):
        address = function
    elif is_native(function):
        pointer: Any = function.ctypes if _is_cfunc(function) else function  # type: ignore[attr-defined]
        address = ctypes.cast(pointer, ctypes.c_void_p).value or 0
        if described is None:
            described = prototype_of(pointer)
            source = getattr(function, "__wrapped__", None)
    else:
        raise TypeError(
            f"native() takes a ctypes function, Numba cfunc, capsule or address, not {function!r}"
        )
    if address <= 0:
        raise ValueError("native() was given a null function pointer")
    if described is None:
        raise TypeError("native() needs a prototype to go with an address")
    if error is not None and (described.returns is None or described.returns.kind == "f"):
        raise TypeError("error= needs a function that returns an integer status")
    _check_limits(described)

    names = signature_of(source).parameters if source else described.parameters
    usable = [f"{name}_" if keyword.iskeyword(name) else name for name in names]
    parameters = dict(zip(usable, described.parameters.values(), strict=True))
    name = source.__name__ if source else described.name or getattr(function, "__name__", None)
    described = described._replace(name=name, parameters=parameters)
    return NativeBody(function, address, described, error, source)


def is_native(function: object) -> bool:
    return _is_capsule(function) or _is_cfunc(function) or isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def get_include() -> str:
    """The folder that holds starloom.h."""
    from pathlib import Path  # slow to import

    return str(Path(__file__).parent.parent / "include")


def _is_capsule(function: object) -> bool:
    return type(function).__name__ == "PyCapsule"


def _is_cfunc(function: object) -> bool:
    return type(function).__module__.startswith("numba.") and hasattr(function, "native_name")


def _check_limits(prototype: Prototype) -> None:
    types = prototype.parameters.values()
    floats = sum(c_type.passing == "v" and c_type.kind == "f" for c_type in types)
    if floats > _core.MAX_C_FLOATS or len(types) - floats > _core.MAX_C_WORDS:
        raise ValueError(
            f"a native body takes at most {_core.MAX_C_FLOATS} floating-point arguments "
            f"and {_core.MAX_C_WORDS} others"
        )
