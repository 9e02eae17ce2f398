"""Tasks, data, futures and the runtime. The only package that imports the extension."""

from starloom.runtime import _core, hooks
from starloom.runtime._core import Future, tile_kernels
from starloom.runtime.data import Data, empty
from starloom.runtime.errors import AccessError, DeadlockError, DependencyError
from starloom.runtime.modes import Commute, In, InOut, Out, Reduce, reduction
from starloom.runtime.native_body import NativeArray, capsule_address, get_include, native
from starloom.runtime.runtime import SCHEDULERS, Runtime, Stats, borrowed_runtime
from starloom.runtime.tasks import Task, task

_core.install(hooks, Data)

__all__ = [
    "SCHEDULERS",
    "AccessError",
    "Commute",
    "Data",
    "DeadlockError",
    "DependencyError",
    "Future",
    "In",
    "InOut",
    "NativeArray",
    "Out",
    "Reduce",
    "Runtime",
    "Stats",
    "Task",
    "borrowed_runtime",
    "capsule_address",
    "empty",
    "get_include",
    "native",
    "reduction",
    "task",
    "tile_kernels",
]
