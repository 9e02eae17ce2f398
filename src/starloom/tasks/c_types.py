"""Describes a C function's parameters, from a prototype or from ctypes."""

import ctypes
import re
from typing import Any, ClassVar, NamedTuple

import numpy as np


class NativeArray(ctypes.Structure):
    """`sl_array` of starloom.h: an array passed in place, with its shape and byte strides."""

    _fields_: ClassVar = [
        ("data", ctypes.c_void_p),
        ("itemsize", ctypes.c_int64),
        ("ndim", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 8),
        ("strides", ctypes.c_int64 * 8),
    ]


class CType(NamedTuple):
    passing: str  # "v" by value, "*" pointer, "a" sl_array
    kind: str  # NumPy's letter, "S" for char, or "" if unknown
    size: int


class Prototype(NamedTuple):
    name: str | None
    returns: CType | None
    parameters: dict[str, CType]


_ANY_POINTER = CType("*", "", 0)
_DESCRIPTOR = CType("a", "", 0)

_DTYPE_OF = {
    "char": "S1",
    "signed char": "b",
    "unsigned char": "B",
    "bool": "?",
    "_Bool": "?",
    "float": "f",
    "double": "d",
    "float complex": "F",
    "double complex": "D",
    "__pyx_t_float_complex": "F",
    "__pyx_t_double_complex": "D",
    "unsigned": "I",
    "size_t": "P",
    "uintptr_t": "P",
    **dict.fromkeys(["ssize_t", "ptrdiff_t", "intptr_t", "Py_ssize_t", "npy_intp"], "p"),
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
for _name, _code in {"short": "h", "int": "i", "long": "l", "long long": "q"}.items():
    for _spelling in (_name, f"{_name} int"):
        _DTYPE_OF[_spelling] = _DTYPE_OF[f"signed {_spelling}"] = _code
        _DTYPE_OF[f"unsigned {_spelling}"] = _code.upper()

_TYPE_WORDS = {word for spelling in _DTYPE_OF for word in spelling.split()}
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "struct"}
_SCIPY_TYPEDEF = r"__pyx_t_\w+cython_(?:blas|lapack)_([sd])"


def parse_prototype(text: str) -> Prototype:
    """Read `double dot(long n, const double *x)`. Any of the names may be left out."""
    match = re.fullmatch(r"([\w\s*]+)\(([\w\s*,\[\]]*)\)[\s;]*", text)
    if not match:
        raise ValueError(f"{text!r} is not a C prototype such as 'void (long n, double *x)'")
    name, returns = _parse_declaration(match[1])
    parameters = {}
    declarations = [] if match[2].strip() in ("", "void") else match[2].split(",")
    for position, declaration in enumerate(declarations):
        key, c_type = _parse_declaration(declaration)
        if c_type is None or key in parameters:
            raise ValueError(f"{declaration.strip()!r} in {text!r} is not a valid parameter")
        parameters[key or f"arg{position}"] = c_type
    return Prototype(name, _as_result(returns), parameters)


def prototype_of(function: Any) -> Prototype:
    """Describe a ctypes function."""
    if function.argtypes is None:
        raise TypeError(
            "this ctypes function has no argtypes. Set them, or give its prototype: "
            "sl.native(function, 'void (long n, double *x)')"
        )
    returns = None if function.restype is None else _from_ctypes(function.restype)
    parameters = {f"arg{i}": _from_ctypes(kind) for i, kind in enumerate(function.argtypes)}
    return Prototype(getattr(function, "__name__", None), _as_result(returns), parameters)


def _parse_declaration(text: str) -> tuple[str | None, CType | None]:
    stars = text.count("*") + ("[" in text)
    words = [word for word in re.findall(r"\w+", text.split("[")[0]) if word not in _QUALIFIERS]
    name = words.pop() if len(words) > 1 and words[-1] not in _TYPE_WORDS else None
    spelling = " ".join(words)
    if scipy_real := re.fullmatch(_SCIPY_TYPEDEF, spelling):
        spelling = {"s": "float", "d": "double"}[scipy_real[1]]
    if spelling in _DTYPE_OF and stars <= 1:
        return name, _from_dtype(np.dtype(_DTYPE_OF[spelling]), "*" if stars else "v", spelling)
    if stars:
        return name, _DESCRIPTOR if spelling == "sl_array" and stars == 1 else _ANY_POINTER
    if spelling == "void":
        return name, None
    raise ValueError(_unsupported(text.strip()))


def _from_ctypes(kind: Any) -> CType:
    if kind is ctypes.c_char_p:
        return CType("*", "S", 1)
    if issubclass(kind, ctypes.c_void_p):  # as np.ctypeslib.ndpointer is, which may have a dtype
        dtype = getattr(kind, "_dtype_", None)
        return _ANY_POINTER if dtype is None else _from_dtype(dtype, "*", kind.__name__)
    is_pointer = issubclass(kind, ctypes._Pointer)
    target = kind._type_ if is_pointer else kind
    if is_pointer and target is NativeArray:
        return _DESCRIPTOR
    if (
        issubclass(target, ctypes._SimpleCData)
        and vars(target).get("_type_", "O") in "cbBhHiIlLqQfd?"
    ):
        return _from_dtype(np.dtype(target), "*" if is_pointer else "v", kind.__name__)
    if is_pointer:
        return _ANY_POINTER
    raise TypeError(_unsupported(kind.__name__))


def _from_dtype(dtype: np.dtype[Any], passing: str, spelling: str) -> CType:
    if passing == "v" and dtype.kind == "c":
        raise ValueError(_unsupported(spelling))
    return CType(passing, "i" if passing + dtype.kind == "vS" else dtype.kind, dtype.itemsize)


def _as_result(c_type: CType | None) -> CType | None:
    return CType("v", "u", 8) if c_type and c_type.passing != "v" else c_type


def _unsupported(spelling: str) -> str:
    return (
        f"the C type in {spelling!r} can't be passed by value; "
        "a native body takes integers, float, double and pointers"
    )
