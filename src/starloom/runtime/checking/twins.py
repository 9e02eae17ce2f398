"""The task that is submitted in place of the program's, and the call that goes with it."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType
from typing import Any

from starloom.devices.base import KINDS
from starloom.runtime import _core
from starloom.runtime.tasks import Implementation, Task

# Takes the number of the implementation that the scheduler chose, and the arguments followed by all
# the functions as the runtime delivers them, and the survey of the call's description.
Runner = Callable[[int, list[Any], list[Any]], object]

# A task runs in a copy of its caller's context, which is how a body finds its call. It is in a
# list so that it can be taken out: the runtime may keep a context for long.
runner: ContextVar[list[Runner]] = ContextVar("runner")


class Twin(Task[Any]):
    """Has the task's parameters and functions, but times that are not worth storing."""

    def __init__(self, task: Task[Any], run: object) -> None:
        _core.Callable.__init__(self, task.name, task._planner)
        self.name, self.flops, self._terms = task.name, task.flops, task._terms
        self._planner, self.run = task._planner, run
        self.plan = functools.lru_cache(None)(task._planner)
        self.explored: set[tuple[int, str]] = set()  # implementations, by the calling line
        self.unrepeatable: set[int] = set()  # they vary by themselves, or have outward effects
        self._implementations = [
            Implementation(own.label, own.kind, own.source, own.cost, stored=False)
            for own in task._implementations
        ]
        for implementation, function in zip(self._implementations, task._functions, strict=True):
            self._implement(KINDS.index(implementation.kind), function)
        self._intercept(_body)

    @classmethod
    def of(cls, task: Task[Any], run: object) -> "Twin":
        """Kept on the task, so that it lives no longer. `run` tells runtimes apart."""
        twin: Twin | None = vars(task).get("_twin")
        if not (
            twin and twin.run is run and len(twin._implementations) == len(task._implementations)
        ):
            twin = vars(task)["_twin"] = cls(task, run)
        return twin

    def with_options_of(self, given: _core.Callable) -> _core.Callable:
        if given is given._task:
            return self
        return self._with_options(given._priority, given._after, given._allowed_kinds)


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
