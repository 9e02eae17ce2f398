"""The CPU cores that this process may really use."""

import math
import os
from contextlib import suppress

from starloom.devices import cgroups, openmp
from starloom.devices.cgroups import sysfs_mount as sysfs_mount


def usable_cores() -> int:
    """The cores in the affinity mask, limited by any cgroup quota."""
    quota = cgroup_quota()
    cores = affinity_cores()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def affinity() -> set[int]:
    """The cores that this thread may run on, or could before OpenMP bound it."""
    if hasattr(os, "sched_getaffinity"):
        return openmp.unbound_cores() if openmp.binds_threads() else os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def affinity_cores() -> int:
    return len(affinity())


def cgroup_quota() -> float | None:
    """The tightest CPU quota on this process, in cores, or None if it has none."""
    return min(cgroups.cpu_quotas().values(), default=None)


def model_name() -> str | None:
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        for line in file:
            key, _, value = line.partition(":")
            if key.strip() == "model name":
                return value.strip()
    return None
