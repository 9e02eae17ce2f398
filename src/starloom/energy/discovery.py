"""Finds the machine's meters, and those of one device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from starloom.devices.base import Device
from starloom.energy import amd, nvml, perf_power, powercap
from starloom.energy.meter import Meter, Missing, canonical_pci, canonical_uuid

Source = Callable[[], Iterable[Meter | Missing]]

_sources: dict[Source, str | None] = {}


class Found(NamedTuple):
    """The `meters` that can be read, and a `Missing` for each that can't."""

    meters: list[Meter]
    missing: list[Missing]


def register(source: Source, kind: str | None = None) -> Source:
    """Add a function that yields meters, and a `Missing` for each one that it can't offer.

    With a `kind`, it is not called in a search for another kind. Of two meters with one name, the
    one registered later is used.
    """
    _sources[source] = kind
    return source


def unregister(source: Source) -> None:
    """Remove a function that `register` added."""
    del _sources[source]


def find(kind: str | None = None) -> Found:
    """Every readable meter, or those of one kind, and what is missing."""
    meters: dict[str, Meter] = {}
    missing: list[Missing] = []
    for source, offers in list(_sources.items()):
        if kind is None or offers in (None, kind):
            for item in source():
                if isinstance(item, Missing):
                    missing.append(item)
                elif kind in (None, item.kind):
                    meters[item.name] = item
    return Found(list(meters.values()), [item for item in missing if item.what not in meters])


def meters_of(device: Device | None = None) -> Found:
    """The meters of an accelerator or, for None, of the CPUs and their memory."""
    if device is None or device.is_cpu:
        return find("cpu")
    gpus = find("gpu")
    uuid = canonical_uuid(device.details.get("uuid"))
    address = canonical_pci(device.details.get("pci_bus_id"))
    matches = [meter for meter in gpus.meters if uuid and canonical_uuid(meter.uuid) == uuid]
    if address and not matches:
        # The functions of one card share its meter. With no domain given, any may be meant.
        card = slice(0 if device.details["pci_bus_id"].count(":") == 2 else -7, -1)
        same = [
            m for m in gpus.meters if (canonical_pci(m.pci_bus_id) or "")[card] == address[card]
        ]
        matches = same if len(same) == 1 else []
    if matches and not matches[0].partitioned:
        return Found(matches[:1], [])
    if matches:
        why = "it is a slice of a GPU, and has no meter of its own"
        remedy = "Measure the whole GPU with sl.energy.measure()"
    else:
        why = f"no meter has its UUID ({uuid}) or PCI address ({address})"
        remedy = "See `starloom info` for the meters that are missing"
    return Found([], [Missing(device.name, why, remedy), *([] if matches else gpus.missing)])


def inventory() -> dict[str, list[dict[str, Any]]]:
    """What `starloom info` lists."""
    found = find()
    fields = ("name", "source", "kind", "period_s", "in_total", "uuid", "pci_bus_id")
    return {
        "meters": [{field: getattr(meter, field) for field in fields} for meter in found.meters],
        "missing": [asdict(replace(item, what=f"{item.what} meter")) for item in found.missing],
    }


def _rapl() -> Iterator[Meter | Missing]:
    """Powercap and perf read the same registers, so only one of them is used."""
    zones = list(powercap.find())
    closed = [zone for zone in zones if isinstance(zone, Missing)]
    events = list(perf_power.find()) if closed else []
    if _readable(events) > _readable(zones):
        yield from events
        return
    denied = next((e for e in events if isinstance(e, Missing) and e.cause == "permission"), None)
    for zone in zones:
        if denied and isinstance(zone, Missing):
            also = replace(zone, remedy=f"{zone.remedy}. Or use perf's events. {denied.remedy}")
            zone = replace(denied, what=zone.what) if zone.cause == "absent" else also
        yield zone


def _readable(items: list[Meter | Missing]) -> int:
    return sum(isinstance(item, Meter) for item in items)


register(_rapl, "cpu")
register(nvml.find, "gpu")
register(amd.find, "gpu")
