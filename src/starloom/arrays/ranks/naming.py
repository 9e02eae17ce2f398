"""Tells the program's own files from those of a library, such as its caches.

Not all ranks may come to a library's files, so those are left to each rank.
"""

import os
from collections.abc import Iterable
from types import FrameType

from starloom.data.arguments.origins import is_own_frame

_SYSTEM = ("/dev/", "/proc/", "/sys/")
_LIBRARIES = {"__pycache__", "site-packages", "dist-packages"}


def path_of(file: object) -> str | None:
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    return os.path.abspath(os.fsdecode(file))


def library_frames(frame: FrameType | None) -> list[FrameType] | None:
    """From this frame out to the program's latest call. None if it has made none, or an import."""
    frames = []
    while frame and not is_own_frame(frame):
        if frame.f_code.co_name == "<module>" or "importlib._bootstrap" in frame.f_code.co_filename:
            return None
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else None


def is_programs(path: str, caller: FrameType | None) -> bool:
    """Whether the program itself uses the path, has given it, or has it in its working folder."""
    if path.startswith(_SYSTEM) or (frames := library_frames(caller)) is None:
        return False
    if any(str(each.f_globals.get("__name__")).startswith("starloom.") for each in frames):
        return is_given([path], frames[-1], ".")  # each rank has its own files in a trace's folder
    if not frames or is_given([path], frames[-1]):
        return True
    parts = os.path.relpath(path).split(os.sep)
    return not any(part.startswith(".") or part in _LIBRARIES for part in parts)


def is_given(paths: Iterable[str], called: FrameType, marks: str = "./") -> bool:
    """Whether the call has one of them as an argument, with or without a suffix, or its folder."""
    given: list[object] = []
    for value in called.f_locals.values():
        kind = type(value)
        given += value[:8] if kind is tuple else [*value.values()][:8] if kind is dict else [value]
    names = [str(path_of(each)) for each in given if _may_be_path(each)]
    return any(
        path == name or path.startswith(tuple(name + mark for mark in marks))
        for path in paths
        for name in names
    )


def _may_be_path(value: object) -> bool:
    if type(value) is str or type(value) is bytes:
        return 0 < len(value) < 4096
    return hasattr(type(value), "__fspath__")
