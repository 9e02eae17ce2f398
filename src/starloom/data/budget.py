"""The budget for the host memory that the runtime owns. `native/pool/spill.hpp` enforces it."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from starloom import _core
from starloom.devices import cgroups
from starloom.text import parse_size

_LEAST_LEFT = 256 << 20  # for Python, libraries and plain arrays


class Budget(NamedTuple):
    bytes: int | None = None  # None for the default
    folder: str | None = None
    sharers: int = 1  # processes that divide the machine's memory
    applies: bool = True


class Traffic(NamedTuple):
    """The first three are sums since the process started."""

    written_bytes: int
    read_bytes: int
    seconds: float
    spilled_bytes: int
    resident_bytes: int  # of those


_imposed: dict[object, Budget] = {}


def impose(budget: Budget) -> Callable[[], None]:
    """It holds for the whole process until the result is called, or a later one is imposed."""
    _imposed[key := object()] = budget
    _apply()
    return partial(_lift, key)


@cache
def ensure_default() -> None:
    _apply()


def traffic() -> Traffic:
    return Traffic(*_core.spill_totals())


def checked_folder(name: str, folder: str | os.PathLike[str]) -> str:
    """An absolute path, since the program may change its working folder."""
    os.makedirs(path := os.path.abspath(folder), 0o700, exist_ok=True)
    if not os.access(path, os.W_OK | os.X_OK):
        raise PermissionError(f"{name} must be a folder that can be written, and {path} is not")
    return path


def _lift(key: object) -> None:
    del _imposed[key]
    _apply()


@cache
def _from_environment() -> Budget:
    size, folder = (os.environ.get(f"STARLOOM_{name}") for name in ("MEMORY", "SPILL_DIR"))
    return Budget(
        parse_size("STARLOOM_MEMORY", size) if size else None,
        checked_folder("STARLOOM_SPILL_DIR", folder) if folder else None,
    )


def limit_bytes() -> int:
    return _apply()


def scratch_folder() -> str | None:
    """For other large files of this process alone."""
    return next((each for each in _folders(_in_force().folder) if os.access(each, os.W_OK)), None)


def _in_force() -> Budget:
    size, folder, sharers, applies = _from_environment()
    for each in _imposed.copy().values():
        size, folder = each.bytes or size, each.folder or folder
        sharers, applies = max(each.sharers, sharers), each.applies
    return Budget(size, folder, sharers, applies)


def _folders(chosen: str | None) -> list[str]:
    usual = [os.environ.get("TMPDIR"), "/var/tmp", "/tmp", os.environ.get("HOME")]
    return [chosen] if chosen else [os.path.abspath(each) for each in usual if each]


def _apply() -> int:
    size, folder, sharers, applies = _in_force()
    limit = cgroups.usable_memory() // sharers
    chosen = size or max(limit - max(limit // 8, _LEAST_LEFT), limit // 2)
    cache_bytes = max(limit - chosen, 0) // 2
    _core.set_memory_budget(
        chosen if applies else None,
        bool(size),
        [*map(os.fsencode, _folders(folder))],
        not folder,
        cache_bytes,
    )
    return chosen


os.register_at_fork(before=_core.copy_spilled_for_child)
