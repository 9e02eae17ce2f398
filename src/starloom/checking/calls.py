"""A call as the program made it, and the task that is submitted in its place."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from starloom import _core
from starloom.checking.arrays import BodyArray
from starloom.checking.findings import Site, Subject
from starloom.checking.pacing import Turn
from starloom.checking.side_effects import calls_native_code
from starloom.data.arguments.nodes import Node
from starloom.devices.registry import number_of
from starloom.tasks.task import Task

# Their routines wait before they return, and their kernels are not the program's to mend.
_LIBRARIES = ("starloom.linalg.", "starloom.mpi.", "starloom.sparse.")
_SCOPE_BYTES = 4 << 20

# It takes the number of the chosen implementation, the arguments followed by the task's functions,
# and the call's description.
Runner = Callable[[int, list[Any], list[Node]], object]

_runner: ContextVar[list[Runner]] = ContextVar("runner")
_serials = itertools.count()


class CheckedTask(Task[Any]):
    """A copy of a task whose calls go to a `Runner`, and whose slowed times are not stored."""

    def __init__(self, task: Task[Any]) -> None:
        own = task.definition
        _core.Callable.__init__(self, task.name, own.planner)
        _core.set_threads(self, _core.options_of(task)[3] or 1)  # reruns must give the same bits
        self.name, self.flops = task.name, task.flops
        self.plan = functools.lru_cache(None)(own.planner)
        self.explored: set[tuple[int, str]] = set()  # each implementation and calling line
        self.unrepeatable: set[int] = set()  # they vary by themselves, or have outward effects
        unstored = [replace(each, stored=False, _code=None) for each in own.implementations]
        self.definition = replace(own, implementations=unstored)
        for implementation, function in zip(unstored, _core.functions_of(task), strict=True):
            _core.implement(self, number_of(implementation.kind), function)
        _core.intercept(self, lambda *arguments: _runner.get().pop()(*arguments))


@contextmanager
def running_with(runner: Runner) -> Iterator[list[Runner]]:
    """A `CheckedTask` that is submitted here finds this runner in its copy of the context.

    The runtime may keep that copy for long, so empty the list if the task ends without running.
    """
    token = _runner.set(box := [runner])
    try:
        yield box
    finally:
        _runner.reset(token)


class Call:
    def __init__(
        self,
        given: _core.Callable,
        task: CheckedTask,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
    ) -> None:
        self.task, self.original, self._arguments = task, _core.task_of(given), (args, kwargs)
        options = _core.options_of(given)
        self.callable = task if given is self.original else _core.with_options(task, *options)
        self.allowed_kinds, self.plan = options[2], task.plan(len(args), tuple(kwargs))
        self.serial, self.turn, self.is_from_library = next(_serials), Turn(), is_library(frame)

        while frame and frame.f_back and _module_of(frame).startswith("starloom."):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
        self.site = Site(task.name, line)
        is_native = calls_native_code(task, self.describe())
        self.in_scope = _arrays_in_scope(frame) if frame and is_native else []

    def describe(self) -> list[Node]:
        """What it reaches now, including the values of futures that are done."""
        return _core.describe_call(self.task, *self._arguments)


def is_library(caller: FrameType | None) -> bool:
    return _module_of(caller).startswith(_LIBRARIES)


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _arrays_in_scope(frame: FrameType) -> list[BodyArray]:
    """Native code may have kept the address of any array, so the caller's smallest are watched."""
    variables = {**frame.f_globals, **frame.f_locals}
    arrays = [(key, value) for key, value in variables.items() if type(value) is np.ndarray]
    chosen, room = [], _SCOPE_BYTES
    for key, array in sorted(arrays, key=lambda pair: pair[1].nbytes):
        if (room := room - array.nbytes) >= 0:
            chosen.append(BodyArray(Subject("the caller's", key), array, None))
    return chosen


def relay_for(frame: FrameType | None) -> Callable[..., _core.Future[Any]]:
    """A function that calls its first argument as if from that frame's line.

    The runtime takes the innermost frame as a task's site, which would otherwise be the router.
    """
    if frame is None:
        return _RELAY
    return _relay_at(frame.f_code.co_filename, frame.f_lineno or 1, frame.f_code.co_name)


_RELAY = lambda function, *arguments: function(*arguments)  # noqa: E731  (it must be one line)


@functools.lru_cache(4096)
def _relay_at(file: str, line: int, name: str) -> Callable[..., _core.Future[Any]]:
    code = _RELAY.__code__.replace(co_filename=file, co_firstlineno=line, co_name=name)
    return FunctionType(code, {"__name__": __name__})
