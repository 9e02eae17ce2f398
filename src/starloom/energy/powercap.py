"""RAPL through /sys/class/powercap."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from starloom.energy.meter import Meter, Missing, read_number, read_text, sysfs

# Not intel-rapl-mmio, which repeats the package. The kernel numbers zones in hexadecimal.
_ZONE = r"intel-rapl:([0-9a-f]+)(?::([0-9a-f]+))?"
_AMD_AND_HYGON = (2, 9)  # the kernel's numbers


class PowercapMeter(Meter):
    source = "powercap"
    period_s = 0.001

    def __init__(self, name: str, zone: Path) -> None:
        self.name = name
        self.kind = "platform" if name.startswith("psys") else "cpu"
        self.peak_w = 200.0 if name.startswith("dram") else 700.0
        self._counter = bytes(zone / "energy_uj")
        self.joules()
        try:
            self.range_j = read_number(zone / "max_energy_range_uj") * 1e-6 or None
        except OSError:  # usable until it wraps, which is then reported
            self.range_j = None

    def joules(self) -> float:
        return read_number(self._counter) * 1e-6


def find() -> Iterator[Meter | Missing]:
    folder = sysfs() / "class" / "powercap"
    zones = _without_repeats(dict(_domains(folder))) if folder.is_dir() else {}
    if not zones:
        yield Missing(
            "cpu",
            f"there is no RAPL zone in {folder}",
            "On Intel or AMD hardware, run `modprobe intel_rapl_msr`. In a container, mount the "
            "host's /sys and name it in STARLOOM_SYSFS. Most virtual machines have no meter",
        )
    for name, zone in zones.items():
        try:
            yield PowercapMeter(name, zone)
        except PermissionError:
            yield Missing(
                name,
                f"reading {zone / 'energy_uj'} needs permission",
                f"Run as root, or: sudo chmod a+r {folder}/intel-rapl:*/energy_uj",
                "permission",
            )
        except OSError as error:
            remedy = "Check the intel_rapl_msr driver in `dmesg`"
            yield Missing(name, f"its counter is unreadable ({error})", remedy, "failed")


def _domains(folder: Path) -> Iterator[tuple[str, Path]]:
    """The zones that don't lie inside one another, by name. A subzone appears flat and nested."""
    zones = _zones_in(folder) or _zones_in(folder / "intel-rapl")
    for zone in list(zones.values()):
        zones = _zones_in(zone) | zones
    names = {number: _name_of(zone) for number, zone in zones.items()}
    for number, zone in sorted(zones.items()):
        name, parent = names[number], names.get(number[:1], "")
        if len(number) == 1 and name.startswith(("package", "psys")):
            yield name, zone
        elif name == "dram":
            socket = parent.removeprefix("package-") if parent.startswith("package") else number[0]
            yield f"dram-{socket}", zone


def _without_repeats(zones: dict[str, Path]) -> dict[str, Path]:
    """Dies that show one counter become one zone, named after their package."""
    packages: dict[str, dict[str, Path]] = {}
    for name, zone in zones.items():
        packages.setdefault(name.partition("-die-")[0], {})[name] = zone
    kept: dict[str, Path] = {}
    for package, members in packages.items():
        paths = list(members.values())
        kept |= {package: paths[0]} if len(paths) > 1 and _are_one_counter(paths) else members
    return kept


def _are_one_counter(zones: list[Path]) -> bool:
    if (known := dies_share_a_counter()) is not None:
        return known
    # A container may show the zones alone. One counter gives readings in the order taken.
    try:
        readings = [read_number(zone / "energy_uj") for zone in (*zones, zones[0])]
    except OSError:
        return False
    # Zeros say little, but no Intel package has more than two dies with counters.
    return readings == sorted(readings) and (readings[0] > 0 or len(zones) > 2)


def _zones_in(folder: Path) -> dict[tuple[int, ...], Path]:
    try:
        matches = [match for entry in os.listdir(folder) if (match := re.fullmatch(_ZONE, entry))]
    except OSError:
        return {}
    return {tuple(int(n, 16) for n in match.groups() if n): folder / match[0] for match in matches}


def _name_of(zone: Path) -> str:
    try:
        return read_text(zone / "name")
    except OSError:
        return ""


def dies_share_a_counter() -> bool | None:
    """AMD's do, though some kernels list it once for each die. None if sysfs does not say."""
    try:
        vendor = re.search(r",ven([0-9A-F]{4})", read_text(sysfs() / "devices/system/cpu/modalias"))
    except OSError:
        return None
    return vendor and int(vendor[1], 16) in _AMD_AND_HYGON
