"""Tasks, data, futures and the runtime. The only package that imports the extension."""

from starloom.runtime import _core, hooks, numba_threads
from starloom.runtime._core import Future, tile_kernels
from starloom.runtime.arguments.registry import register_type
from starloom.runtime.arguments.wrappers import opaque
from starloom.runtime.data import Data, empty
from starloom.runtime.errors import (
    AccessError,
    CheckError,
    DataLostError,
    DeadlockError,
    DependencyError,
    DeviceError,
)
from starloom.runtime.foreign import Resident
from starloom.runtime.library import Routine, routine
from starloom.runtime.modes import Commute, In, InOut, Out, Reduce, reduction
from starloom.runtime.native_body import NativeArray, capsule_address, get_include, native
from starloom.runtime.options import SCHEDULERS
from starloom.runtime.policy import Policy, ReadyTask, Worker
from starloom.runtime.regions import region
from starloom.runtime.runtime import Runtime
from starloom.runtime.stats import Stats
from starloom.runtime.tasks import Task, task

_core.install(hooks, Data, Resident)
numba_threads.watch()

__all__ = [
    "SCHEDULERS",
    "AccessError",
    "CheckError",
    "Commute",
    "Data",
    "DataLostError",
    "DeadlockError",
    "DependencyError",
    "DeviceError",
    "Future",
    "In",
    "InOut",
    "NativeArray",
    "Out",
    "Policy",
    "ReadyTask",
    "Reduce",
    "Routine",
    "Runtime",
    "Stats",
    "Task",
    "Worker",
    "capsule_address",
    "empty",
    "get_include",
    "native",
    "opaque",
    "reduction",
    "region",
    "register_type",
    "routine",
    "task",
    "tile_kernels",
]
