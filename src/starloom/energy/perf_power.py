"""RAPL through perf's `power` events, which a capability can open where powercap needs root."""

import ctypes
import errno
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

from starloom.energy.meter import Meter, Missing, read_number, read_text, sysfs
from starloom.energy.powercap import dies_share_a_counter

_DOMAINS = {"energy-pkg": "package", "energy-ram": "dram", "energy-psys": "psys"}
_PERF_EVENT_OPEN = 298  # on x86-64, the only architecture with RAPL
_CLOSE_ON_EXEC = 8


class PerfMeter(Meter):
    source = "perf"
    period_s = 0.001

    def __init__(self, name: str, event: Path, pmu_type: int, cpu: int) -> None:
        self.name = name
        self.kind = "platform" if name == "psys" else "cpu"
        self._scale = float(read_text(f"{event}.scale"))
        config = int(read_text(event).removeprefix("event="), 0)
        attributes = ctypes.create_string_buffer(struct.pack("IIQ", pmu_type, 64, config), 64)
        call = ctypes.CDLL(None, use_errno=True).syscall
        call.argtypes = [ctypes.c_long, ctypes.c_void_p, *[ctypes.c_long] * 4]
        self._descriptor = call(_PERF_EVENT_OPEN, attributes, -1, cpu, -1, _CLOSE_ON_EXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def joules(self) -> float:
        return int.from_bytes(os.read(self._descriptor, 8), "little") * self._scale


def find() -> Iterator[Meter | Missing]:
    """Yields nothing if there is no such PMU, since powercap has the better explanation."""
    pmu = sysfs() / "bus" / "event_source" / "devices" / "power"
    try:
        pmu_type, cpus = read_number(pmu / "type"), _cpu_list(read_text(pmu / "cpumask"))
    except (OSError, ValueError):
        return
    for event, domain in _DOMAINS.items():
        if not (pmu / "events" / event).exists():
            continue
        for cpu, place in list(_places(cpus).items())[: 1 if domain == "psys" else None]:
            name = domain if domain == "psys" else f"{domain}-{place}"
            try:
                yield PerfMeter(name, pmu / "events" / event, pmu_type, cpu)
            except PermissionError:
                yield Missing(
                    name,
                    f"perf's power/{event}/ event needs permission",
                    "Grant CAP_PERFMON, or: sudo sysctl kernel.perf_event_paranoid=0",
                    "permission",
                )
            except (OSError, ValueError) as error:
                why = f"perf's power/{event}/ event does not open ({error})"
                remedy = f"Try `perf stat -a -e power/{event}/`"
                if getattr(error, "errno", None) == errno.EMFILE:
                    remedy = "Raise `ulimit -n`"
                yield Missing(name, why, remedy, "failed")


def _cpu_list(text: str) -> list[int]:
    spans = [span.split("-") for span in text.split(",")]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def _places(cpus: list[int]) -> dict[int, str]:
    """The mask has one CPU for each socket or die. Name these as powercap does."""
    topology = sysfs() / "devices" / "system" / "cpu"
    try:
        sockets = [read_number(topology / f"cpu{n}/topology/physical_package_id") for n in cpus]
    except OSError:
        sockets = list(range(len(cpus)))
    shared = dies_share_a_counter()
    places = {}
    for i, (cpu, socket) in enumerate(zip(cpus, sockets, strict=True)):
        die = sockets[:i].count(socket)
        if sockets.count(socket) > 1 and not shared:
            places[cpu] = f"{socket}-die-{die}"
        elif die == 0:
            places[cpu] = f"{socket}"
    return places
