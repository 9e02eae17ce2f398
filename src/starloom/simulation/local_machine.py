"""This machine, with what the store has learned about it."""

import statistics
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from starloom.devices import cpu, discovery
from starloom.models import Key, Model, Store, cpu_hardware, device_hardware
from starloom.models.model import cheapest_by_size
from starloom.models.records import IMPORTED, SERIAL
from starloom.simulation.hardware import MachineDevice
from starloom.simulation.machine_costs import Cost, CostTable


def describe_local(cpus: int | None, counts: discovery.Counts) -> dict[str, Any]:
    """The fields of a `Machine`."""
    store, host = Store(), cpu_hardware()
    links = store.links()

    def rate(hardware: str, name: str, shared_by: int = 1) -> float | None:
        recent = store.rates(hardware, name)[-5:]
        return max(statistics.median(recent), 0.0) / shared_by if recent else None

    devices, seen = [], Counter[str]()
    for device in discovery.select(counts):
        hardware = device_hardware(device)
        name = f"{device.kind}{seen[device.kind]}"
        seen[device.kind] += 1
        upload, download = links.get((host, hardware)), links.get((hardware, host))
        if upload is None or download is None:
            cause = f"the link to {name}, {hardware}, is unknown until a real run has used it"
            if device.kind in counts:
                raise RuntimeError(f"Machine.local() cannot describe a device: {cause}")
            warnings.warn(f"Machine.local() leaves out a device: {cause}", stacklevel=3)
            continue
        memory = device.details.get("memory_bytes")
        watts = rate(hardware, "idle_watts"), rate(hardware, "busy_watts")
        devices.append(MachineDevice(device.kind, name, upload, download, memory, *watts, hardware))

    cores = cpu.usable_cores()
    idle_watts = {device.hardware: device.idle_watts for device in devices if device.hardware}
    places = {host: "cpu"} | {hardware: hardware for hardware in idle_watts}
    idle_watts["cpu"] = rate(host, "idle_watts", cores)
    return {
        "cpus": cores if cpus is None else cpus,
        "devices": tuple(devices),
        "peer_links": {
            (a.name, b.name): link
            for a in devices
            for b in devices
            if a is not b and (link := links.get((a.hardware or "", b.hardware or "")))
        },
        "cpu_idle_watts": idle_watts["cpu"],
        "cpu_busy_watts": rate(host, "busy_watts", cores),
        "task_overhead_s": rate(host, "task_overhead_s") or 0.0,
        "name": host,
        "costs": CostTable(
            lambda: [listing.key.task for listing in store.models()],
            lambda task: _stored_costs(store, task, places, idle_watts),
            from_store=True,
        ),
    }


def _stored_costs(
    store: Store, task: str, places: dict[str, str], idle_watts: dict[str, float | None]
) -> list[Cost]:
    own: dict[tuple[str, str, str], Cost] = {}
    imported = defaultdict[tuple[str, str], list[Key]](list)
    for key, *_ in store.models(task):
        if (on := places.get(key.hardware)) is None:
            continue
        if key.code == IMPORTED:
            imported[on, key.quantity].append(key)
        else:
            version = (on, key.implementation, key.code)
            own.setdefault(version, Cost(*version)).models[key.quantity] = store.load(key)
            if on == "cpu" and key.quantity == "time":
                serial = store.entries(replace(key, quantity=SERIAL)).items()
                own[version].serial_s = {call: seen.mean for call, seen in serial if seen.mean}
    for cost in own.values():
        if "energy" in cost.models:
            cost.models["energy"] = _with_idle(cost, idle_watts[cost.on] or 0.0)
    borrowed: dict[str, Cost] = {}
    for (on, quantity), keys in imported.items():
        model = Model(cheapest_by_size(map(store.entries, keys)))
        borrowed.setdefault(on, Cost(on)).models[quantity] = model
    return [*own.values(), *borrowed.values()]


def _with_idle(cost: Cost, idle_watts: float) -> Model:
    """The store has joules above idle, and a machine has all that its worker uses meanwhile."""
    above_idle = cost.models["energy"]
    total = Model(imported=above_idle.imported)
    for footprint, summary in above_idle.entries.items():
        if (time := cost.estimate(footprint, "time")) is not None:
            total.set(footprint, replace(summary, mean=summary.mean + idle_watts * time.mean))
    return total
