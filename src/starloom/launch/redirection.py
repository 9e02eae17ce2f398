"""Makes `import numpy` give `starloom.numpy` in the program's own modules, and in no others.

This does without `pathlib`, whose import would take longer than the rest of the launcher's.
"""

import builtins
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from types import ModuleType
from typing import Any, Self, TypeVar

_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")
_STANDARD_LIBRARY = os.path.dirname(os.path.abspath(os.__file__))

_Function = TypeVar("_Function", bound=Callable[..., object])


def redirect_numpy(folders: Iterable[str | os.PathLike[str]] | None = None) -> "Redirection":
    """Redirects the import statements that run from now on, here and in child processes.

    By default that is in the script and in each module that is not installed. With `folders`, it is
    in exactly the files at or below those paths, installed or not. The result is a context manager
    that ends the redirection.
    """
    if isinstance(folders, str):
        raise TypeError("folders is a list of paths, and not one path")
    return Redirection(None if folders is None else [os.path.realpath(each) for each in folders])


def _hidden_from_warnings(function: _Function) -> _Function:
    """A module that warns on import names its importer, and `warnings` skips only such files."""
    function.__code__ = function.__code__.replace(co_filename="<starloom importlib._bootstrap>")
    return function


class Redirection:
    """Wraps `builtins.__import__`, since only that is told who imports a module that is loaded."""

    def __init__(self, folders: list[str] | None) -> None:
        self._folders = folders
        self._is_active = True
        self._covers_file = cache(self._decide)
        self._spawners: set[str] = set()
        self._usual = builtins.__import__
        builtins.__import__ = self._import
        self._reach_children()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_active = False
        if builtins.__import__ == self._import:  # an open runtime's wrapper may lie on top
            builtins.__import__ = self._usual

    def __reduce__(self) -> tuple[object, ...]:
        """The process that unpickles this is redirected too."""
        return Redirection, (self._folders,)

    @_hidden_from_warnings
    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        try:
            # The real import comes first: it loads NumPy's submodules, and raises NumPy's errors.
            module = self._usual(name, globals, locals, fromlist, level)
            # C code imports with its caller's globals too, but gives a list and no statement does.
            if isinstance(fromlist, list):
                return module
            if fromlist and "spawn" in fromlist:
                self._reach_children()
            if level or name.partition(".")[0] != "numpy" or not self._covers(globals):
                return module
            if "._" not in name:
                ours = self._usual(f"starloom.{name}", None, None, fromlist or ())
            elif fromlist:
                return module
            else:
                ours = self._usual("starloom.numpy")
            return ours if fromlist else sys.modules["starloom.numpy"]
        except BaseException as error:
            # A bare `raise` does not put this frame back into the traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def _covers(self, importer: Mapping[str, object] | None) -> bool:
        if not self._is_active or not isinstance(importer, dict):
            return False
        name, file = importer.get("__name__"), importer.get("__file__")
        is_script = name in ("__main__", "__mp_main__") and importer.get("__spec__") is None
        if is_script and self._folders is None:
            return True
        return isinstance(file, str) and self._covers_file(file, str(name).partition(".")[0])

    def _decide(self, file: str, package: str) -> bool:
        if package == "starloom":
            return False
        if self._folders is not None:
            return any(_lies_in(os.path.realpath(file), folder) for folder in self._folders)
        return package != "numpy" and not _is_installed(os.path.abspath(file), package)

    def _reach_children(self) -> None:
        """Called when one of these modules may be new, since importing them here takes too long."""
        for name in _SPAWNERS:
            spawner: Any = sys.modules.get(name)
            if name not in self._spawners and hasattr(spawner, "get_preparation_data"):
                self._spawners.add(name)
                spawner.get_preparation_data = self._sent_with(spawner.get_preparation_data)

    def _sent_with(self, usual: Callable[..., dict[str, object]]) -> Callable[..., object]:
        """A child unpickles this data before it imports the main module, and ignores other keys."""

        @wraps(usual)
        def get_preparation_data(name: str, *args: object, **kwargs: object) -> object:
            data = usual(name, *args, **kwargs)
            if self._is_active:
                data[f"starloom {id(self)}"] = self
                if name == "ignore":  # a fork server gets no pickle, so its children import instead
                    data.pop("init_main_from_path", None)
            return data

        return get_preparation_data


def _lies_in(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _is_installed(file: str, package: str) -> bool:
    parts = file.split(os.sep)
    if _lies_in(file, _STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & {*parts}:
        return True
    tops = (depth for depth, part in enumerate(parts) if part.partition(".")[0] == package)
    return any(_is_recorded(os.sep.join(parts[:top]), "/".join(parts[top:])) for top in tops)


def _is_recorded(folder: str, file: str) -> bool:
    """`pip install --target` uses any folder, even the script's, but lists what it wrote there."""
    with suppress(OSError):
        for name in (name for name in os.listdir(folder) if name.endswith(".dist-info")):
            with suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
                if os.fsencode(f"\n{file},") in b"\n" + record.read():
                    return True
    return False
