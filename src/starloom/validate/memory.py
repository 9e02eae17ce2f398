"""Refuses a load that does not fit, before anything is allocated."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from starloom.devices import cgroups
from starloom.energy.meter import read_text
from starloom.validate.engines.base import Engine
from starloom.validate.gemm import Gemm
from starloom.validate.operands import workspace_bytes
from starloom.validate.plan import Action

_BYTES_PER_MEMBER = 1024  # the CPU keeps the arguments for each member of a batch


class Need(NamedTuple):
    host: int
    refusal: str | None  # what the device itself lacks


def needed(engine: Engine, action: Action, gemm: Gemm | None) -> Need:
    """The memory that an action's loads need on one device."""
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

    refusal, free, limit = None, engine.free_bytes(), engine.largest_buffer
    if free is not None and device > free:
        refusal = f"{_size(device)} of memory on {engine.label}, which has {_size(free)} free"
    elif engine.device and largest > limit:
        refusal = f"{_size(largest)} of memory in one piece; {engine.label} allows {_size(limit)}"
    return Need(host, refusal)


def shortage(needs: Sequence[Need], parallel: bool, ranks: int) -> str | None:
    """Why the loads do not fit, if they don't. `ranks` on this host have the same to run."""
    if refusals := [need.refusal for need in needs if need.refusal]:
        return refusals[0]
    amounts = [need.host for need in needs]
    host = sum(amounts) if parallel else max(amounts, default=0)
    if host > (available := available_bytes(ranks)):
        return f"{_size(host)} of host memory, and {_size(available)} is available"
    return None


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
