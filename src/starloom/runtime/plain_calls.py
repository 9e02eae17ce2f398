"""Runs functions that declare no access modes, for `rt.executor()` and Dask graphs.

Their arguments and results stay inside an object that the runtime does not open. So arrays arrive
as they are, writable and uncopied, which is what such code expects. A call must
therefore `disown` its result itself, or without the GIL only its worker could free it.
"""

from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

from starloom import _core
from starloom.data.arguments.kinds import HANDLE
from starloom.data.arguments.registry import register
from starloom.runtime.extension import Run
from starloom.tasks.task import Task


class PlainCall:
    __slots__ = ()

    def run(self) -> object:
        raise NotImplementedError


register(PlainCall, HANDLE)  # it may reach anything, so the program's thread must never run it


def _run(call: PlainCall, *after: object) -> object:
    return call.run()


@lru_cache(1024)
def task_named(name: str, label: str) -> Task[Any]:
    """A task that takes a `PlainCall`, and then the futures that it follows.

    Each name and label has a model of its own. It lasts for the run and is never stored, since
    the time depends on arguments that the footprint does not show.
    """
    return Task[Any](_run, name, "cpu", None, {}, {}, label=label, stores_models=False)


def unwrap(function: object) -> object:
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return function


def describe(function: object) -> tuple[str, str]:
    """A name to show, and a label that tells it from other functions of that name."""
    function = unwrap(function)
    if isinstance(function, FunctionType):
        code = function.__code__
        place = f"{function.__module__}.{function.__qualname__}:{code.co_firstlineno}"
        return function.__name__, place
    name = getattr(function, "__name__", None)
    name = name if isinstance(name, str) else type(function).__name__
    return name, f"{type(function).__name__} {name}"


def session_of(run: Run, user: str) -> _core.Session:
    """Submitting to the session itself keeps a call on this rank, and out of any other runtime."""
    if run.session.closed:
        raise RuntimeError(f"{user} needs a runtime that is open: use `with sl.Runtime()`")
    if not run.runs_bodies:
        raise RuntimeError(f"{user} needs real results, and a simulation runs no task's body")
    if not run.cpus:
        raise RuntimeError(f"{user} needs CPU workers, and this runtime has cpus=0")
    return run.session
