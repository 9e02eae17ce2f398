"""A GPU's context, and the things in it.

The CUDA runtime makes a context on GPU 0, which takes hundreds of megabytes, for any thread that
calls it without having chosen a GPU. So does leaving CuPy's `with Device(1)`, and so can freeing
something on another thread. The driver's stack of contexts has no such effect.
"""

import ctypes
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from starloom.signals import shielded

_ALREADY_CURRENT = nullcontext()


@cache
def _library(holds_gil: bool) -> Any:
    return (ctypes.PyDLL if holds_gil else ctypes.CDLL)("libcuda.so.1")


def _call(function: str, *arguments: object, is_quick: bool = False) -> None:
    """For what CuPy does not wrap."""
    if status := getattr(_library(is_quick), function)(*arguments):
        raise driver.CUDADriverError(status)


class Context:
    """The primary one, which CuPy and PyTorch use too. ROCm has nothing to make or to avoid."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._process = os.getpid()
        self._device, self._handle = ctypes.c_int(), ctypes.c_void_p()
        if not runtime.is_hip:
            _call("cuInit", 0)
            _call("cuDeviceGet", ctypes.byref(self._device), ordinal)

    @property
    def inherited(self) -> bool:
        """A forked child must not call CUDA, not even to clean up."""
        return os.getpid() != self._process

    def uuid(self) -> str | None:
        """CuPy gives it as a C string, which ends at the first zero byte."""
        if runtime.is_hip:
            return None
        identity = ctypes.create_string_buffer(16)
        _call("cuDeviceGetUuid_v2", identity, self._device)  # a MIG slice's own
        return str(uuid.UUID(bytes=identity.raw))

    def create(self) -> None:
        if not (runtime.is_hip or self._handle):
            handle = ctypes.c_void_p()
            _call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), self._device)
            self._handle = handle

    def current(self) -> AbstractContextManager[object]:
        """Enter it at once."""
        if runtime.getDevice() == self.ordinal:
            return _ALREADY_CURRENT
        return cupy.cuda.Device(self.ordinal) if runtime.is_hip else self

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle, is_quick=True)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()), is_quick=True)


class Resource:
    """Memory or an event, which is released in its own context, whichever thread drops it."""

    __slots__ = ("_context", "_release", "ptr")

    def __init__(self, context: Context, ptr: int, release: Callable[[int], None]) -> None:
        self._context, self.ptr, self._release = context, ptr, release

    @shielded
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (is_finalizing() or self._context.inherited):
            # After a kernel's fault every call fails, and its task has reported that.
            with suppress(RuntimeError), self._context.current():
                self._release(self.ptr)
