"""Makes `starloom.numpy` and its submodules from NumPy's own, one name at a time."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from starloom.arrays import Array, classes, libraries
from starloom.arrays.flat import Flat
from starloom.arrays.functions import function_for, is_function

_PREFIX = "starloom."
_GENERATORS = "Generator RandomState SeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64"
_SPECIAL = {
    "numpy.ndarray": lambda _: classes.ndarray,
    "numpy.flatiter": lambda _: Flat,
    "numpy.nditer": function_for,  # it writes only to plain arrays
    **dict.fromkeys(["numpy.mgrid", "numpy.ogrid", "numpy.r_", "numpy.c_"], classes.indexed),
    **{f"numpy.random.{name}": classes.generator_class for name in _GENERATORS.split()},
    "numpy.random.default_rng": lambda _: classes.default_rng,
}


def reflect(module: ModuleType, real: ModuleType) -> None:
    path = module.__name__.removeprefix(_PREFIX)

    def get(name: str) -> object:
        value = getattr(real, name)
        if name[0] != "_":
            vars(module)[name] = value = _counterpart(f"{path}.{name}", value)
        return value

    vars(module).update(__getattr__=get, __dir__=lambda: dir(real))
    if "__all__" not in vars(real):
        vars(module)["__all__"] = [name for name in vars(real) if name[0] != "_"]


def _namespace(_: object, *, api_version: Any = None) -> object:
    np.empty(0).__array_namespace__(api_version=api_version)  # it refuses an unknown one
    return _counterpart("numpy", np)


def _counterpart(path: str, value: Any) -> object:
    if path in _SPECIAL:
        return _SPECIAL[path](value)  # type: ignore[operator]
    if isinstance(value, ModuleType):
        if not _is_public(value.__name__):
            return value
        return import_module(_PREFIX + path)  # outside starloom
    is_numpys = is_function(value) and _is_public(getattr(value, "__module__", None) or "numpy", 1)
    return function_for(value) if is_numpys else value


def _is_public(name: str, depth: int | None = None) -> bool:
    parts = name.split(".")[:depth]
    return parts[0] == "numpy" and not any(part.startswith("_") for part in parts)


class _Importer:
    """A private module stays NumPy's own."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        real = self._real(name) if name.startswith(f"{_PREFIX}numpy.") else None
        return real and ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def _real(self, name: str) -> Any:
        path = name.removeprefix(_PREFIX)
        parent, _, last = path.rpartition(".")
        alias = vars(sys.modules.get(parent, np)).get(last)  # such as `numpy.emath`
        if isinstance(alias, ModuleType):
            return alias
        return find_spec(path) and import_module(path)  # outside starloom

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        real = self._real(module.__name__)
        if _is_public(module.__name__.removeprefix(_PREFIX)):
            module.__doc__ = real.__doc__
            reflect(module, real)
        else:
            sys.modules[module.__name__] = real


sys.meta_path.append(_Importer())
libraries.watch()
Array.__array_namespace__ = _namespace  # type: ignore[method-assign, assignment]
