"""Runs functions that declare no access modes, for `rt.executor()` and Dask graphs.

Their arguments and results stay inside an object that the runtime does not open. So arrays arrive
as they are, writable and uncopied, which is what such code expects. A call must
therefore `disown` its result itself, or without the GIL only its worker could free it.
"""

from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol

from starloom.devices.cpu import usable_cores
from starloom.runtime import _core
from starloom.runtime._core import Session as Session
from starloom.runtime._core import disown as disown
from starloom.runtime._core import in_task as in_task
from starloom.runtime.tasks import Task

if TYPE_CHECKING:
    from starloom.runtime.runtime import Runtime


class PlainCall(Protocol):
    def run(self) -> object: ...


def _run(call: PlainCall, *after: object) -> object:
    return call.run()


@lru_cache(1024)
def task_named(name: str, label: str) -> Task[Any]:
    """A task that takes a `PlainCall`, and then the futures that it follows.

    Each name and label has a model of its own. It lasts for the run and is never stored, since
    the time depends on arguments that the footprint does not show.
    """
    return Task[Any](_run, name, "cpu", None, {}, {}, label=label, stores_models=False)


def with_options(
    task: Task[Any], priority: int, after: tuple[_core.Future[Any], ...]
) -> _core.Callable:
    """`task.options(...)` without its checks, which cost more than the call."""
    return task._with_options(priority, after, task._allowed_kinds)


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


def session_of(runtime: "Runtime", user: str) -> _core.Session:
    """Submitting to the session itself keeps a call on this rank, and out of any other runtime."""
    if runtime._session is None or runtime._session.closed:
        raise RuntimeError(f"{user} needs a runtime that is open: use `with sl.Runtime()`")
    if runtime._machine is not None:
        raise RuntimeError(f"{user} needs real results, and a simulation runs no task's body")
    if not runtime.cpus:
        raise RuntimeError(f"{user} needs CPU workers, and this runtime has cpus=0")
    return runtime._session


def cores_are_free(runtime: "Runtime") -> bool:
    """Whether threads of a task's own would take no core from others, and spoil no reading."""
    if runtime._session is None or runtime.ranks > 1 or runtime._options.counters:
        return False  # counters follow a task's worker alone
    submitted, finished, _, _ = runtime._session.counts()
    return submitted == finished and runtime.cpus >= usable_cores()
