"""How a layer over several processes, such as `starloom.mpi`, takes part in a runtime.

What the extension offers it:

- `session.router = f`: each call made outside a task becomes `f(callable, args, kwargs or None)`.
  `session.submit_here` takes the same arguments and submits past the router, from any thread.
  `callable._task` is the task behind `.options(...)`, and `_after`, `_priority` and
  `_allowed_kinds` are the options.
- `submit_here` and `lease` take `stand_ins`, a dict from the ids of futures and `sl.empty` data to
  what takes their place. `submit_here(on_result=f)` makes `f(result)` the result of a body that
  runs on a CPU; `f` may defer. `on_one_rank` says that the other ranks don't run the call.
- `session.watch_futures(before_outcome, on_seen)`: the first is called with a future and a timeout
  before the program waits for that, and the second with the cause of a failure that it is given.
- `ticket = defer()` in a Python body on a CPU: the worker moves on when the body returns, but the
  task keeps its data until `ticket.finish(error, result)`, from any thread. Every ticket must be
  used, or the runtime never drains; one whose body raised is void. With `cause=`, the task ends as
  the victim of another's failure.
- `task._make_internal(on_skip)`: its calls go first, are not cancelled by Ctrl-C, and stay out of
  `stats` and the models. One that can't run calls `on_skip(cause, *arguments)`.
  `session.run_internal()` runs those that are ready on the calling thread.
- `session.set_poll(f)`: while a task is deferred, one idle CPU worker calls `f` and does not sleep.
- `settled_future(value)`, or `settled_future(exception, hooks.Cause(...))` for one that raises.
  In place of the exception, a function may make one from the future each time.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from starloom.devices.base import Device
from starloom.runtime._core import Callable as Callable
from starloom.runtime._core import Session as Session
from starloom.runtime._core import Ticket as Ticket
from starloom.runtime._core import defer as defer
from starloom.runtime._core import describe_values as describe_values
from starloom.runtime._core import running_id as running_id
from starloom.runtime._core import settled_future as settled_future
from starloom.runtime._core import state_lock as state_lock
from starloom.runtime._core import surveyor as surveyor

if TYPE_CHECKING:
    from starloom.runtime.runtime import Runtime

StandIns = dict[int, Any] | None


class Cluster(Protocol):
    """Its `wait`, `drain` and `acquire` replace the runtime's, which are `_wait_here` and so on."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def run_id(self) -> str: ...
    @property
    def messages_sent(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...

    def share(
        self, cpus: int | None, cuda: int | None, opencl: int | None
    ) -> tuple[int, Sequence[Device], int]:
        """From the user's numbers: this rank's CPU workers and devices, and ranks per device."""

    def attach(self, runtime: "Runtime", session: Session) -> None:
        """The runtime has opened. Its `_trace` is the trace's writer, or None."""

    def refuse(self, error: BaseException) -> None:
        """The runtime could not open here. The other ranks raise too, in `attach`."""

    def wait(self, arrays: tuple[object, ...]) -> None: ...
    def drain(self) -> None: ...
    def acquire(self, data: object, mode: object) -> AbstractContextManager[Any]: ...
    def gather(self, data: object, root: int) -> Any: ...

    def finish(self, error: BaseException | None, at_exit: bool) -> None:
        """Close: it must call `runtime._finish_here(error, at_exit)`. The trace outlives it."""


def join(comm: object, comm_memory: int | None) -> Cluster:
    """Loaded by name: the layer is above this one, and needs an optional library."""
    cluster: Cluster = import_module("starloom.mpi.cluster").Cluster(comm, comm_memory)
    return cluster
