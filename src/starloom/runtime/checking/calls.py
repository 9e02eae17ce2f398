"""One call of a task, as the caller made it."""

import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from starloom.runtime import _core
from starloom.runtime.checking.byte_sets import Array
from starloom.runtime.checking.company import Activity
from starloom.runtime.checking.findings import Name, Site
from starloom.runtime.checking.ports import MOST_NESTING, Port, leaves, writes
from starloom.runtime.checking.reach import Found, Reach, Via
from starloom.runtime.checking.twins import Twin
from starloom.runtime.data import Data
from starloom.runtime.foreign import Resident, adopt
from starloom.runtime.modes import Mode
from starloom.runtime.tasks import Task

# Their routines wait before they return, and their kernels are not the program's to mend.
_LIBRARIES = ("starloom.linalg.", "starloom.mpi.")
_SCOPE_BYTES = 4 << 20


class Given(NamedTuple):
    name: Name
    mode: Mode | None
    array: Array
    is_visible: bool  # the program can touch it without `acquire`


class Call:
    def __init__(
        self,
        callable: _core.Callable,
        twin: Twin,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        serial: int,
    ) -> None:
        self.task: Task[Any] = callable._task  # type: ignore[assignment]
        self.twin, self.serial, self.allowed_kinds = twin, serial, callable._allowed_kinds
        self.caller = threading.current_thread()
        self.is_from_library = is_library(frame)
        while frame and frame.f_back and _module_of(frame).startswith("starloom."):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
        self.site = Site(twin.name, line)

        self.plan = plan = twin.plan(len(args), tuple(kwargs))
        given = [*args, *kwargs.values()]
        self.names = [Name("argument", _parameter_in(slot.label)) for slot in plan.slots]
        self.modes = [slot.mode for slot in plan.slots]
        self._values = [s.default if s.source < 0 else given[s.source] for s in plan.slots]
        self._leaves = [  # now, since the caller may refill its containers
            (name, mode, leaf)
            for outer, mode, value in zip(self.names, self.modes, self._values, strict=True)
            for name, leaf in leaves(outer, value)
        ]
        self.reach = Reach([], ()) if self.is_from_library else self._explore()
        self.in_scope = _arrays_in_scope(frame) if self.reach.calls_native_code else []

        self.activity: Activity | None = None  # once its body has started
        self.is_late = False  # the caller has stopped waiting for it
        self._is_pinned = False
        self._lock = threading.Lock()

    def stop_waiting(self, even_if_pinned: bool = False) -> bool:
        with self._lock:
            self.is_late |= even_if_pinned or not self._is_pinned
            return self.is_late

    def pin_caller(self) -> bool:
        """Make the caller wait to the end, unless it has gone on already."""
        with self._lock:
            self._is_pinned = not self.is_late
            return self._is_pinned

    def arrays(self, shows_results: bool) -> list[Given]:
        """Those on the host, including the values of futures that are done."""
        return [
            Given(name, mode, array, is_visible and (shows_results or not is_result))
            for outer, mode, leaf in self._leaves
            for name, array, is_visible, is_result in host_arrays(outer, leaf)
        ]

    def takes_futures(self) -> bool:
        return any(isinstance(leaf, _core.Future) for _, _, leaf in self._leaves)

    def has_resident(self) -> bool:
        return any(isinstance(_adopted(leaf), Resident) for _, _, leaf in self._leaves)

    def copied_containers(self) -> set[int]:
        """The ids of those that the task gets a copy of, so that the caller may refill them."""
        copied: set[int] = set()

        def holds_data(value: Any, depth: int) -> bool:
            if not isinstance(value, list | tuple | dict):
                return isinstance(value, _core.Future | Data) or _adopted(value) is not None
            items = list(value.values() if isinstance(value, dict) else value)
            verdicts = [holds_data(item, depth + 1) for item in items if depth < MOST_NESTING]
            copied.update([id(value)] if any(verdicts) else [])
            return any(verdicts)

        for mode, value in zip(self.modes, self._values, strict=True):
            if not writes(mode):
                holds_data(value, 0)
        return copied

    def _explore(self) -> Reach:
        results = [(n, m, v._outcome) for n, m, v in self._leaves if isinstance(v, _core.Future)]
        arguments = [
            Found(name, value, Via.WRITTEN if writes(mode) else Via.ARGUMENT)
            for name, mode, value in (
                *zip(self.names, self.modes, self._values, strict=True),
                *results,
            )
            if not isinstance(value, BaseException)
        ]
        bodies: list[object] = []
        for implementation in self.task._implementations:
            bodies += [
                implementation.native.owner if implementation.native else implementation.source
            ]
        reach = Reach(bodies, arguments)
        tracked = {(given.name, id(given.array)) for given in self.arrays(True)}
        reach.arrays = [a for a in reach.arrays if (a.name, id(a.value)) not in tracked]
        reach.calls_native_code |= any(each.native for each in self.task._implementations)
        return reach


def is_library(caller: FrameType | None) -> bool:
    return _module_of(caller).startswith(_LIBRARIES)


def host_arrays(name: Name, value: Any, depth: int = 0) -> Iterator[tuple[Name, Array, bool, bool]]:
    """Each with whether the program can touch it directly, and whether it is a task's result."""
    for inner, leaf in leaves(name, value):
        if isinstance(leaf, _core.Future):
            outcome = leaf._outcome if depth < MOST_NESTING else None
            for within, array, is_visible, _ in host_arrays(inner, outcome, depth + 1):
                yield within, array, is_visible, True
        elif isinstance(leaf, Data):
            if leaf._array is not None:
                yield inner, leaf._array, False, False
        elif isinstance(adopted := _adopted(leaf), np.ndarray):
            yield inner, adopted, True, False


def _adopted(value: Any) -> Array | Resident | None:
    if isinstance(value, np.ndarray):
        return value
    is_foreign = hasattr(type(value), "__dlpack__") or hasattr(type(value), "with_queue")
    return adopt(value) if is_foreign else None


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _parameter_in(label: str) -> str:
    name = label.rpartition(" argument ")[2]
    return name.strip("'") if name.startswith("'") else f"args[{name}]"


def _arrays_in_scope(frame: FrameType | None) -> list[Port]:
    """Native code may have kept the address of any array, so the caller's are watched."""
    variables = {**frame.f_globals, **frame.f_locals} if frame else {}
    arrays = [(key, value) for key, value in variables.items() if type(value) is np.ndarray]
    ports, room = [], _SCOPE_BYTES
    for key, array in sorted(arrays, key=lambda pair: pair[1].nbytes):
        if (room := room - array.nbytes) >= 0:
            ports.append(Port(Name("the caller's", key), None, array, None))
    return ports
