"""The files of checkpoints, as docs/reference/long-runs.md describes them.

A save is whole once every rank's manifest is in its folder. A manifest gets its name only after all
that it lists is on the disk, and no file is ever changed.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from starloom.errors import CheckpointError

VERSION = 2
_AT_ONCE = 1 << 22  # bytes
_KEPT = 2  # so that one is left if the newest is damaged later
_SAVE = re.compile(r"save-(\d{8,18})", re.ASCII)
_MANIFEST = re.compile(r"rank-\d+-of-([1-9]\d{0,8})\.json", re.ASCII)

Manifest = dict[str, Any]
Part = tuple[int, int | None, int]  # a position, a length or None for the rest, and a checksum


class DamagedError(Exception):
    pass


class Save:
    def __init__(self, root: Path, number: int) -> None:
        self.number, self.path = number, root / f"save-{number:08}"

    def path_of(self, array: str) -> Path:
        return self.path / f"{array}.npy"

    def write_array(self, name: str, array: NDArray[Any]) -> int:
        """Returns the file's checksum."""
        with _durable(self.path_of(name)) as file:
            version = None if repr(array.dtype).isascii() else (3, 0)  # NumPy would warn
            np.lib.format.write_array(summed := _Summed(file), array, version, allow_pickle=False)
        return summed.checksum

    def write_parts(self, name: str, parts: Iterable[tuple[int, memoryview]]) -> list[Part]:
        """Each has its position in a file, of which other ranks write the rest."""
        written: list[Part] = []
        with _durable(self.path_of(name), is_shared=True) as file:
            for start, data in parts:
                file.seek(start)
                summed = _Summed(file)
                for at in range(0, len(data), _AT_ONCE):
                    summed.write(data[at : at + _AT_ONCE])
                written.append((start, len(data), summed.checksum))
        return written

    def commit(self, rank: int, ranks: int, content: Manifest) -> None:
        version = VERSION if "parts" in content else 1  # which earlier releases can load too
        manifest = {"version": version, "crc32": _checksum(content), "content": content}
        name = self.path / f"rank-{rank}-of-{ranks}.json"
        with _durable(draft := name.with_suffix(".draft")) as file:
            file.write(json.dumps(manifest).encode())
        _sync(self.path)
        _sync(self.path.parent)
        draft.rename(name)
        _sync(self.path)

    def manifest_paths(self) -> list[Path]:
        """In the order of the ranks. It is empty unless all are there."""
        try:
            names = {name for name in os.listdir(self.path) if _MANIFEST.fullmatch(name)}
        except (FileNotFoundError, NotADirectoryError):
            return []
        wanted = [f"rank-{rank}-of-{len(names)}.json" for rank in range(len(names))]
        return [self.path / name for name in wanted] if names == {*wanted} else []

    def manifests(self) -> list[Manifest]:
        return [*map(_read_manifest, self.manifest_paths())]

    def verify(self, array: str, parts: Iterable[Part]) -> None:
        with _reading(path := self.path_of(array)), path.open("rb") as file:
            for start, length, expected in parts:
                left = os.fstat(file.fileno()).st_size if length is None else length
                checksum = 0
                file.seek(start)
                while data := file.read(min(left, _AT_ONCE)):
                    checksum, left = zlib.crc32(data, checksum), left - len(data)
                if left or checksum != expected:
                    raise DamagedError(f"{path} is not as it was written")

    def remove(self) -> None:
        """Without a manifest, what is left after a crash counts as unfinished, and not damaged."""
        with suppress(OSError):
            for manifest in self.path.glob("rank-*.json"):
                manifest.unlink()
        shutil.rmtree(self.path, ignore_errors=True)


def saves_in(root: Path) -> list[Save]:
    """Newest first, whole or not."""
    found = map(_SAVE.fullmatch, os.listdir(root) if root.exists() else ())
    return [Save(root, n) for n in sorted((int(each[1]) for each in found if each), reverse=True)]


def new_save(root: Path) -> Save:
    root.mkdir(parents=True, exist_ok=True)
    number = max((save.number for save in saves_in(root)), default=0)
    while True:
        with suppress(FileExistsError):
            (save := Save(root, number := number + 1)).path.mkdir()
            return save


def remove_unfinished(before: Save) -> None:
    for save in saves_in(before.path.parent):
        if save.number < before.number and not save.manifest_paths():
            save.remove()


def remove_old(newest: Save) -> None:
    """It does nothing until all ranks have committed that one."""
    if newest.manifest_paths():
        saves = (each for each in saves_in(newest.path.parent) if each.number <= newest.number)
        for save in [each for each in saves if each.manifest_paths()][_KEPT:]:
            save.remove()


class _Summed:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: bytes | memoryview) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)


@contextmanager
def _durable(path: Path, is_shared: bool = False) -> Iterator[IO[bytes]]:
    handle = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if is_shared else os.O_EXCL), 0o666)
    with open(handle, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems refuse it, and need none
            os.fsync(handle)
    finally:
        os.close(handle)


def _checksum(content: Manifest) -> int:
    return zlib.crc32(json.dumps(content).encode())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:  # an older save would be no answer to this
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} can't be read: {error}") from None


def _read_manifest(path: Path) -> Manifest:
    with _reading(path):
        manifest = json.loads(path.read_bytes())
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{path} has version {manifest['version']}, and this Starloom reads up to {VERSION}"
            )
        content: Manifest = manifest["content"]
        if manifest["crc32"] != _checksum(content):
            raise ValueError("it is not as it was written")
        return content
