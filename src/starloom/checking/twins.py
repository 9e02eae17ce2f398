"""The task that is submitted in place of the program's, and the call that goes with it."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any

from starloom import _core
from starloom.devices.base import KINDS
from starloom.tasks.task import Task

# Takes the number of the implementation that the scheduler chose, and the arguments followed by all
# the functions as the runtime delivers them, and the survey of the call's description.
Runner = Callable[[int, list[Any], list[Any]], object]

# A task runs in a copy of its caller's context, which is how a body finds its call. It is in a
# list so that it can be taken out: the runtime may keep a context for long.
runner: ContextVar[list[Runner]] = ContextVar("runner")


class Twin(Task[Any]):
    """Has the task's parameters and functions, but times that are not worth storing."""

    def __init__(self, task: Task[Any], run: object) -> None:
        own = task.definition
        _core.Callable.__init__(self, task.name, own.planner)
        self.name, self.flops, self.run = task.name, task.flops, run
        self.plan = functools.lru_cache(None)(own.planner)
        self.explored: set[tuple[int, str]] = set()  # implementations, by the calling line
        self.unrepeatable: set[int] = set()  # they vary by themselves, or have outward effects
        unstored = [replace(each, stored=False, _code=None) for each in own.implementations]
        self.definition = replace(own, implementations=unstored)
        for implementation, function in zip(unstored, _core.functions_of(task), strict=True):
            _core.implement(self, KINDS.index(implementation.kind), function)
        _core.intercept(self, _body)

    @classmethod
    def of(cls, task: Task[Any], run: object) -> "Twin":
        """Kept on the task, so that it lives no longer. `run` tells runtimes apart."""
        twin: Twin | None = vars(task).get("_twin")
        if not (
            twin
            and twin.run is run
            and len(twin.definition.implementations) == len(task.definition.implementations)
        ):
            twin = vars(task)["_twin"] = cls(task, run)
        return twin

    def with_options_of(self, given: _core.Callable) -> _core.Callable:
        if given is _core.task_of(given):
            return self
        return _core.with_options(self, *_core.options_of(given))


def _body(number: int, roots: list[Any], survey: list[Any]) -> object:
    return runner.get().pop()(number, roots, survey)


def relay_for(frame: FrameType | None) -> Callable[..., _core.Future[Any]]:
    """Calls its first argument from that frame's line, which the runtime takes as the site."""
    if frame is None:
        return _RELAY
    return _relay_at(frame.f_code.co_filename, frame.f_lineno or 1, frame.f_code.co_name)


_RELAY = lambda function, *arguments: function(*arguments)  # noqa: E731  (it must be one line)


@functools.lru_cache(4096)
def _relay_at(file: str, line: int, name: str) -> Callable[..., _core.Future[Any]]:
    code: CodeType = _RELAY.__code__.replace(co_filename=file, co_firstlineno=line, co_name=name)
    return FunctionType(code, {"__name__": __name__})
