"""Saves and loads `.npy` files. Each rank writes or reads its own part, through a shared folder."""

import io
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy

from starloom import _core
from starloom._core import arrays as native
from starloom.arrays.functions import wrap
from starloom.arrays.ranks.files import changing, is_shared
from starloom.arrays.ranks.job import is_same_on_all, job, on_each, on_first
from starloom.arrays.ranks.naming import path_of
from starloom.arrays.ranks.parts import Runs, as_bytes, large_shape

_READ_AT_ONCE = 8 << 20  # bytes, which may be beyond the budget
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def written_once(original: Callable[..., Any], at: int = 0) -> Callable[..., Any]:
    """For a function that writes its arguments to the file at that position among them."""
    name = original.__name__

    def write(*args: Any, **options: Any) -> Any:
        with changing():
            return on_first(name, partial(original, *args, **options))

    write.__name__ = name
    gathering = wrap(write, only_reads=0xFFFFFFFF)

    def form(*args: Any, **options: Any) -> Any:
        path = path_of(args[at] if len(args) > at else options.get("file", options.get("fname")))
        # What the call itself gathered, rank 0 would gather alone.
        if not path or not all(map(_is_plain_data, (*args, *options.values()))):
            return NotImplemented
        return gathering(*args, **options) if is_shared(name, path) else NotImplemented

    return form


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple) and depth < 5:
        return all(_is_plain_data(each, depth + 1) for each in value)
    if isinstance(value, np.ndarray | native.Array):
        return not value.dtype.hasobject
    return value is None or isinstance(value, str | bytes | os.PathLike | int | float | np.generic)


_save_gathered = written_once(np.save)


def save(*args: Any, **options: Any) -> Any:
    given = dict(zip(("file", "arr", "allow_pickle"), args, strict=False)) | options
    path, array = path_of(given.get("file")), given.get("arr")
    is_usual = len(args) + len(options) == len(given) and {*given} <= {
        "file",
        "arr",
        "allow_pickle",
    }
    if not (is_usual and path and native.is_split(array) and large_shape(array.shape)):  # type: ignore[union-attr]
        return _save_gathered(*args, **options)
    path = path if path.endswith(".npy") else f"{path}.npy"
    return _write(path, Share(array)) if is_shared("save", path) else NotImplemented


class Share:
    """What this rank writes of a split array's file, in pieces with their positions."""

    def __init__(self, array: Any) -> None:
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        described = {"descr": array.dtype.str, "fortran_order": is_fortran, "shape": array.shape}
        npy.write_array_header_1_0(header := io.BytesIO(), described)
        self._header = header.getvalue()
        self._runs = Runs(array.T if is_fortran else array, writes=False)

    def header(self) -> list[tuple[int, memoryview]]:
        return [] if job.rank else [(0, memoryview(self._header))]

    def elements(self) -> list[tuple[int, memoryview]]:
        return [(len(self._header) + at * run.itemsize, as_bytes(run)) for at, run in self._runs]


def _write(path: str, share: Share) -> None:
    def write(pieces: list[tuple[int, memoryview]]) -> None:
        with open(path, "r+b") as file:
            for start, data in pieces:
                file.seek(start)
                file.write(data)

    # The header comes last, so that a job which dies leaves no file that seems whole.
    with changing():
        on_first("save", lambda: open(path, "wb").close())
        on_each("save", partial(write, share.elements()))
        on_first("save", partial(write, share.header()))


def load(file: Any = None, mmap_mode: Any = None, *_: Any, **__: Any) -> Any:
    if mmap_mode is not None or not (path := path_of(file)) or not os.path.isfile(path):
        return NotImplemented
    with open(path, "rb") as opened:
        try:
            shape, is_fortran, dtype = _HEADER_READERS[npy.read_magic(opened)](opened)
        except (KeyError, ValueError):  # NumPy's own code says what it is
            return NotImplemented
        start, status = opened.tell(), os.fstat(opened.fileno())
        if not large_shape(shape) or status.st_size < start + math.prod(shape) * dtype.itemsize:
            return NotImplemented
        # Files that may differ are read whole, and then compared.
        if not is_same_on_all("load", (path, shape, status.st_size, status.st_mtime_ns)):
            return NotImplemented
        if (array := native.split_empty(shape[:: -1 if is_fortran else 1], dtype, False)) is None:
            return NotImplemented
        runs = Runs(array, writes=True)

        def read_own_part() -> None:
            for first, run in runs:
                opened.seek(start + first * run.itemsize)
                for at in range(0, run.nbytes, _READ_AT_ONCE):
                    piece = as_bytes(run)[at : at + _READ_AT_ONCE]
                    if opened.readinto(piece) < len(piece):
                        raise EOFError(f"{path} became shorter while it was read")
                    _core.unmap_spilled(run.ctypes.data + at, len(piece))

        on_each("load", read_own_part)
    return native.as_owner(array.T) if is_fortran else array
