"""Reads a machine file. docs/reference/machine-files.md describes the format."""

import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from starloom.devices.registry import back_end_of, kinds_in
from starloom.models import Estimate, Footprint, Link, Model, Summary
from starloom.models.records import is_array
from starloom.models.textfile import FormatError, read_text
from starloom.simulation.hardware import (
    MAX_CLUSTER_CPUS,
    MAX_DEVICES,
    MAX_NODES,
    MAX_WORKERS,
    MachineDevice,
)
from starloom.simulation.machine_costs import Cost, CostTable
from starloom.simulation.machine_table import Table

FORMAT_VERSION = 1
# The top-level keys that are fields of a `Machine`, and how each is read.
TOP_KEYS: dict[str, Callable[[Table, str], Any]] = {
    "name": Table.text,
    "nodes": partial(Table.count, least=1, most=MAX_NODES),
    "network": Table.link,
    "host_link": Table.link,
    "peers_share_host_link": partial(Table.get, types=(bool,), what="true or false"),
    "task_overhead_s": Table.number,
    "noise": Table.number,
    "seed": partial(Table.count, least=0),
}
AMOUNTS = {"time": ("seconds", "std_s"), "energy": ("joules", "std_j")}

_WATTS = ("idle_watts", "busy_watts")
_DEVICE_KEYS = ("kind", "name", "hardware", "count", "memory_bytes", "link", "upload", "download")
_CALL_KEYS = ("bytes", "arrays", "scalars", "terms")
_ENTRY_KEYS = (*_CALL_KEYS, *AMOUNTS["time"], *AMOUNTS["energy"], "samples")
_ARRAY = re.compile(r"(.+)\[([0-9, ]*)\]")
_DTYPE = re.compile(r"[<>|=]?(?!a\d*$)[A-Za-z?]\w*(\[\w+\])?")  # NumPy warns of other forms
# tomllib takes time and memory by the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


