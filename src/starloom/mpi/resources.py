"""Shares a node's cores, devices and memory among its ranks."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from starloom.devices import cgroups, cpu, discovery
from starloom.devices.base import Device
from starloom.devices.discovery import Counts

_LEAST_COPY_BYTES = 256 << 20
_MEMORY_PER_COPY_BYTE = 64


class Claim(NamedTuple):
    """What one rank could use if it were alone."""

    cores: frozenset[int]
    quotas: dict[cgroups.Group, float]  # in cores
    devices: tuple[tuple[str, object], ...]  # kind and identity
    wanted: Counts


def candidates(counts: Counts) -> list[Device]:
    """With a number, any device of that kind will do, so that ranks need not all take the first."""
    chosen = discovery.select(counts)
    found: list[Device] = []
    for kind in dict.fromkeys(device.kind for device in chosen):
        own = [device for device in chosen if device.kind == kind]
        if kind in counts:
            takes_cpus = any(device.is_cpu for device in own)
            own = [device for device in discovery.find(kind) if takes_cpus or not device.is_cpu]
        found += own
    return found


def claim(devices: Sequence[Device], counts: Counts) -> Claim:
    cores = cpu.affinity()
    names = tuple((device.kind, _identity(device)) for device in devices)
    return Claim(frozenset(cores), cgroups.cpu_quotas(), names, counts)


def _identity(device: Device) -> object:
    """Each rank may see other GPUs, or the same in another order, so ordinals are a last resort."""
    known = device.details.get("uuid") or device.details.get("pci_bus_id")
    return known or discovery.find(device.kind).index(device)


def share_cores(claims: Sequence[Claim], me: int) -> int:
    count = len(_deal([sorted(claim.cores) for claim in claims])[me])
    for group, quota in claims[me].quotas.items():  # ranks may share a parent group alone
        members = [rank for rank, claim in enumerate(claims) if group in claim.quotas]
        count = min(count, len(range(members.index(me), math.ceil(quota), len(members))))
    return max(count, 1)


def share_devices(claims: Sequence[Claim], me: int) -> tuple[list[int], int]:
    """Positions among this rank's devices, and the most ranks that use any one of them."""
    taken: list[list[Hashable]] = [[] for _ in claims]
    users: Counter[Hashable] = Counter()
    for kind in {kind for kind, _ in claims[me].devices}:
        seen = [[name for name in claim.devices if name[0] == kind] for claim in claims]
        shares = [
            dealt[: claim.wanted.get(kind)]
            for claim, dealt in zip(claims, _deal(seen), strict=True)
        ]
        users.update(name for share in shares for name in share)
        for rank, share in enumerate(shares):
            # With too few to go round, ranks double up: a task may have no CPU implementation.
            while seen[rank] and len(share) < (claims[rank].wanted.get(kind) or 1):
                share.append(min((n for n in seen[rank] if n not in share), key=users.__getitem__))
                users[share[-1]] += 1
            taken[rank] += share
    positions = sorted(map(claims[me].devices.index, taken[me]))
    return positions, max((users[name] for name in taken[me]), default=1)


def default_copy_bytes(ranks_on_node: int) -> int:
    memory = cgroups.usable_memory()
    return max(memory // ranks_on_node // _MEMORY_PER_COPY_BYTE, _LEAST_COPY_BYTES)


def _deal(usable: Sequence[Sequence[Hashable]]) -> list[list[Hashable]]:
    """Each item, scarce ones first, goes to the rank with the fewest that can use it."""
    takers: dict[Hashable, list[int]] = {}
    for rank, items in enumerate(usable):
        for item in items:
            takers.setdefault(item, []).append(rank)
    dealt: list[list[Hashable]] = [[] for _ in usable]
    for item, ranks in sorted(takers.items(), key=lambda entry: len(entry[1])):
        dealt[min(ranks, key=lambda rank: len(dealt[rank]))].append(item)
    return dealt
