"""Remembers arguments that pass by reference, to notice a change before the program waits.

They never have a copy elsewhere, so any wait is taken to hand them all back.
"""

import threading
from collections.abc import Callable
from functools import partial

from starloom.runtime.checking import findings
from starloom.runtime.checking.byte_sets import Array, bytes_of
from starloom.runtime.checking.calls import Call
from starloom.runtime.checking.findings import Name, Site
from starloom.runtime.checking.places import Contents, same_contents
from starloom.runtime.checking.reach import Reach, Via
from starloom.runtime.errors import CheckError

_MOST_HELD = 1024  # older ones get a last look, so that their memory can be freed

_Held = tuple[Site, Name, Callable[[], Contents], Contents]


class Objects:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[object, _Held] = {}

    def hold(self, call: Call) -> list[CheckError]:
        readers: dict[object, tuple[Name, Callable[[], Contents]]] = {}
        places = [p for p in call.reach.places if p.via is not Via.CODE]
        copied = call.copied_containers() if places else set()
        for name, place, _ in places:
            if place.key not in copied:
                readers[place.key] = name, place.read
        for name, array, via in call.reach.arrays:
            if via is not Via.CODE and array.flags.writeable:
                readers[id(array)] = name, partial(_checksum, array)
        with self._lock:
            for key, (name, read) in readers.items():
                self._held[key] = (call.site, name, read, read())
            surplus = len(self._held) - _MOST_HELD
            return self._release(list(self._held)[:surplus]) if surplus > _MOST_HELD else []

    def release(self, reach: Reach | None = None) -> list[CheckError]:
        """What a body is about to be able to change, or all."""
        with self._lock:
            if reach is None:
                return self._release(list(self._held))
            keys = [place.key for _, place, _ in reach.places]
            return self._release([*keys, *(id(array) for _, array, _ in reach.arrays)])

    def release_arrays(self) -> list[CheckError]:
        """Before a task writes arrays, any of which may be a view of one in an object."""
        with self._lock:
            return self._release([k for k, held in self._held.items() if type(held[2]) is partial])

    def _release(self, keys: list[object]) -> list[CheckError]:
        released = [self._held.pop(key) for key in keys if key in self._held]
        changed = {
            (site, name.path.partition(".")[0].partition("[")[0]): name
            for site, name, read, before in reversed(released)
            if not same_contents(read(), before)
        }
        return [findings.changed_object(site, name) for (site, _), name in changed.items()]


def _checksum(array: Array) -> Contents:
    return (bytes_of(array).checksum(),)
