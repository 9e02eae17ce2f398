"""Refuses a load that does not fit, before anything is allocated."""

import os
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from starloom.devices import cgroups
from starloom.energy.meter import read_text
from starloom.validate.engines.base import Engine
from starloom.validate.operands import workspace_bytes
from starloom.validate.plan import Action
from starloom.validate.traffic.plans import Patterns, Stream, Traffic

_BYTES_PER_MEMBER = 1024  # the CPU keeps the arguments for each member of a batch
_MOST_OF = 0.9  # drivers need some, and OpenCL does not say how much is in use


def shortage(
    action: Action, together: Sequence[tuple[Engine, Engine | None]], ranks: int
) -> str | None:
    """Why loads that run at once do not fit, if they don't. `ranks` on this host have the same.

    Each load is a device, with its peer if it has one. What an end needs is the bytes on the host,
    on the device, and in one buffer.
    """
    host, used = 0, Counter[Engine]()
    for engine, peer in together:
        for end in [engine, peer] if peer else [engine]:
            try:
                on_host, on_device, largest = (
                    _traffic_needs(end, action.traffic, engine, peer)
                    if action.traffic
                    else _needed(end, action)
                )
                free = end.free_bytes()
            except Exception:  # it lacks the type or does not open, which its turn will report
                continue
            host += on_host
            used[end] += on_device
            if free is not None and used[end] > free:
                return f"{_size(used[end])} of memory on {end.label}, which has {_size(free)} free"
            if end.device and largest > (limit := end.largest_buffer):
                return f"{_size(largest)} of memory in one piece; {end.label} allows {_size(limit)}"
    if host > (available := available_bytes(ranks)):
        return f"{_size(host)} of host memory, and {_size(available)} is available"
    return None


def tested_bytes(plan: Patterns, engine: Engine, sharers: int) -> int:
    """With no size given, it is most of what the device has free. The host keeps half."""
    if plan.mebibytes:
        return plan.mebibytes << 20
    room = [] if plan.mapped_memory else [engine.free_bytes()]
    if plan.mapped_memory or engine.in_host_memory:
        room.append(available_bytes(sharers) // 2)
    return max(int(min(each for each in room if each is not None) * _MOST_OF) >> 20, 1) << 20


def _traffic_needs(
    end: Engine, plan: Traffic, engine: Engine, peer: Engine | None
) -> tuple[int, int, int]:
    if isinstance(plan, Stream):
        end.require_dtype(plan.dtype)
        host, device, largest = 0, len(plan.arrays) * plan.array_bytes, plan.array_bytes
    elif isinstance(plan, Patterns):  # it comes in pieces
        nbytes = plan.mebibytes << 20
        host, device, largest = (nbytes, 0, 0) if plan.mapped_memory else (0, nbytes, 0)
    else:
        device, largest = sum(plan.block_sizes) * (plan.out + plan.back), max(plan.block_sizes)
        host = device if peer is None else 0 if peer.reaches(engine) else device // 2
    return host + device * end.in_host_memory, device, largest


def _needed(engine: Engine, action: Action) -> tuple[int, int, int]:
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
