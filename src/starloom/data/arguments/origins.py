"""Tells the program's own code from that of installed libraries, which is not looked into."""

import os
import sys
from types import FrameType

from starloom import _core

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_STARLOOM = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE

_programs: set[str] = set()  # installed packages that define tasks


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def note_program(module: object) -> None:
    """`sl.task` calls this: a package that defines tasks counts as the program's own."""
    package = package_of(module)
    if package != "starloom" and package not in sys.stdlib_module_names and not is_own(module):
        _programs.add(package)
        _core.forget_rules()


def is_own_file(path: str, module: object) -> bool:
    if path.startswith(_STARLOOM):
        return False
    installed = path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages" + os.sep in path
    return not installed or module == "__main__" or package_of(module) in _programs


def is_own_frame(frame: FrameType) -> bool:
    return is_own_file(frame.f_code.co_filename, frame.f_globals.get("__name__"))


def is_own(module: object) -> bool:
    """Whether the module with this name is the program's."""
    package = package_of(module)
    loaded = sys.modules.get(str(module)) or sys.modules.get(package)
    path = getattr(loaded, "__dict__", {}).get("__file__")
    if isinstance(path, str):
        return is_own_file(path, module) and not path.endswith(".so")
    return package not in sys.stdlib_module_names and package != "starloom"


def is_own_class(kind: type) -> bool:
    # A class that exec() made, with no module of its own, passes for a built-in one.
    is_built_in = not kind.__flags__ & HEAP_TYPE
    return not is_built_in and (kind.__module__ == "builtins" or is_own(kind.__module__))
