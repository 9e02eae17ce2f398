"""Finds what a body can get at besides its arrays: closures, globals, defaults, attributes, and
the same for the functions that it may call.

It reads dictionaries and slots and never calls the program's code. An attribute is followed only
once some function that was reached mentions its name.
"""

import ctypes
import dis
import enum
import functools
import gc
import logging
import numbers
import pathlib
import re
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from starloom.runtime.checking import places
from starloom.runtime.checking.byte_sets import Array
from starloom.runtime.checking.fills import parts_of
from starloom.runtime.checking.findings import Name
from starloom.runtime.checking.places import CONTAINERS, SCALARS, Place
from starloom.runtime.foreign import Resident, adopt
from starloom.runtime.native_body import is_native
from starloom.runtime.tasks import Task

MOST_OBJECTS = 20_000

# Calling their functions again repeats no effect that matters. They compile and cache.
COMPILERS = frozenset({"numba", "pyopencl", "cupy", "pytools", "triton", "jax", "jaxlib"})
_NOT_OPENED = COMPILERS | {"numpy", "starloom", "typing", "ctypes", "_ctypes"}
_INERT = (
    *SCALARS,
    *(numbers.Number, range, slice, type(...), enum.Enum, re.Pattern, pathlib.PurePath),
    *(type(threading.Lock()), type(threading.RLock()), logging.Logger, types.CodeType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.GenericAlias, types.UnionType),
)
_INERT_PACKAGES = ("datetime", "operator", "_operator", "_struct", "scipy")
_UNSEEN_EFFECTS = frozenset({"write", "pwrite", "spawn", "input", "kill", "eval", "exec"})
_INTROSPECTION = frozenset({"getattr", "vars", "__dict__"})
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_NEVER_CALLED = ("__init__", "__new__", "__repr__", "__annotate_func__")
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_STANDARD_PACKAGES = sys.stdlib_module_names - {"__main__"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Via(enum.Enum):
    CODE = enum.auto()
    ARGUMENT = enum.auto()
    WRITTEN = enum.auto()  # an argument whose mode lets the task change all that it holds


class Found(NamedTuple):
    name: Name
    value: Any
    via: Via


class Reach:
    def __init__(self, bodies: list[object], arguments: Iterable[Found]) -> None:
        self.arrays: list[Found] = []
        self.residents: list[Found] = []
        self.places: list[Found] = []
        self.is_repeatable = True  # all that it can change can be put back
        self.calls_native_code = False
        self._home = {_package_of(body) for body in bodies} - _NOT_OPENED - {"scipy"}
        self._home -= _STANDARD_PACKAGES
        self._seen: dict[object, object] = {}  # the values keep their ids from being reused
        self._mentioned: set[str] = set()
        self._namespaces: list[Found] = []  # of modules
        self._unmentioned: dict[str, list[Found]] = {}
        self._queue: deque[Found] = deque()
        for argument in arguments:
            self._add(*argument)
        for body in bodies:
            self._add(Name("the body", getattr(body, "__name__", "self")), body, Via.CODE)
        while self._queue and len(self._seen) < MOST_OBJECTS:
            found = self._queue.popleft()
            if isinstance(found.value, Place):
                self._open_place(found)
            elif id(found.value) not in self._seen:
                self._seen[id(found.value)] = found.value
                self._open(*found)
        self.is_repeatable &= not self._queue and self._mentioned.isdisjoint(_UNSEEN_EFFECTS)
        self.calls_native_code |= "ctypes" in self._mentioned

    def _add(self, name: Name, value: object, via: Via) -> None:
        if type(value) not in SCALARS:
            # What is declared comes first, in case that it can be reached in other ways too.
            add = self._queue.appendleft if via is Via.WRITTEN else self._queue.append
            add(Found(name, value, via))

    def _add_if_mentioned(self, key: str, name: Name, value: object, via: Via) -> None:
        if key in self._mentioned or not self._mentioned.isdisjoint(_INTROSPECTION):
            self._add(name, value, via)
        else:
            self._unmentioned.setdefault(key, []).append(Found(name, value, via))

    def _open_place(self, found: Found) -> None:
        if ("place", found.value.key) not in self._seen:
            self._seen["place", found.value.key] = found.value
            self.places.append(found)
            for value in found.value.read():
                self._add(found.name, value, found.via)

    def _open(self, name: Name, value: Any, via: Via) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its __class__
        if issubclass(kind, np.ndarray):
            self._open_array(name, value, via)
        elif issubclass(kind, (*CONTAINERS, tuple, frozenset)):
            self._open_container(name, value, via)
        elif kind is types.FunctionType:
            self._open_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._add(name, getattr(value, "__func__", None), Via.CODE)
            if not isinstance(value.__self__, types.ModuleType):
                self._add(Name("the bound object", "self"), value.__self__, Via.CODE)
        elif issubclass(kind, functools.partial):
            self._add(name, value.func, Via.CODE)
            self._add(Name("the partial's", "args"), value.args, Via.CODE)
            self._add(Name("the partial's", "keywords"), value.keywords, Via.CODE)
        elif kind in (staticmethod, classmethod, property, functools.cached_property):
            for key in ("__func__", "fget", "fset", "func"):
                self._add(name, getattr(value, key, None), Via.CODE)
        elif issubclass(kind, types.ModuleType):
            self._namespaces.append(Found(name, value, Via.CODE))
            self._open_module(name, value, self._mentioned)
        elif issubclass(kind, type):
            self._open_class(name, value)
        elif issubclass(kind, Task):
            for implementation in value._implementations:
                self._add(name, implementation.source, Via.CODE)
            for key in [key for key in vars(value) if not key.startswith("_")]:
                place = places.variable(vars(value), key)
                self._add_if_mentioned(key, name.then(f".{key}"), place, Via.CODE)
        elif not issubclass(kind, _INERT):
            self._open_object(name, value, via)

    def _open_array(self, name: Name, array: Array, via: Via) -> None:
        self.arrays.append(Found(name, array, via))
        for part in parts_of(np.asarray(array)) if array.dtype.hasobject else ():
            if part.dtype == object and not SCALARS.issuperset(map(type, part.flat)):
                self._add_items(name, enumerate(part.flat), ".flat[{}]", via)

    def _open_container(self, name: Name, value: Any, via: Via) -> None:
        if isinstance(value, CONTAINERS):
            self.places.append(Found(name, places.container(value), via))
        with suppress(RuntimeError):  # another thread is changing it
            if not SCALARS.issuperset(map(type, dict.values(value) if _is_dict(value) else value)):
                items = list(dict.items(value) if _is_dict(value) else enumerate(value))
                self._add_items(name, items, "[{!r}]", via)
        self._add(name, type(value), Via.CODE)

    def _add_items(self, name: Name, items: Iterable[tuple[Any, Any]], form: str, via: Via) -> None:
        for key, item in items:
            if type(item) not in SCALARS and len(self._queue) <= MOST_OBJECTS:
                shown = key if type(key) in SCALARS or type(key) is tuple else ...
                self._add(name.then(form.format(shown)), item, via)

    def _open_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        is_library = self._is_library(namespace.get("__name__"))
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            place = places.cell(cell)
            if not is_library or all(map(callable, place.read())):  # as in a decorator's wrapper
                self._add(Name("closure variable", key), place, Via.CODE)
        if is_library:
            return
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(positional, reversed(function.__defaults__ or ()), strict=False)
        for key, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._add(Name("the default of", key), default, Via.CODE)
        owner = Name("attribute", function.__name__)
        self.places.append(Found(owner, places.container(vars(function)), Via.CODE))
        for key in vars(function):
            attribute = owner.then(f".{key}")
            self._add(attribute, places.variable(vars(function), key), Via.CODE)
        global_names, imported, mentioned = _names_in(code)
        for key in global_names:
            self._add(Name("global", key), places.variable(namespace, key), Via.CODE)
        for key in imported:
            self._add(Name("global", key), sys.modules.get(key), Via.CODE)
        self._mention(mentioned - self._mentioned)

    def _mention(self, new: frozenset[str]) -> None:
        self._mentioned |= new
        for key in new if new.isdisjoint(_INTROSPECTION) else list(self._unmentioned):
            self._queue += self._unmentioned.pop(key, ())
        for name, module, _ in self._namespaces if new else ():
            self._open_module(name, module, new)

    def _open_module(self, name: Name, module: types.ModuleType, keys: Iterable[str]) -> None:
        namespace = vars(module)
        if str(namespace.get("__name__")).partition(".")[0] in _NOT_OPENED:
            return
        is_library = self._is_library(namespace.get("__name__"))
        for key in sorted(namespace.keys() & keys):
            value = namespace[key]
            if not is_library:
                self._add(name.then(f".{key}"), places.variable(namespace, key), Via.CODE)
            elif isinstance(value, types.ModuleType):
                self._add(name.then(f".{key}"), value, Via.CODE)
            elif not (callable(value) or isinstance(value, _INERT)):
                self.is_repeatable = False  # such as MPI.COMM_WORLD

    def _open_class(self, name: Name, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_library(base.__module__):
                continue
            for key, value in list(vars(base).items()):
                attribute = Name("class attribute", f"{base.__name__}.{key}")
                if not key.startswith("__") or not key.endswith("__"):
                    place = places.class_attribute(base, key)
                    self._add_if_mentioned(key, attribute, place, Via.CODE)
                elif key in _NEVER_CALLED:
                    self._add_if_mentioned(base.__name__, attribute, value, Via.CODE)
                elif isinstance(value, types.FunctionType):
                    self._add(attribute, value, Via.CODE)

    def _open_object(self, name: Name, value: Any, via: Via) -> None:
        kind = type(value)
        package = _package_of(kind)
        if place := places.generator(value):
            self.places.append(Found(name, place, via))
        elif is_native(value):
            self.calls_native_code = True
            self._add(name, getattr(value, "_objects", None), Via.CODE)
        elif kind.__name__ == "CThunkObject":  # a Python function that ctypes calls back
            self._add(name, tuple(filter(callable, gc.get_referents(value))), Via.CODE)
        elif (array := _as_array(value)) is not None:
            (self.residents if isinstance(array, Resident) else self.arrays).append(
                Found(name, array, via)
            )
        elif package in _NOT_OPENED or kind.__name__ == "_lru_cache_wrapper":
            self.calls_native_code |= package in ("ctypes", "numba")
            for key in ("_arr", "__wrapped__"):  # the first is set by `array.ctypes.data_as`
                self._add(name, _dictionary_of(value).get(key), Via.CODE)
        elif kind is types.SimpleNamespace or not self._is_standard(kind):
            self._open_instance(name, value, via)
        elif package not in _INERT_PACKAGES and kind is not object:
            self.is_repeatable = False  # a file, a queue, an iterator, an event

    def _open_instance(self, name: Name, value: object, via: Via) -> None:
        kind, attributes = type(value), _dictionary_of(value)
        bases = [base for base in kind.__mro__ if not _is_stateless(base)]
        is_library = any(self._is_library(base.__module__) for base in bases)
        owned = {key: places.variable(attributes, key) for key in list(attributes)}
        for base in bases:
            if self._is_standard(base):
                self.is_repeatable = False
            elif "__slots__" in vars(base):
                slots = [d for d in vars(base).values() if type(d) is types.MemberDescriptorType]
                owned |= {slot.__name__: places.slot(value, slot) for slot in slots}
            elif _is_compiled(base) and _package_of(base) not in _INERT_PACKAGES:
                self.is_repeatable = False
        self.places.append(Found(name, places.container(attributes), Via.CODE))
        self._add(name, kind, Via.CODE)
        for key, place in owned.items():
            if via is Via.WRITTEN or is_library:
                self._add(name.then(f".{key}"), place, via if via is Via.WRITTEN else Via.CODE)
            else:
                self._add_if_mentioned(key, name.then(f".{key}"), place, via)

    def _is_standard(self, kind: type) -> bool:
        return _package_of(kind) in _STANDARD_PACKAGES and self._is_library(kind.__module__)

    def _is_library(self, module: object) -> bool:
        name = str(module)
        return name.partition(".")[0] not in self._home and _is_installed(name)


@functools.cache
def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    package = module.partition(".")[0]
    if module == "__main__" or package == "starloom" or not isinstance(path, str):
        return package == "starloom" or package in _STANDARD_PACKAGES
    return path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)


def _is_stateless(base: type) -> bool:
    mixins = ("abc", "typing", "collections.abc", "contextlib")
    return base in (object, types.SimpleNamespace) or base.__module__ in mixins


def _is_compiled(kind: type) -> bool:
    """Whether its instances keep state in C, beyond a dictionary and weak references."""
    inherited = (kind.__base__ or object).__basicsize__
    return not kind.__flags__ & _MADE_AT_RUN_TIME or kind.__basicsize__ > inherited + 16


def _dictionary_of(value: object) -> dict[str, Any]:
    with suppress(AttributeError):
        if type(found := object.__getattribute__(value, "__dict__")) is dict:
            return found
    return {}


def _as_array(value: Any) -> Array | Resident | None:
    with suppress(Exception):  # such as a tensor that needs a gradient, or a released view
        if issubclass(type(value), ctypes.Array | memoryview):
            return np.asarray(memoryview(value))
        return adopt(value)
    return None


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
    """The globals that it uses, the modules that it imports, and all names that it mentions."""
    instructions = list(dis.get_instructions(code))
    global_names = [i.argval for i in instructions if i.opname in _GLOBAL_OPERATIONS]
    imported = [i.argval for i in instructions if i.opname == "IMPORT_NAME"]
    mentioned = {*code.co_names, *code.co_freevars}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_imported, inner_mentioned = _names_in(constant)
            global_names += inner_globals
            imported += inner_imported
            mentioned |= inner_mentioned
    return tuple(dict.fromkeys(global_names)), tuple(imported), frozenset(mentioned)