def read_machine(path: Path) -> dict[str, Any]:
    """The fields of a `Machine`."""
    text = read_text(path)
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise FormatError(path, "its values are nested too deeply", line)
    try:
        top = Table(tomllib.loads(text), path)
    except ValueError as error:
        raise FormatError(path, f"this is not valid TOML: {error}") from None
    except RecursionError:
        raise FormatError(path, "its values are nested too deeply") from None
    version = top.require("version").count("version", 1)
    if version > FORMAT_VERSION:
        raise top.error("version", f"this Starloom reads version {FORMAT_VERSION}, not {version}")
    top.allow("version", *TOP_KEYS, "cpu", "device", "peer_link", "cost")
    cpu = top.table("cpu").allow("workers", *_WATTS).require("workers")
    devices = _devices(top)
    given = {key: read(top, key) for key, read in TOP_KEYS.items() if key in top.values}
    if (nodes := given.get("nodes", 1)) > 1:
        top.require("network")
    costs = _costs(top, devices)
    most_cpus = min(MAX_WORKERS, MAX_CLUSTER_CPUS // nodes)
    return given | {
        "cpus": cpu.count("workers", 0 if devices else 1, most_cpus),
        "devices": tuple(devices),
        "peer_links": _peer_links(top, [device.name for device in devices]),
        "cpu_idle_watts": cpu.number("idle_watts"),
        "cpu_busy_watts": cpu.number("busy_watts"),
        "costs": CostTable(costs.keys, lambda task: costs.get(task, [])),
    }


def _devices(top: Table) -> list[MachineDevice]:
    devices: dict[str, MachineDevice] = {}
    counts = Counter[str]()
    for table in top.tables("device"):
        kind = table.allow(*_DEVICE_KEYS, *_WATTS).require("kind").text("kind")
        try:
            back_end_of(kind)
        except ValueError as error:
            raise table.error("kind", str(error)) from None
        both = table.link("link")
        upload, download = table.link("upload") or both, table.link("download") or both
        if upload is None or download is None:
            raise table.error("link", "a device needs a link, or an upload and a download")
        count = table.count("count", 0, MAX_DEVICES - len(devices))
        if len(devices) == MAX_DEVICES:
            raise table.error("", f"a node has at most {MAX_DEVICES} devices")
        memory, hardware = table.count("memory_bytes", 1), table.text("hardware")
        idle, busy = map(table.number, _WATTS)
        for _ in range(1 if count is None else count):
            name = table.text("name") or f"{kind}{counts[kind]}"
            counts[kind] += 1
            if name in devices or name in kinds_in():
                raise table.error("name", f"{name!r} is taken. Alike devices share `hardware`")
            devices[name] = MachineDevice(
                kind, name, upload, download, memory, idle, busy, hardware
            )
    return list(devices.values())


def _peer_links(top: Table, names: list[str]) -> dict[tuple[str, str], Link]:
    links = {}
    for table in top.tables("peer_link"):
        table.allow("from", "to", "latency_s", "bytes_per_s")
        ends = []
        for key in ("from", "to"):
            name = table.text(key)
            if name is not None and name not in names:
                raise table.error(key, f"{name!r} is not among the devices: {', '.join(names)}")
            ends.append(names if name is None else [name])
        link = table.as_link()
        links.update({(a, b): link for a in ends[0] for b in ends[1] if a != b})
    return links


def _costs(top: Table, devices: list[MachineDevice]) -> dict[str, list[Cost]]:
    places = {*kinds_in(), *(name for d in devices for name in (d.name, d.hardware) if name)}
    by_task = defaultdict[str, dict[tuple[str, str | None], Cost]](dict)
    for table in top.tables("cost"):
        table.allow("task", "on", "implementation", "watts", "entries", *_ENTRY_KEYS)
        task, on = table.require("task", "on").text("task"), table.text("on")
        # The cost of a numbered device outlives it, so that a device is easy to take out.
        if on not in places and not _is_accelerator(on.rstrip("0123456789")):
            raise table.error("on", f"{on!r} is not one of {', '.join(sorted(places))}")
        label = table.text("implementation")
        cost = by_task[task].setdefault((on, label), Cost(on, label))
        if "watts" in table.values:
            cost.watts = table.number("watts")
        entries = [entry.allow(*_ENTRY_KEYS) for entry in table.tables("entries")]
        if set(table.values) & set(_ENTRY_KEYS) or not (entries or "watts" in table.values):
            entries.append(table)
        for entry in entries:
            _add_entry(cost, entry)
    return {task: list(costs.values()) for task, costs in by_task.items()}


def _is_accelerator(kind: str) -> bool:
    try:
        return bool(back_end_of(kind))
    except ValueError:
        return False


def _add_entry(cost: Cost, entry: Table) -> None:
    footprint = _footprint(entry)
    if "joules" not in entry.values:
        entry.require("seconds")
    samples = entry.count("samples", 1) or 1
    for quantity, (mean_key, std_key) in AMOUNTS.items():
        if std_key in entry.values:
            entry.require(mean_key)
        mean, std = entry.number(mean_key), entry.number(std_key) or 0.0
        if mean is None:
            continue
        model = cost.models.setdefault(quantity, Model())
        if (quantity in cost.constants) if footprint is None else (footprint in model.entries):
            raise entry.error(mean_key, f"given twice for {footprint or 'calls of any size'}")
        if footprint is None:
            cost.constants[quantity] = Estimate(mean, std, "constant")
        else:
            model.set(footprint, Summary(samples, mean, std * std * samples))


def _footprint(entry: Table) -> Footprint | None:
    size = entry.count("bytes", 0)
    texts = entry.get("arrays", (list,), 'a list such as ["float32[960,960]"]')
    if size is not None and texts is not None:
        raise entry.error("arrays", "give bytes or arrays, not both")
    scalars, terms = (
        tuple((name, table.number(name, -1e100)) for name in table.values)
        for table in (entry.table("scalars"), entry.table("terms"))
    )
    if texts is not None:
        return Footprint(tuple(_array(entry, text) for text in texts), scalars, terms)
    if scalars or terms:
        raise entry.error("arrays", "scalars and terms need this key, even if it is []")
    return None if size is None else Footprint.of_size(size)


def _array(entry: Table, text: object) -> tuple[tuple[int, ...], str]:
    try:
        found = isinstance(text, str) and len(text) <= 1000 and _ARRAY.fullmatch(text.strip())
        if not (found and _DTYPE.fullmatch(name := found[1].strip())):
            raise ValueError
        shape = tuple(int(length) for length in found[2].split(",") if length.strip())
        if not is_array(shape, dtype := np.dtype(name).str):
            raise ValueError
        return shape, dtype
    except (TypeError, ValueError):
        cause = f'expected a dtype and a shape such as "float32[960,960]", found {text!r:.60}'
        raise entry.error("arrays", cause) from None
