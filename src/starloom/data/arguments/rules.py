"""Decides how objects of a type are opened. The extension asks once for each type."""

import enum
import functools
import numbers
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np

from starloom.data.arguments import generators
from starloom.data.arguments.code import is_own_function
from starloom.data.arguments.kinds import CONSTANT, HANDLE, Kind, Rule
from starloom.data.arguments.objects import copy_of, has_hidden_state, visible_parts
from starloom.data.arguments.origins import is_own, is_own_class, package_of
from starloom.data.arguments.registry import as_defaults, register, registered
from starloom.data.foreign import is_foreign

_PLAIN = (numbers.Number, np.number, np.bool_, np.datetime64, str, bytes, slice, range)
# The classes of these packages, and their subclasses, are made to be shared.
_SHARED = frozenset([
    "_asyncio", "_contextvars", "_io", "_queue", "_socket", "_thread", "_weakrefset", "asyncio",
    "concurrent", "contextvars", "io", "logging", "multiprocessing", "queue", "socket", "sqlite3",
    "ssl", "subprocess", "tempfile", "threading", "unittest", "weakref",
])  # fmt: skip
# The objects of these hold connections, compiled code or caches, and no data of the program's.
_NOT_OPENED = frozenset([
    "_ctypes", "_pytest", "cffi", "_cffi_backend", "ctypes", "cuda", "cupy", "cupy_backends",
    "cupyx", "distributed", "h5py", "jax", "jaxlib", "matplotlib", "mpi4py", "nanobind", "netCDF4",
    "numba", "pyopencl", "pytest", "pytools", "rich", "tqdm", "triton", "typing", "zarr",
])  # fmt: skip
_HASHES = frozenset({"_hashlib", "_blake2", "_sha3"})
_HAS_GC = 1 << 14  # Py_TPFLAGS_HAVE_GC
_ENUM_WITH_METHODS = Rule(Kind.CUSTOM, lambda _: (), by_reference=True, has_members=True)

register("starloom.energy.Meter", HANDLE)


def rule_of_type(kind: type, is_buffer: bool) -> Rule:
    package = package_of(kind.__module__)
    if issubclass(kind, enum.Enum):
        return _ENUM_WITH_METHODS if _has_own_methods(kind) else CONSTANT
    is_plain = issubclass(kind, _PLAIN) and not (is_own_class(kind) and kind.__dictoffset__)
    if (rule := registered(kind)) is None and (package == "starloom" or is_plain):
        return CONSTANT
    if kind is np.ufunc or kind is type(np.sum):
        return CONSTANT
    if rule is None or package != "starloom":
        _register_built_in_rules()
        rule = registered(kind)
    if issubclass(kind, tuple) and hasattr(kind, "n_fields"):
        return CONSTANT  # a record that only C can make, such as a time
    rule = rule or _rule_by_traits(kind, is_buffer)
    return rule._replace(has_members=any(map(is_own_class, kind.__mro__)))


@functools.cache
def _register_built_in_rules() -> None:
    """This is put off, since most programs pass only arrays and numbers."""
    with as_defaults():
        from starloom.data.arguments import arrays, callables, containers, libraries  # noqa: F401


def _rule_by_traits(kind: type, is_buffer: bool) -> Rule:
    """For a class that nobody has registered."""
    package, is_library = package_of(kind.__module__), not is_own_class(kind)
    bases = {package_of(base.__module__) for base in kind.__mro__ if not is_own_class(base)}
    if is_foreign(kind):
        return Rule(Kind.FOREIGN)
    is_pointer = hasattr(kind, "contents")  # of ctypes
    if is_buffer and not _has_call(kind) and not is_pointer:
        from starloom.data.arguments.arrays import BUFFER

        return BUFFER
    if kind is object or issubclass(kind, BaseException) or not _SHARED.isdisjoint(bases):
        return HANDLE
    if is_library and package in _NOT_OPENED and not is_pointer:
        return HANDLE
    is_hidden = has_hidden_state(kind)
    if is_hidden and hasattr(kind, "__next__"):
        return generators.ITERATOR
    if package in _HASHES:
        return generators.STATEFUL
    # A library that hashes its objects by value says that they never change.
    hashes_value = kind.__hash__ is not None and kind.__hash__ is not object.__hash__
    holds_data = hasattr(kind, "__dataclass_fields__") or is_pointer
    if is_library and hashes_value and not holds_data:
        return CONSTANT
    if is_hidden:
        if not kind.__dictoffset__ and not kind.__flags__ & _HAS_GC:
            return HANDLE
        return Rule(Kind.CUSTOM, visible_parts, by_reference=True, is_mutable=True)
    # A copy would close what the original still uses, or be a second one of a singleton.
    is_unique = hasattr(kind, "__del__") or (is_library and isinstance(kind.__new__, FunctionType))
    # In a cycle, a copy may become a key before it has its own parts.
    blank = copy_of if hashes_value else None
    return Rule(
        Kind.INSTANCE,
        blank=_blank_namespace if issubclass(kind, SimpleNamespace) else blank,
        by_reference=is_unique,
        is_mutable=True,
        has_dict=kind.__dictoffset__ != 0,
        host_only=is_library and kind is not SimpleNamespace,
    )


def _has_own_methods(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(is_own_function(getattr(member, "fget", member)) for member in members)


def _has_call(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


def _blank_namespace(original: SimpleNamespace) -> object:
    return SimpleNamespace.__new__(type(original))


def rule_of_namespace(space: object) -> Rule:
    """For a module, or for a class itself and not its instances."""
    if isinstance(space, type):
        is_opened = is_own_class(space) and not issubclass(space, enum.Enum)
        return Rule(Kind.NAMESPACE, has_members=True) if is_opened else CONSTANT
    name = vars(space).get("__name__") if isinstance(space, ModuleType) else None
    drawn = generators.used_by(space) if name else ()
    if drawn:
        return Rule(Kind.GENERATOR, lambda _: generators.state_of(drawn[0]))
    return Rule(Kind.NAMESPACE) if is_own(name) else CONSTANT
