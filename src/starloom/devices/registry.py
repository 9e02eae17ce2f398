"""The kinds of device that this process knows.

Native code knows a kind by its number, and a set of kinds by a mask of such bits. Numbers follow
the order of registration, so only names may go into a file, a pickle or a message.
"""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from starloom.devices.base import BackEnd

B = TypeVar("B", bound=type[BackEnd])

_MOST_KINDS = 16  # kKindCount in native code
ALL_KINDS = 2**_MOST_KINDS - 1

_lock = threading.Lock()  # for writers of the two tables, which only grow
_numbers = {"cpu": 0}
_back_ends: dict[str, BackEnd] = {}
on_register: list[Callable[[], None]] = []


def register(back_end: B) -> B:
    """Add a kind of device, for the life of the process. It also works as a class decorator."""
    if not (isinstance(back_end, type) and issubclass(back_end, BackEnd)):
        raise TypeError(f"register() takes a subclass of sl.devices.BackEnd, not {back_end!r}")
    kind = getattr(back_end, "kind", None)
    # A worker's name is its kind and a number, so a kind can't end in a digit.
    if not (isinstance(kind, str) and re.fullmatch(r"[a-z]([a-z0-9_]*[a-z])?", kind)):
        raise ValueError(f"a kind is a lower-case name that ends in a letter, not {kind!r}")
    instance = back_end()
    with _lock:
        if type(_back_ends.get(kind)) is back_end:
            return back_end
        if kind in _numbers:
            raise ValueError(f"the device kind {kind!r} is registered already")
        if len(_numbers) == _MOST_KINDS:
            raise ValueError(f"{kind!r} can't be added: a process has at most {_MOST_KINDS} kinds")
        _numbers[kind], _back_ends[kind] = len(_numbers), instance
    for callback in on_register:
        callback()
    return back_end


def back_ends() -> dict[str, BackEnd]:
    """Those registered so far, by kind."""
    return _back_ends.copy()


def installed() -> dict[str, Any]:
    """The entry points of installed back ends, by kind. Finding them takes tens of milliseconds."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group="starloom.devices")}


def number_of(kind: object) -> int:
    """An installed back end is loaded when its kind is first named. Raises ValueError."""
    if isinstance(kind, str) and kind in _numbers:
        return _numbers[kind]
    points = installed()
    if not (isinstance(kind, str) and kind in points):
        choices = ", ".join(map(repr, _numbers | points))
        raise ValueError(f"unknown device kind {kind!r:.60}; choose from {choices}")
    try:
        if (loaded := register(points[kind].load())).kind != kind:
            raise ValueError(f"its kind is {loaded.kind!r}")
    except Exception as error:
        what = f"the back end {points[kind].value} for {kind!r}"
        raise ValueError(f"{what} does not load: {error}") from error
    return _numbers[kind]


def back_end_of(kind: object) -> BackEnd:
    """Raises ValueError unless it is a kind of accelerator."""
    if number_of(kind) == 0:
        raise ValueError("'cpu' is not a kind of accelerator")
    return _back_ends[str(kind)]


def mask_of(kinds: Iterable[str]) -> int:
    return sum({1 << number_of(kind) for kind in kinds})


def kinds_in(mask: int = ALL_KINDS) -> list[str]:
    return [kind for kind, number in _numbers.copy().items() if mask >> number & 1]
