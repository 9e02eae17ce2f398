"""Lets a forked child import the libraries that its parent's other threads were importing.

The child has no such threads, so their imports never end, and whoever needs the same module waits
for ever on its lock. Starloom imports much on first use, so opening a runtime would.
"""

import os
import sys
import time
from _thread import get_ident
from importlib import _bootstrap

_LONGEST_WAIT_S = 3.0


def _is_library(name: str) -> bool:
    """False for the program's own modules, whose import may last as long as the program."""
    if name not in sys.modules or name.partition(".")[0] in (*sys.stdlib_module_names, "starloom"):
        return True
    return "-packages" in str(getattr(sys.modules[name], "__file__", ""))


def _imports_of_other_threads() -> list[str]:
    locks = getattr(_bootstrap, "_module_locks", {}).copy()
    return [
        name
        for name, reference in locks.items()
        if (lock := reference()) and lock.owner not in (None, get_ident()) and _is_library(name)
    ]


def _wait_for_imports() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while _imports_of_other_threads() and time.monotonic() < deadline:
        time.sleep(0.002)


def _abandon_imports() -> None:
    """In the child: undo the imports that had not ended by the fork, as if they had failed."""
    for name in _imports_of_other_threads():
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    locks = getattr(_bootstrap, "_module_locks", {})
    for name, reference in locks.copy().items():
        if getattr(reference(), "owner", None) != get_ident() and _is_library(name):
            locks.pop(name, None)


os.register_at_fork(before=_wait_for_imports, after_in_child=_abandon_imports)
