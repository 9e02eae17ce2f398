"""The limits that control groups put on this process, in both versions of the hierarchy."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

# No pathlib here: importing it slows a start by 4 ms.
_OWN_GROUPS = "/proc/self/cgroup"
_MOUNTS = "/proc/self/mountinfo"
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY

Group = tuple[int, int]  # a folder's device and inode, which are the same in every namespace


def sysfs_mount() -> str:
    return os.environ.get("STARLOOM_SYSFS") or "/sys"


def cpu_quotas() -> dict[Group, float]:
    """In cores, for each group that this process is in and that has one."""
    return _limits("cpu", _cpu_quota)


def memory_limit() -> int | None:
    """The tightest one, in bytes."""
    limit = min(_limits("memory", _memory_limit).values(), default=None)
    return None if limit is None else int(limit)


def usable_memory() -> int:
    """The machine's bytes, or the limit if that is lower."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(memory, memory_limit() or memory)


def _cpu_quota(folder: int) -> float:
    quota, period = _read("cpu.max", folder).split() or (
        _read("cpu.cfs_quota_us", folder),
        _read("cpu.cfs_period_us", folder),
    )
    return int(quota) / int(period)


def _memory_limit(folder: int) -> float:
    limit = int(_read("memory.max", folder) or _read("memory.limit_in_bytes", folder))
    return limit if limit < 2**62 else 0  # version 1 writes "none" as nearly 2**63


def _limits(controller: str, limit_of: Callable[[int], float]) -> dict[Group, float]:
    found = {}
    for mount, names in _memberships(controller):
        for folder in _descend(mount, names):
            with suppress(ValueError, ZeroDivisionError):  # absent, or "max"
                if (limit := limit_of(folder)) > 0:
                    status = os.fstat(folder)
                    found[status.st_dev, status.st_ino] = limit
    return found


def _memberships(controller: str) -> Iterator[tuple[str, list[str]]]:
    """Where each hierarchy is mounted, and the folders from there down to this process's group."""
    for line in _read(_OWN_GROUPS).split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not path or (controllers and controller not in controllers.split(",")):
            continue
        names = _names(path)
        if ".." in names:  # outside this namespace, so the groups that it shows are not ours
            continue
        option = controller if controllers else ""
        usual = os.path.join(sysfs_mount(), "fs", "cgroup", option)
        # The table of mounts can be long, so it is read only where the usual place is wrong.
        is_usual = os.path.isdir(os.path.join(usual, *names))
        yield (None if is_usual else _find_mount(option, names)) or (usual, names)


def _find_mount(option: str, names: list[str]) -> tuple[str, list[str]] | None:
    """A container may have only its own part of the hierarchy mounted."""
    for line in _read(_MOUNTS).split("\n"):
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] != ("cgroup" if option else "cgroup2") or len(place) < 5:
            continue
        root, mount = _names(_unescaped(place[3])), _unescaped(place[4])
        if names[: len(root)] == root and (not option or option in system[-1].split(",")):
            if mount.startswith("/sys/"):
                mount = sysfs_mount() + mount.removeprefix("/sys")
            if os.path.isdir(mount):
                return mount, names[len(root) :]
    return None


def _descend(mount: str, names: list[str]) -> Iterator[int]:
    """One step at a time, since a whole path may be longer than the system accepts."""
    folder = None
    try:
        for name in (mount, *names):
            parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            if parent is not None:
                os.close(parent)
            yield folder
    except OSError:
        return
    finally:
        if folder is not None:
            os.close(folder)


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(name: str, folder: int | None = None) -> str:
    try:
        with open(name, "rb", opener=partial(os.open, dir_fd=folder)) as file:
            return os.fsdecode(file.read().removeprefix(b"\xef\xbb\xbf"))
    except OSError:
        return ""
