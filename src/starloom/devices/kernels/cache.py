"""Compiled kernels on disk. They are code, so only this user may be able to write them."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from starloom.devices.kernels.queue import Kernel, Queue

_MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32


class KernelCache:
    """Any thread or process may use it at any time. One that can't be used is always empty."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_pruned = False

    def kernel(self, queue: Queue, source: str) -> Kernel:
        name = hashlib.sha256(f"{queue.identity}\0{source}".encode()).hexdigest()
        if binary := self._read(name):
            with suppress(Exception):  # a driver may refuse what an earlier one made
                return queue.load(binary)
        kernel = queue.load(binary := queue.compile(source))
        with suppress(OSError):
            self._write(name, binary)
        return kernel

    def _read(self, name: str) -> bytes | None:
        with suppress(OSError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(self._folder / name, flags), "rb") as file:
                if _is_private(os.fstat(file.fileno())):
                    digest, binary = file.read(_DIGEST_BYTES), file.read()
                    with suppress(OSError):
                        os.utime(file.fileno())
                    return binary if digest == _digest(name, binary or b"") else None
        return None

    def _write(self, name: str, binary: bytes) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(self._folder.stat()):
            return
        descriptor, partial = tempfile.mkstemp(dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(name, binary) + binary)
            os.replace(partial, self._folder / name)
        except OSError:
            os.unlink(partial)
            raise
        if not self._has_pruned:
            self._has_pruned = True
            self._prune()

    def _prune(self) -> None:
        """Those that were used longest ago go."""
        files = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (total := total + status.st_size) > _MOST_BYTES:
                os.unlink(path)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _digest(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()
