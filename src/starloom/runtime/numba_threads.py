"""Keeps Numba's parallel kernels to the cores that their task has.

Numba picks a threading layer when it first compiles such a kernel, and the compiled code keeps the
addresses of that layer's functions. So ours must be in place by then, even with no runtime open.
Starting the layer ourselves would fix multiprocessing's start method, and make forks unsafe.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from starloom import _core

_PACKAGE = "numba.np.ufunc"
_WORKQUEUE = f"{_PACKAGE}.workqueue"  # it aborts the process when two threads enter it
_OPENMP = f"{_PACKAGE}.omppool"
_LAYERS = {f"{_PACKAGE}.tbbpool": "tbb", _OPENMP: "omp", _WORKQUEUE: "workqueue"}
_TakesCount = ctypes.CFUNCTYPE(None, ctypes.c_int)

_started_before_us: Any = None
_one_kernel = threading.RLock()


def watch() -> None:
    """Called once, when Starloom is imported."""
    global _started_before_us
    in_use = getattr(sys.modules.get(f"{_PACKAGE}.parallel"), "_threading_layer", None)
    for name, short_name in _LAYERS.items():
        if (layer := sys.modules.get(name)) is None:
            continue
        if in_use is None:
            _wrap_when_started(layer)
        elif in_use == short_name:
            _started_before_us = layer
    if in_use is None:
        sys.meta_path.insert(0, _Finder())
    elif in_use == "workqueue":
        _wrap(_started_before_us)
        _take_turns()


def limit_this_worker() -> None:
    """Called once on each worker."""
    _core.mark_as_worker()
    if _started_before_us and _started_before_us.__name__ != _WORKQUEUE:
        _TakesCount(_started_before_us.set_num_threads)(1)
        most = sys.modules["numba.core.config"].NUMBA_NUM_THREADS
        _core.allow_threads(_started_before_us.set_num_threads, True, most)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LAYERS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(ExtensionFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_when_started(module)


def _wrap_when_started(layer: Any) -> None:
    """Numba may import several layers, but starts only one."""
    launch = _TakesCount(layer.launch_threads)

    def start(threads: int) -> None:
        if layer.__name__ == _OPENMP and _core.in_task():
            openmp = ctypes.CDLL(layer.__file__)
            limit = openmp.omp_get_max_threads()
            launch(threads)  # this raises the calling thread's OpenMP limit
            openmp.omp_set_num_threads(limit)
        else:
            launch(threads)
        layer.get_num_threads, layer.set_num_threads = _wrap(layer)

    layer._starloom_start = callback = _TakesCount(start)  # keeps it alive
    layer.launch_threads = ctypes.cast(callback, ctypes.c_void_p).value


def _wrap(layer: Any) -> tuple[int, int]:
    get_threads, set_threads, parallel_for = _core.wrap_numba_layer(
        layer.get_num_threads,
        layer.set_num_threads,
        layer.parallel_for,
        layer.__name__ != _WORKQUEUE,
    )
    if layer.__name__ == _WORKQUEUE:
        sys.modules["llvmlite.binding"].add_symbol("numba_parallel_for", parallel_for)
    return get_threads, set_threads


def _take_turns() -> None:
    """Code that was compiled already enters the work queue directly, so it runs one at a time."""
    dispatcher = sys.modules["numba.core.dispatcher"].Dispatcher
    call = dispatcher.__call__

    def call_in_turn(self: Any, /, *arguments: object, **keywords: object) -> object:
        compiled = list(self.overloads.values())
        # Numba notes in `reload_init` that code needs the threading layer.
        if compiled and not any(version.reload_init for version in compiled):
            return call(self, *arguments, **keywords)
        with _one_kernel:
            return call(self, *arguments, **keywords)

    def after_fork() -> None:
        global _one_kernel
        _one_kernel = threading.RLock()

    dispatcher.__call__ = call_in_turn
    os.register_at_fork(after_in_child=after_fork)
