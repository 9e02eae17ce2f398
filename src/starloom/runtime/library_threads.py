"""Keeps BLAS and OpenMP to one thread inside tasks, since the workers already fill the cores."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import LibController, ThreadpoolController

from starloom.runtime import _core


def _set_blas_threads(library: LibController, threads: int) -> None:
    """Recent threadpoolctl lets only the first thread that set OpenBLAS's count set it again."""
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(threads)
    clear(force=False)


class _Limits:
    """Most BLAS libraries have one thread count per process, so all open runtimes share this."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: set[object] = set()  # one for each runtime
        self._lifts = 0
        self._at_scan: tuple[int, int] | None = None
        self._openings = 0
        self._loaded: list[LibController] = []
        self._original: dict[str, tuple[LibController, int]] = {}

    def acquire(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            self._openings += 1

    def apply(self, on_worker: bool) -> None:
        """Limit every library that is loaded now. Called again after each import."""
        with self._lock:
            changes = _core.library_changes()
            now = (0, changes) if changes else (self._openings, len(sys.modules))
            if self._at_scan != now:  # a scan takes milliseconds
                self._at_scan = now
                self._loaded = ThreadpoolController().lib_controllers
            is_lifted = self._lifts and len(self._holders) == 1
            for library in self._loaded:
                if library.user_api == "blas":
                    if not is_lifted and library.filepath not in self._original:
                        self._original[library.filepath] = (library, library.num_threads)
                        _set_blas_threads(library, 1)
                elif on_worker and library.user_api == "openmp":
                    library.set_num_threads(1)  # for this thread only

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Give BLAS its threads back, for as long as just one runtime is open."""
        with self._lock:
            self._lifts += 1
            if len(self._holders) == 1:
                self._restore()
        try:
            yield
        finally:
            with self._lock:
                self._lifts = max(self._lifts - 1, 0)  # a fork may have reset it
                if self._holders:
                    self.apply(on_worker=False)

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders:
                    self._restore()

    def _restore(self) -> None:
        while self._original:
            library, threads = self._original.popitem()[1]
            _set_blas_threads(library, threads)

    def _after_fork(self) -> None:
        # The child keeps one thread until a runtime of its own closes: restoring here would make
        # OpenBLAS start threads in a process that may be about to exec.
        self._lock = threading.RLock()
        self._holders, self._lifts = set(), 0


limits = _Limits()
os.register_at_fork(after_in_child=limits._after_fork)
