"""Library tasks that only copy or fill memory, whose costs a simulated machine need not give."""

from collections.abc import Callable
from typing import Any

from starloom._core import Future
from starloom.data.modes import In, Out
from starloom.runtime.registry import active_run
from starloom.tasks.decorator import task

_ASSUMED_BYTES_PER_S = 10e9


def assign(source: In, target: Out) -> None:
    target[...] = source


def simulating() -> bool:
    run = active_run()
    return run is not None and not run.runs_bodies


def _assumed_seconds(*arguments: Any) -> float:
    sizes: list[int] = [each.nbytes for each in arguments if hasattr(each, "nbytes")]
    return sizes[-1] / _ASSUMED_BYTES_PER_S


class MemoryTask:
    """A task whose last array tells how much it moves. Real runs learn its cost as usual."""

    def __init__(self, name: str, body: object, **options: Any) -> None:
        self._real = task(body, name=name, **options)
        self._assumed = task(body, name=name, cost=_assumed_seconds, **options)

    def options(self, *, priority: int = 0) -> Callable[..., Future[None]]:
        return (self._assumed if simulating() else self._real).options(priority=priority)

    def __call__(self, *arguments: Any) -> Future[None]:
        return self.options()(*arguments)
