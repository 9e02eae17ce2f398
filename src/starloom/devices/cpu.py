"""The CPU cores that this process may really use."""

import math
import os
from collections.abc import Iterator

_OWN_CGROUPS = "/proc/self/cgroup"  # no pathlib here: importing it slows a start by 4 ms


def usable_cores() -> int:
    """The cores in the affinity mask, limited by any cgroup quota."""
    quota = cgroup_quota()
    cores = affinity_cores()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def affinity() -> set[int]:
    """The cores that this thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def affinity_cores() -> int:
    return len(affinity())


def cgroup_quota() -> float | None:
    """The tightest CPU quota on this process, in cores, or None if it has none."""
    quotas = (_quota_of(folder) for folder in _cgroup_folders())
    return min((quota for quota in quotas if quota is not None), default=None)


def model_name() -> str | None:
    for line in _read("/proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return None


def sysfs_mount() -> str:
    return os.environ.get("STARLOOM_SYSFS") or "/sys"


def _cgroup_folders() -> Iterator[str]:
    """This process's CPU cgroups and their ancestors, in both versions of the hierarchy."""
    mount = os.path.join(sysfs_mount(), "fs", "cgroup")
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = [name for name in path.split("/") if name]
        for depth in range(len(names) + 1):
            yield os.path.join(mount, "cpu" if controllers else "", *names[:depth])


def _quota_of(folder: str) -> float | None:
    fields = _read(f"{folder}/cpu.max").split() or [
        _read(f"{folder}/cpu.cfs_quota_us"),
        _read(f"{folder}/cpu.cfs_period_us"),
    ]
    try:
        quota, period = map(int, fields)
    except ValueError:  # absent, or "max"
        return None
    return quota / period if quota > 0 and period > 0 else None


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
