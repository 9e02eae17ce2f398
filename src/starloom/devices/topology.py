"""Which cores share a last-level cache, and which a NUMA node."""

import os
from collections.abc import Callable

from starloom.devices.cgroups import sysfs_mount

_USUAL_CACHE_SHARE = 2 << 20
_LARGEST_CACHE_SHARE = 16 << 20  # a virtual machine is told of a cache that others use too


def group_cores(cores: set[int]) -> list[list[list[int]]]:
    """The cores by NUMA node, and within a node by cache. What Linux does not tell is shared."""
    system = os.path.join(sysfs_mount(), "devices", "system")
    names = _listing(f"{system}/node", "node")
    nodes = [_cores_in(f"{system}/node/{name}/cpulist") for name in names]

    def node_of(core: int) -> set[int]:
        return next((node for node in nodes if core in node), set())

    def cache_of(core: int) -> set[int]:
        return _cores_in(f"{_last_cache(core)}/shared_cpu_list")

    return [[sorted(cache) for cache in _split(node, cache_of)] for node in _split(cores, node_of)]


def cache_share(cores: set[int]) -> int:
    """The bytes of the last-level caches that fall to these cores."""
    total = 0
    for group in (group for node in group_cores(cores) for group in node):
        folder = _last_cache(group[0])
        try:
            with open(f"{folder}/size", "rb") as file:
                size = int(file.read().rstrip(b"K\n")) << 10
            share = size // len(_cores_in(f"{folder}/shared_cpu_list"))
        except (OSError, ValueError, ZeroDivisionError):
            share = _USUAL_CACHE_SHARE
        total += len(group) * min(share, _LARGEST_CACHE_SHARE)
    return total


def _last_cache(core: int) -> str:
    folder = f"{sysfs_mount()}/devices/system/cpu/cpu{core}/cache"
    levels = _listing(folder, "index")  # they are numbered from the first level up
    return f"{folder}/{levels[-1] if levels else 'index0'}"


def _split(cores: set[int], group_of: Callable[[int], set[int]]) -> list[set[int]]:
    """Asks about one core of each group, since a large machine has hundreds."""
    groups, unknown, left = [], set(), set(cores)
    while left:
        core = min(left)
        if core in (group := group_of(core) & left):
            groups.append(group)
        else:
            unknown.add(core)
            group = {core}
        left -= group
    return [*groups, unknown] if unknown else groups


def _listing(folder: str, prefix: str) -> list[str]:
    try:
        names = [name for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []
    return sorted(names, key=lambda name: (len(name), name))


def _cores_in(path: str) -> set[int]:
    """Reads a list such as 0-7,64-71."""
    try:
        with open(path, "rb") as file:
            spans = [span.split(b"-") for span in file.read().split(b",")]
        return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()
