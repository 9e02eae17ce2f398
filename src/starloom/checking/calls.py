"""One call of a task, as the caller made it."""

import threading
from types import FrameType
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.company import Activity
from starloom.checking.effects import calls_native_code
from starloom.checking.findings import Name, Site
from starloom.checking.nodes import Node, nodes_from
from starloom.checking.ports import Port
from starloom.checking.twins import Twin
from starloom.tasks.task import Task

# Their routines wait before they return, and their kernels are not the program's to mend.
_LIBRARIES = ("starloom.linalg.", "starloom.mpi.")
_SCOPE_BYTES = 4 << 20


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
        self.task: Task[Any] = _core.task_of(callable)
        self.twin, self.serial, self.allowed_kinds = twin, serial, _core.options_of(callable)[2]
        self.caller = threading.current_thread()
        self.is_from_library = is_library(frame)
        while frame and frame.f_back and _module_of(frame).startswith("starloom."):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
        self.site = Site(twin.name, line)

        self.plan = twin.plan(len(args), tuple(kwargs))
        self._arguments = args, kwargs
        self.nodes = self.describe()
        is_native = any(each.native for each in self.task.definition.implementations)
        self.in_scope = (
            _arrays_in_scope(frame) if is_native or calls_native_code(self.nodes) else []
        )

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

    def describe(self) -> list[Node]:
        """What it reaches now, including the values of futures that are done."""
        return nodes_from(_core.survey(_core.describe_call(self.twin, *self._arguments)))


def is_library(caller: FrameType | None) -> bool:
    return _module_of(caller).startswith(_LIBRARIES)


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _arrays_in_scope(frame: FrameType | None) -> list[Port]:
    """Native code may have kept the address of any array, so the caller's are watched."""
    variables = {**frame.f_globals, **frame.f_locals} if frame else {}
    arrays = [(key, value) for key, value in variables.items() if type(value) is np.ndarray]
    ports, room = [], _SCOPE_BYTES
    for key, array in sorted(arrays, key=lambda pair: pair[1].nbytes):
        if (room := room - array.nbytes) >= 0:
            ports.append(Port(Name("the caller's", key), array, None))
    return ports
