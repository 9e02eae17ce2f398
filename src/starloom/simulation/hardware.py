"""A described machine's devices, and the limits on its fields."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from starloom.devices.registry import back_end_of, kinds_in
from starloom.models import Link

MAX_WORKERS = 4096  # CPU workers of a node
MAX_DEVICES = 63  # of a node
MAX_NODES = 4096
MAX_CLUSTER_CPUS = 1 << 20


@dataclass(frozen=True)
class MachineDevice:
    """An accelerator. Devices with the same `hardware` share their costs."""

    kind: str
    name: str  # unique in its machine, such as "cuda0"
    upload: Link  # from the host
    download: Link
    memory_bytes: int | None = None  # None is no limit
    idle_watts: float | None = None
    busy_watts: float | None = None
    hardware: str | None = None

    def __post_init__(self) -> None:
        back_end_of(self.kind)  # refuses an unknown kind
        if not self.name or self.name in kinds_in():
            raise ValueError(f"a device needs a name such as '{self.kind}0', not {self.name!r}")
        if self.memory_bytes is not None:
            check_count("memory_bytes", self.memory_bytes, 1, 2**63 - 1)
        check_amounts(self, "idle_watts", "busy_watts")
        check_links(upload=self.upload, download=self.download)


def check_count(name: str, value: Any, least: int, most: int) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def check_amounts(owner: object, *fields: str) -> None:
    for name in fields:
        value = getattr(owner, name)
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}")


def check_links(**links: Link | None) -> None:
    for name, link in links.items():
        if link is None:
            continue
        if not isinstance(link, Link):
            raise TypeError(f"{name} must be a Link(latency_s, bytes_per_s), not {link!r}")
        if not (0 <= link.latency_s < math.inf and 1 <= link.bytes_per_s < math.inf):
            raise ValueError(
                f"{name} needs a finite latency and a bandwidth of 1 or more, not {link}"
            )
