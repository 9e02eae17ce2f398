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


class MemoryTask:
    """A task whose last argument is what it writes. Real runs learn its cost as usual."""

    def __init__(self, name: str, body: Callable[..., None]) -> None:
        self._real = task(body, name=name)
        self._assumed = task(
            body, name=name, cost=lambda *arrays: arrays[-1].nbytes / _ASSUMED_BYTES_PER_S
        )

    def options(self, *, priority: int = 0) -> Callable[..., Future[None]]:
        return (self._assumed if simulating() else self._real).options(priority=priority)

    def __call__(self, *arguments: Any) -> Future[None]:
        return self.options()(*arguments)
