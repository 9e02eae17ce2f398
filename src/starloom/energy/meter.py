"""What an energy meter provides, and how a missing one is explained."""

import codecs
import ctypes
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from starloom.devices.cpu import sysfs_mount

_BUFFER_BYTES = 448
_Buffer = ctypes.c_char * _BUFFER_BYTES
_READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK


class Meter:
    """One domain's energy counter, its power reading, or both. Any thread may read it.

    Subclass it with `joules()`, `watts()` or both. A reading that fails raises OSError.

    Attributes:
        name: The domain, such as `"package-0"`. It is unique on the machine.
        source: How it is read, such as `"powercap"`.
        kind: What it measures: `"cpu"` (with its memory), `"gpu"` or `"platform"`.
        period_s: How often the reading changes.
        range_j: Where the counter wraps, if it does.
        peak_w: An upper bound, to see every wrap and tell it from a reset. Raise it for a device
            that can draw over 1,000 W.
        uuid: Matches a GPU's meter to its device.
        pci_bus_id: The same, by address.
        partitioned: It covers all slices of a GPU, so it is no one device's meter.
    """

    name: str
    source: str = "custom"
    kind: str = "cpu"
    period_s: float = 0.1
    range_j: float | None = None
    peak_w: float = 1000.0
    uuid: str | None = None
    pci_bus_id: str | None = None
    partitioned: bool = False

    def joules(self) -> float | None:
        """The counter, from any origin. None if there is no counter."""
        return None

    def watts(self) -> float | None:
        """The present power. None if there is no such reading."""
        return None

    def health(self) -> "Health":
        return Health()

    @property
    def in_total(self) -> bool:
        """A platform meter contains the others, so it is reported apart."""
        return self.kind != "platform"

    def __repr__(self) -> str:
        return f"<{self.source} meter {self.name}>"


@dataclass(frozen=True)
class Missing:
    """Something that could not be measured.

    `cause` is `"absent"`, `"permission"`, or `"failed"` for a meter that stopped working.
    """

    what: str
    why: str
    remedy: str
    cause: str = "absent"  # or "permission", or "failed" for one that stopped working

    def __str__(self) -> str:
        return f"{self.what}: {self.why}. {self.remedy}"


@dataclass(frozen=True)
class Health:
    """A device's state at one moment. What can't be read is None."""

    temperature_c: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    watts: float | None = None
    throttle_reasons: tuple[str, ...] | None = None  # empty: known not to be throttled


def sysfs() -> Path:
    return Path(sysfs_mount())


@cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None, use_errno=True)


def _read(path: bytes) -> bytes:
    """Keeps the GIL. Giving it away for each of three short calls could cost 5 ms each time."""
    libc, buffer, size = _libc(), _Buffer(), -1
    descriptor = libc.open(path, _READ_FLAGS)
    if descriptor >= 0:
        size = libc.read(descriptor, buffer, _BUFFER_BYTES)
        libc.close(descriptor)
    if size < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), os.fsdecode(path))
    return buffer.value.removeprefix(codecs.BOM_UTF8).strip()


def read_text(path: str | Path) -> str:
    return _read(os.fsencode(path)).decode(errors="replace")


def read_number(path: bytes | Path) -> int:
    text = _read(path if isinstance(path, bytes) else bytes(path))
    try:
        return int(text)
    except ValueError:
        raise OSError(f"{os.fsdecode(path)} holds {text[:40]!r}, not a number") from None


def canonical_pci(address: str | None) -> str | None:
    """NVML writes eight digits for the domain, CUDA and AMD SMI four, and some tools none."""
    match = re.fullmatch(r"(?:([\da-f]+):)?([\da-f]+):([\da-f]+)\.(\d)", (address or "").lower())
    if not match:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def canonical_uuid(uuid: str | None) -> str | None:
    return (uuid or "").lower().removeprefix("gpu-").replace("-", "") or None
