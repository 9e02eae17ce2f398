"""Keeps code that was written for plain arrays working. See native/python/arrays/callers.hpp."""

import builtins
import enum
import sys
from functools import wraps
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from starloom._core import arrays as native
from starloom.arrays.functions import wrap
from starloom.data.arguments.origins import is_own, package_of

# These hand their argument to C code that takes only a plain array, or mistakes any other.
_STRICT = {
    "h5py": [
        f"Dataset.{name}" for name in ("__getitem__", "__setitem__", "read_direct", "write_direct")
    ],
    "netCDF4": ["Variable.__setitem__"],
    "numpy.random": ["Generator.shuffle", "RandomState.shuffle", "shuffle"],
    "scipy.sparse.linalg": ["SuperLU.solve"],
}


class Audience(enum.IntEnum):
    AWARE = 0
    UNAWARE = 1  # one of the program's own modules
    LIBRARY = 2


_AUDIENCES = {
    "functools": Audience.UNAWARE,  # `singledispatch` may have been given NumPy's class
    "pandas.core.construction": Audience.AWARE,  # it would keep what it takes for a plain array
}


def audience_of(names: dict[str, object]) -> int | None:
    """For the globals of a module. None if that is not loaded, and so may be one of very many."""
    name = str(names.get("__name__"))
    if getattr(sys.modules.get(name), "__dict__", None) is not names:
        return None
    if package_of(name) in (*sys.stdlib_module_names, "starloom") or _uses_ours(names):
        return int(_AUDIENCES.get(name, Audience.AWARE))
    return int(_AUDIENCES.get(name, Audience.UNAWARE if is_own(name) else Audience.LIBRARY))


def _uses_ours(names: dict[str, Any]) -> bool:
    return any(
        type(value) is native.Function
        or (type(value) is ModuleType and package_of(value.__name__) == "starloom")
        for value in names.copy().values()
    )


def adapt_class(kind: type) -> None:
    """NumPy takes only a plain array from `__array__`, which now has sl.Arrays to give."""
    method = vars(kind).get("__array__")
    if not isinstance(method, FunctionType) or not _uses_ours(method.__globals__):
        return

    @wraps(method)
    def __array__(*args: Any, **options: Any) -> Any:
        array = method(*args, **options)
        return native.expose(array, False) if type(array) is native.Array else array

    type.__setattr__(kind, "__array__", __array__)


def _adapt_package(package: ModuleType) -> None:
    for path in _STRICT.pop(package.__name__, ()):
        kind, _, name = path.rpartition(".")
        owner = getattr(package, kind, None) if kind else package
        if original := getattr(owner, "__dict__", {}).get(name):
            adapted = wrap(original, is_method=bool(kind), gives_plain=True)
            (native.replace_method if kind else setattr)(owner, name, adapted)  # type: ignore[arg-type]


class _ImportWatcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _STRICT else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _AdaptingLoader(name, spec.origin)
        return spec


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt_package(module)


def watch() -> None:
    builtins.__build_class__ = native.watching_classes(builtins.__build_class__)
    sys.meta_path.insert(0, _ImportWatcher())
    for name in _STRICT.keys() & sys.modules.keys():
        _adapt_package(sys.modules[name])
