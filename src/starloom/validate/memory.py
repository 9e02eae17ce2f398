"""Refuses a load that does not fit, before anything is allocated."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress

from starloom.devices import cgroups
from starloom.energy.meter import read_text
from starloom.validate.engines.base import Engine
from starloom.validate.operands import workspace_bytes
from starloom.validate.plan import Action

_BYTES_PER_MEMBER = 1024  # the CPU keeps the arguments for each member of a batch


def shortage(action: Action, engines: Sequence[Engine], ranks: int) -> str | None:
    """Why the action's loads do not fit, if they don't. `ranks` on this host have the same."""
    amounts = []
    for engine in engines:
        try:
            host, device, largest = _needed(engine, action)
            free, limit, label = engine.free_bytes(), engine.largest_buffer, engine.label
        except Exception:  # it lacks the type or does not open, which its turn will report
            continue
        if free is not None and device > free:
            return f"{_size(device)} of memory on {label}, which has {_size(free)} free"
        if engine.device and largest > limit:
            return f"{_size(largest)} of memory in one piece; {label} allows {_size(limit)}"
        amounts.append(host)
    host = sum(amounts) if action.parallel else max(amounts, default=0)
    if host > (available := available_bytes(ranks)):
        return f"{_size(host)} of host memory, and {_size(available)} is available"
    return None


def _needed(engine: Engine, action: Action) -> tuple[int, int, int]:
    """The bytes that an action's loads take on the host, on the device, and in one buffer."""
    gemm = action.gemm and engine.adapt(action.gemm)
    host = device = shared = 2 * action.copy_bytes  # the CPU has one copy of what is shared
    largest = action.copy_bytes
    if gemm:
        a, b, c = (layout.nbytes for layout in gemm.layouts)
        host += a + b + 2 * c + workspace_bytes(gemm)
        device += gemm.copies * (a + b) + c + engine.extra_bytes(gemm)
        shared += a + b + c
        largest = max(largest, a, b, c)
    if engine.device is None:
        host += device - shared + (gemm.copies * gemm.batch * _BYTES_PER_MEMBER if gemm else 0)
    elif engine.in_host_memory:
        host += device
    return host, device, largest


def available_bytes(ranks: int = 1) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _field("/proc/meminfo", "MemAvailable") or physical
    if (limit := cgroups.memory_limit()) is not None:  # cached files would give way
        available = min(available, limit - (_field("/proc/self/status", "VmRSS") or 0))
    available //= ranks
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    if addresses != resource.RLIM_INFINITY:
        available = min(available, addresses - (_field("/proc/self/status", "VmSize") or 0))
    return max(available, 0)


def _field(path: str, name: str) -> int | None:
    with suppress(OSError):
        for line in read_text(path).splitlines():
            if line.startswith(f"{name}:"):
                return int(line.split()[1]) * 1024
    return None


def _size(nbytes: int) -> str:
    power = min(max((nbytes.bit_length() - 1) // 10, 2), 5)
    return f"{nbytes / 1024**power:.4g} {'MGTP'[power - 2]}iB"
