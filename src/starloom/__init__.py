"""Starloom runs a sequential NumPy program as parallel tasks."""

from importlib import import_module
from typing import TYPE_CHECKING

from starloom import devices
from starloom._core import Future
from starloom.api.runtime import Runtime
from starloom.data.arguments.registry import register_type
from starloom.data.arguments.wrappers import opaque
from starloom.data.modes import Commute, In, InOut, Out, Reduce, reduction
from starloom.data.owned import Data, empty
from starloom.data.tiled import TiledArray
from starloom.errors import (
    AccessError,
    CheckError,
    CheckpointError,
    DataLostError,
    DeadlockError,
    DependencyError,
    DeviceError,
)
from starloom.runtime.policy import Policy, ReadyTask, Worker
from starloom.tracing.regions import region

__version__ = "0.1.0"

__all__ = [
    "AccessError",
    "Array",
    "CheckError",
    "Checkpoint",
    "CheckpointError",
    "Commute",
    "Data",
    "DataLostError",
    "DeadlockError",
    "DependencyError",
    "DeviceError",
    "Future",
    "In",
    "InOut",
    "Link",
    "Machine",
    "MachineDevice",
    "NativeArray",
    "Out",
    "Policy",
    "Prediction",
    "ReadyTask",
    "Reduce",
    "Runtime",
    "Stats",
    "Task",
    "TiledArray",
    "Worker",
    "devices",
    "empty",
    "get_include",
    "linalg",
    "native",
    "opaque",
    "reduction",
    "region",
    "register_type",
    "task",
    "wait",
]


# These are slow to import, and many programs do without them.
if TYPE_CHECKING:
    from starloom import counters as counters
    from starloom import dask as dask
    from starloom import energy as energy
    from starloom import linalg as linalg
    from starloom import models as models
    from starloom import mpi as mpi
    from starloom import numpy as numpy
    from starloom import sparse as sparse
    from starloom import trace as trace
    from starloom.arrays import Array, wait
    from starloom.checkpoint import Checkpoint
    from starloom.models import Prediction
    from starloom.runtime.stats import Stats
    from starloom.simulation import Link, Machine, MachineDevice
    from starloom.tasks.decorator import task
    from starloom.tasks.native_body import NativeArray, get_include, native
    from starloom.tasks.task import Task
else:
    _PACKAGES = (
        "counters",
        "dask",
        "energy",
        "linalg",
        "models",
        "mpi",
        "numpy",
        "sparse",
        "trace",
    )

    _HOMES = {
        **dict.fromkeys(("Array", "wait"), "arrays"),
        **dict.fromkeys(("Link", "Machine", "MachineDevice"), "simulation"),
        **dict.fromkeys(("NativeArray", "get_include", "native"), "tasks.native_body"),
        "Checkpoint": "checkpoint",
        "Prediction": "models",
        "Stats": "runtime.stats",
        "Task": "tasks.task",
        "task": "tasks.decorator",
    }

    def __dir__() -> list[str]:
        return sorted({*__all__, *_PACKAGES, *(name for name in globals() if name[:2] == "__")})

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
            return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
