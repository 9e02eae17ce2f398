"""Starloom runs a sequential NumPy program as parallel tasks."""

from starloom import linalg
from starloom.runtime import (
    AccessError,
    Commute,
    Data,
    DataLostError,
    DeadlockError,
    DependencyError,
    DeviceError,
    Future,
    In,
    InOut,
    NativeArray,
    Out,
    Reduce,
    Runtime,
    Stats,
    Task,
    empty,
    get_include,
    native,
    reduction,
    task,
)

__version__ = "0.1.0"

__all__ = [
    "AccessError",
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
    "Reduce",
    "Runtime",
    "Stats",
    "Task",
    "empty",
    "get_include",
    "linalg",
    "native",
    "reduction",
    "task",
]
