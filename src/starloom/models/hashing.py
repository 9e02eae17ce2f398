"""A hash of what a task body does, and not of where it stands in which file."""

import ctypes
import dis
import enum
import gc
import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MAX_DEPTH = 40
_MAX_FUNCTIONS = 200
_LIBRARY_BYTES = 1 << 20  # how much of a shared library is read
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_STARLOOM = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_STORES = bytes(dis.opmap[name] for name in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"))


def code_hash(function: object) -> str:
    """Hashes a Python callable, a Numba or ctypes function, a capsule or a function's address."""
    if isinstance(function, int):
        parts = [_native(function)]
    else:
        walk = _Walk(str(getattr(function, "__module__", "")).partition(".")[0])
        walk.add(function, 0)
        parts = walk.parts
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:16]


class _Walk:
    """Describes a value and the code that it reaches. State that may change is left out."""

    def __init__(self, package: str) -> None:
        self.parts: list[str] = []
        self._package = package  # the task's own, which is followed even when installed
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, enum.Enum):
            self.parts.append(f"{kind.__name__}.{value.name}")
        elif issubclass(kind, _SIMPLE):
            self.parts.append(hex(value) if kind is int else repr(value))
        elif depth > _MAX_DEPTH:
            self.parts.append("...")
        elif issubclass(kind, tuple):
            self.parts.append(f"tuple {len(value)}")
            for item in value:
                self.add(item, depth + 1)
        elif kind is frozenset:  # its order changes from process to process
            self.parts += sorted(code_hash((item,)) for item in value)
        elif kind is CodeType:
            self._code(value, None, depth)
        elif kind.__name__ == "PyCapsule":
            self.parts.append(_capsule(value))
        elif not callable(value):
            self.parts.append(kind.__name__)
        elif id(value) in self._seen:
            self.parts.append(f"again {self._seen[id(value)][0]}")
        elif len(self._seen) < _MAX_FUNCTIONS:
            self._seen[id(value)] = (len(self._seen), value)
            self._callable(value, depth + 1)

    def _callable(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._function(value, depth)
        elif issubclass(kind, partial):
            self.add((value.func, value.args, tuple(sorted(value.keywords.items()))), depth)
        elif kind is MethodType:
            self._method(value.__func__, value.__self__, depth)
        elif issubclass(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            self._c_function(value, depth)
        elif issubclass(kind, type):
            self.parts.append(value.__qualname__)
            if self._is_followed(sys.modules.get(value.__module__)):
                self.add(tuple(v for v in vars(value).values() if type(v) is FunctionType), depth)
        elif (inner := _attribute(value, "__wrapped__")) is not None:
            options = _attribute(value, "targetoptions") or {}  # Numba's
            self.add((kind.__name__, tuple(sorted(options.items())), inner), depth)
            if type(kind.__call__) is FunctionType and not _is_installed(_file(kind.__call__)):
                self._method(kind.__call__, value, depth)
        elif type(kind.__call__) is FunctionType:
            self._method(kind.__call__, value, depth)
        elif kind is BuiltinFunctionType or _attribute(value, "__name__"):
            self._name(value)
            if callable(owner := _attribute(value, "__self__")):  # such as np.add, of its reduce
                self.add(owner, depth)
        else:  # such as operator.itemgetter(1); an address in the text would not last
            text = repr(value)
            self.parts.append(kind.__name__ if "0x" in text else text)

    def _name(self, value: object) -> None:
        module = str(_attribute(value, "__module__") or type(value).__module__)
        version = _attribute(sys.modules.get(module.partition(".")[0]), "__version__")
        name = _attribute(value, "__qualname__") or _attribute(value, "__name__")
        self.parts.append(f"{module}.{name} {version}")

    def _is_followed(self, module: ModuleType | None) -> bool:
        names = vars(module) if module is not None else {}
        if str(names.get("__name__")).partition(".")[0] == self._package:
            return True
        return bool(names.get("__file__")) and not _is_installed(names["__file__"])

    def _function(self, function: FunctionType, depth: int) -> None:
        own = str(function.__module__).partition(".")[0] == self._package
        if _is_installed(_file(function)) and not own and depth > 1:
            self._name(function)
            self.add(_attribute(function, "__wrapped__"), depth)
            return
        code = function.__code__
        self._code(code, function.__doc__, depth)
        self.add(function.__defaults__, depth)
        self.add(tuple(sorted((function.__kwdefaults__ or {}).items())), depth)
        names, assigned = _names(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in assigned:
                try:
                    self._reached(cell.cell_contents, names, depth)
                except ValueError:  # not yet bound
                    continue
        for name in names:
            if name in function.__globals__ and name not in assigned:
                self._global(name, function.__globals__[name], names, depth)

    def _global(self, name: str, value: object, names: list[str], depth: int) -> None:
        """Other globals, such as a path or a loop's variable, differ between runs of one code."""
        constant = name.isupper() and type(value) in (bool, int, float, complex)
        kernel_source = type(value) is str and "\n" in value
        if constant or kernel_source or callable(value) or type(value) is ModuleType:
            self._reached(value, names, depth)

    def _reached(self, value: object, names: list[str], depth: int) -> None:
        if type(value) is not ModuleType:
            self.add(value, depth)
        elif self._is_followed(value):
            for name in names:
                member = vars(value).get(name)
                if member is not None and depth < _MAX_DEPTH:
                    others = [other for other in names if other != name]
                    if type(member) is not ModuleType or member.__name__.startswith(
                        f"{value.__name__}."
                    ):
                        self._global(name, member, others, depth + 1)

    def _code(self, code: CodeType, docstring: str | None, depth: int) -> None:
        shape = (code.co_argcount, code.co_kwonlyargcount, code.co_names, code.co_exceptiontable)
        self.parts += [code.co_code.hex(), repr(shape)]
        constants = code.co_consts
        if docstring is not None and constants and constants[0] == docstring:
            constants = constants[1:]
        self.add(constants, depth + 1)

    def _method(self, function: Any, instance: object, depth: int) -> None:
        """Adds a method, those that it calls, and the attributes that they read and never set."""
        self.add(function, depth)
        owner = instance if isinstance(instance, type) else type(instance)
        if type(function) is not FunctionType:
            return
        members = {k: v for base in reversed(owner.__mro__) for k, v in vars(base).items()}
        names, assigned = _names(function.__code__)
        for name in names:  # grows
            if type(method := members.get(name)) is FunctionType:
                more, also_assigned = _names(method.__code__)
                names += [other for other in more if other not in names]
                assigned |= also_assigned
        state = _attribute(instance, "__dict__") or {}
        for name in names:
            value = state.get(name, members.get(name))
            if type(value).__name__ == "member_descriptor":  # a slot
                value = _attribute(instance, name)
            if value is not None and name not in assigned:
                self.add((name, value), depth)

    def _c_function(self, pointer: Any, depth: int) -> None:
        objects = pointer._objects  # outside starloom
        kept = objects.values() if isinstance(objects, dict) else ()
        thunks = [thunk for thunk in kept if type(thunk).__name__ == "CThunkObject"]
        called = [f for f in gc.get_referents(*thunks) if callable(f) and not isinstance(f, type)]
        if called:
            self.add(tuple(called), depth)
        else:
            self.parts.append(_native(ctypes.cast(pointer, ctypes.c_void_p).value or 0))


def _attribute(value: object, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # a proxy or a lazy module may raise anything
        return None


def _file(function: Any) -> str:
    return str(function.__code__.co_filename)


def _is_installed(path: str) -> bool:
    return (
        path.startswith((_STANDARD_LIBRARY, _STARLOOM, "<frozen")) or "-packages" + os.sep in path
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _names(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals and attributes that the code names, and all outer names that it assigns."""
    names, assigned = dict[str, None](), set[str]()
    for part in _nested(code):
        names.update(dict.fromkeys(part.co_names))
        if any(store in part.co_code[::2] for store in _STORES):
            assigned.update(i.argval for i in dis.get_instructions(part) if i.opcode in _STORES)
    return list(names), assigned


def _capsule(capsule: object) -> str:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return f"{name!r} {_native(address)}"


class _Symbol(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _native(address: int) -> str:
    """A C function is its library's contents and its place there; addresses are randomised."""
    symbol = _Symbol()
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(symbol)):
        return "generated code"
    try:
        status = os.stat(symbol.library)
        contents = _library_digest(symbol.library, status.st_size, status.st_mtime_ns)
    except OSError:
        contents = ""
    return f"{contents} {symbol.name!r} {address - (symbol.base or 0)}"


@cache
def _library_digest(path: bytes, size: int, modified: int) -> str:
    with open(path, "rb") as library:  # the build id is near the start
        return f"{size} {hashlib.sha256(library.read(_LIBRARY_BYTES)).hexdigest()}"
