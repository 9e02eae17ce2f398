"""Keeps BLAS, OpenMP and Numba to one thread in tasks, since the workers already fill the cores.

For a task that has several cores, the extension raises the counts through the functions found here.
"""

import builtins
import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from threadpoolctl import LibController, ThreadpoolController

from starloom import _core
from starloom.devices import cpu, openmp
from starloom.runtime import numba_threads, recalls
from starloom.signals import shielded

_FORK_PATIENCE_S = 3.0


def _setter_for_this_thread(library: LibController) -> Callable[[int], object] | None:
    """None if the library has only one limit, for the whole process."""
    name = None
    if library.internal_api == "mkl":
        name = "MKL_Set_Num_Threads_Local"
    elif library.internal_api == "blis":  # for each thread in some builds, so it is set both ways
        name = "bli_thread_set_num_threads"
    elif "openmp" in (library.user_api, getattr(library, "threading_layer", None)):
        name = "omp_set_num_threads"
    return getattr(library.dynlib, name, None) if name else None


def _setter_for_the_process(library: LibController) -> object:
    """None where some builds apply it to the calling thread alone, as BLIS and FlexiBLAS do."""
    if library.internal_api != "openblas":
        return None
    affixes = itertools.product(("", "scipy_"), ("", "64_", "_64"))
    names = (f"{prefix}openblas_set_num_threads{suffix}" for prefix, suffix in affixes)
    return next(filter(None, (getattr(library.dynlib, name, None) for name in names)), None)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _set_for_the_process(library: LibController, threads: int) -> None:
    """Recent threadpoolctl lets only the first thread that set OpenBLAS's count set it again."""
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(threads)
    clear(force=False)


class _Worker(threading.local):
    """What has been done on this thread. Only workers have any."""

    def __init__(self) -> None:
        self.limited: set[str] | None = None  # the libraries' paths
        self.cores: set[int] | None = None  # kept only where OpenMP may take them away


class _Limits:
    """Many BLAS libraries have one thread count per process, so all open runtimes share this."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: set[object] = set()  # one for each runtime
        self._at_scan: tuple[int, int] | None = None
        self._openings = 0
        self._process_wide: list[LibController] = []
        self._per_thread: list[tuple[LibController, Callable[[int], object]]] = []
        self._original: dict[str, tuple[LibController, int]] = {}  # of the process-wide ones
        self._most: dict[int, int] = {}  # the program's limits for the others, by setter
        self._announced: set[str] = set()
        self._may_raise: set[str] = set()  # the process-wide ones that tasks may give threads
        self._imports: tuple[Any, Any] | None = None  # the usual `__import__`, and ours
        self._worker = _Worker()

    def acquire(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                self._most.clear()
                self._announced = set()  # a kept worker may have looked while nothing was limited
            self._holders.add(holder)
            self._openings += 1
            if self._imports is None:
                # A task may use a library in the statement after the one that imports it.
                usual = builtins.__import__
                ours = _core.reporting_import(usual, partial(self.apply, on_worker=True))
                self._imports = usual, ours
                builtins.__import__ = ours

    @shielded
    def apply(self, on_worker: bool = False) -> None:
        """Limit every library that is loaded now. Called again after each import."""
        with self._lock:
            if not self._holders:
                return
            self._scan()
            for library in self._process_wide:
                if library.filepath not in self._original:
                    self._original[library.filepath] = (library, library.num_threads)
                    _set_for_the_process(library, 1)
            self._allow_shared_threads()
            paths = {library.filepath for library, _ in self._per_thread}
            if paths != self._announced:
                self._announced = paths
                _core.announce_thread_limits()
            if on_worker or self._worker.limited is not None:
                self._apply_to_this_worker()
                recalls.pass_on()

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                self._allow_shared_threads()
                if not self._holders:
                    self._restore()
                    if self._imports and builtins.__import__ is self._imports[1]:
                        builtins.__import__ = self._imports[0]
                    self._imports = None

    def _scan(self) -> None:
        changes = _core.library_changes()
        now = (0, changes) if changes else (self._openings, len(sys.modules))
        if self._at_scan != now:  # a scan takes milliseconds
            self._at_scan = now
            # OpenMP comes first, because a BLAS that is built on it sets the same number.
            loaded = sorted(
                ThreadpoolController().lib_controllers, key=lambda each: each.user_api == "blas"
            )
            setters = [(library, _setter_for_this_thread(library)) for library in loaded]
            self._per_thread = [(library, setter) for library, setter in setters if setter]
            self._process_wide = [
                library
                for library, setter in setters
                if library.user_api == "blas" and (not setter or library.internal_api == "blis")
            ]
        for library, setter in self._per_thread:
            if library.internal_api != "blis" and (address := _address(setter)) not in self._most:
                self._most[address] = most = library.num_threads or 1
                _core.allow_threads(address, True, most)

    def _allow_shared_threads(self) -> None:
        """Only while one runtime is open, since the tasks of another would get them too."""
        is_allowed = len(self._holders) == 1
        for path, (library, most) in self._original.items():
            if is_allowed == (path in self._may_raise):
                continue
            self._may_raise ^= {path}
            if setter := _setter_for_the_process(library):
                _core.allow_threads(_address(setter), False, most if is_allowed else 0)
                if not is_allowed:
                    _set_for_the_process(library, 1)

    def _apply_to_this_worker(self) -> None:
        """Only to new libraries, so that a limit which the task has set itself holds."""
        worker = self._worker
        if worker.limited is None:
            worker.limited = set()
            worker.cores = cpu.affinity() if openmp.binds_threads() else None
            numba_threads.limit_this_worker()
            if worker.cores:
                os.sched_setaffinity(0, worker.cores)
        for library, set_threads in self._per_thread:
            if library.filepath in worker.limited:
                continue
            set_threads(1)
            if worker.cores:
                openmp.bind_now(library.dynlib)
                os.sched_setaffinity(0, worker.cores)
            if (cores := _core.cores_of_task()) > 1:
                set_threads(min(cores, self._most.get(_address(set_threads), 1)))
            worker.limited.add(library.filepath)

    def _restore(self) -> None:
        while self._original:
            library, threads = self._original.popitem()[1]
            _set_for_the_process(library, threads)

    @shielded
    def _before_fork(self) -> None:
        # A scan takes a lock of the dynamic loader, which glibc does not renew in the child.
        self._lock.acquire(timeout=_FORK_PATIENCE_S)

    @shielded
    def _after_fork_in_parent(self) -> None:
        with suppress(RuntimeError):  # the wait ran out
            self._lock.release()

    def _after_fork(self) -> None:
        # The child keeps one thread until a runtime of its own closes: restoring here would make
        # OpenBLAS start threads in a process that may be about to exec.
        self._lock = threading.RLock()
        self._holders = set()
        _core.forget_shared_threads()


limits = _Limits()
os.register_at_fork(
    before=limits._before_fork,
    after_in_parent=limits._after_fork_in_parent,
    after_in_child=limits._after_fork,
)
