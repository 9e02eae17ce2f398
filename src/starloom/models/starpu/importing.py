"""Brings StarPU's model files into the store."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from starloom.devices import discovery
from starloom.devices.base import Unavailable
from starloom.models.identity import cpu_hardware, device_hardware
from starloom.models.model import Entries
from starloom.models.records import IMPORTED, Key, Summary
from starloom.models.starpu.model_file import LAYOUT_2009, MICROSECOND, entries_of, read_model
from starloom.models.store import MAX_FOOTPRINTS, Store

_FOREIGN = re.compile(r"(.*) (\S+) \(StarPU\)", re.DOTALL)
_ONE_DEVICE = re.compile(r"cpu|(?:cuda|opencl)([0-9]+)")


class Imported(NamedTuple):
    models: dict[Key, Entries]
    notes: list[str]


def symbol_and_host(path: Path) -> tuple[str, str]:
    symbol, dot, host = path.name.removesuffix(".gz").rpartition(".")
    return (symbol, host) if dot and symbol else (host, "unknown")


def origin(hardware: str) -> tuple[str, str] | None:
    """The host and the device's label, if the hardware is that of an imported file."""
    found = _FOREIGN.fullmatch(hardware)
    return (found[1], found[2]) if found else None


def device_index(label: str) -> int | None:
    """The number in a label such as "cuda1". None for several cores or an unknown kind."""
    found = _ONE_DEVICE.fullmatch(label)
    return int(found[1] or 0) if found else None


def import_files(
    store: Store, paths: Iterable[Path], name: str | None, local: bool, quantity: str
) -> Imported:
    """All files are read before any is stored. An entry imported again replaces itself."""
    models = defaultdict[Key, Entries](dict)
    notes = []
    unit = MICROSECOND if quantity == "time" else 1.0
    for path in paths:
        file, (symbol, host) = read_model(path), symbol_and_host(path)
        if file.trailing_lines:
            notes.append(f"{path}: ignored what follows the declared combinations, as StarPU does")
        usable = False
        for architecture in file.architectures:
            kind, label = file.kind(architecture.devices[0][0]), file.label(architecture)
            for index, block in enumerate(architecture.implementations):
                entries = entries_of(block, unit, keep_hash=file.version != LAYOUT_2009)
                if not entries:
                    continue
                usable = True
                hardware = _local_hardware(kind, label) if local else f"{host} {label} (StarPU)"
                if hardware is None:
                    notes.append(f"{path}: left out {label}, which this machine does not have")
                    break
                model = models[Key(name or symbol, str(index), IMPORTED, hardware, kind, quantity)]
                for footprint, summary in entries.items():
                    model[footprint] = model.get(footprint, Summary(0, 0)).merge(summary)
        if not usable:
            notes.append(f"{path}: it has no samples and no regression over size to import")
    notes += [
        f"{key.task}: kept the {MAX_FOOTPRINTS} most sampled of {len(entries)} entries"
        for key, entries in models.items()
        if len(entries) > MAX_FOOTPRINTS
    ]
    store.add((key, *entry, True) for key, entries in models.items() for entry in entries.items())
    return Imported(dict(models), notes)


@cache
def _local_hardware(kind: str, label: str) -> str | None:
    index = device_index(label)
    if index is None:
        return None
    if kind == "cpu":
        return cpu_hardware()
    try:
        return device_hardware(discovery.find(kind)[index])
    except (Unavailable, IndexError, ValueError):
        return None
