"""Stored models and StarPU's files in one form, for showing and plotting."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from starloom.models.model import Entries, cheapest_by_size, size_family
from starloom.models.records import IMPORTED, Footprint, Key
from starloom.models.starpu.importing import origin
from starloom.models.starpu.model_file import (
    LAYOUT_2009,
    MICROSECOND,
    Block,
    entries_of,
    kept_hash,
    read_model,
)
from starloom.models.store import Store

AMOUNT_KEYS = {"time": ("mean_s", "std_s"), "energy": ("mean_j", "std_j")}


class Row(NamedTuple):
    footprint: str
    size_bytes: int
    mean: float | None
    std: float | None
    samples: int
    details: dict[str, Any]


class Series(NamedTuple):
    """One implementation on one device."""

    device: str
    kind: str
    implementation: str
    hardware: str | None
    code: str | None
    quantity: str
    rows: list[Row]
    entries: Entries  # what predictions are made from
    regressions: list[dict[str, Any]]  # those that a StarPU file holds

    @property
    def title(self) -> str:
        numbered = self.implementation.isdigit()
        name = f"implementation {self.implementation}" if numbered else self.implementation
        return ", ".join(filter(None, [self.device, name, self.hardware, self.code]))

    def describe(self) -> dict[str, Any]:
        names = ("device", "kind", "implementation", "hardware", "code", "quantity")
        return {name: getattr(self, name) for name in names}

    def families(self) -> list[Entries]:
        """The groups of entries within which sizes are comparable."""
        groups = defaultdict[object, Entries](dict)
        for footprint, summary in self.entries.items():
            groups[size_family(footprint)][footprint] = summary
        return list(groups.values())


def device_of(key: Key) -> str:
    return found[1] if (found := origin(key.hardware)) else key.kind


def stored_series(store: Store, keys: Iterable[Key]) -> list[Series]:
    found = []
    for key in keys:
        entries = store.entries(key)
        rows = [
            Row(_text(f), f.size_bytes, summary.mean, summary.std, summary.count, _details(f))
            for f, summary in entries.items()
        ]
        rows.sort(key=lambda row: (row.size_bytes, row.footprint))
        if key.code == IMPORTED:
            entries = cheapest_by_size([entries])
        names = (device_of(key), key.kind, key.implementation, key.hardware, key.code, key.quantity)
        found.append(Series(*names, rows, entries, []))
    return sorted(found, key=lambda series: (series.device, series.implementation))


def _text(footprint: Footprint) -> str:
    kept = kept_hash(footprint)
    return str(footprint) if kept is None else f"{kept:08x}"


def _details(footprint: Footprint) -> dict[str, Any]:
    if footprint.size_only:
        return {}
    return {
        "shapes": [shape for shape, _ in footprint.arrays],
        "dtypes": [dtype for _, dtype in footprint.arrays],
    }


def file_series(path: Path, quantity: str) -> tuple[list[Series], dict[str, Any]]:
    """Also gives facts about the file."""
    file = read_model(path)
    unit = MICROSECOND if quantity == "time" else 1.0
    found = []
    for architecture in file.architectures:
        device, kind = file.label(architecture), file.kind(architecture.devices[0][0])
        for index, block in enumerate(architecture.implementations):
            rows = [
                Row(
                    f"{entry.footprint:08x}",
                    entry.size,
                    _scaled(entry.mean, unit),
                    _scaled(entry.dev, unit),
                    entry.n,
                    {"flops": entry.flops},
                )
                for entry in block.entries
            ]
            entries = entries_of(block, unit, keep_hash=False)
            names = (device, kind, str(index), None, None, quantity)
            found.append(Series(*names, rows, entries, _regressions(block, unit)))
    version = "2009" if file.version == LAYOUT_2009 else file.version
    return found, {"version": version, "trailing_lines": file.trailing_lines}


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else float(f"{value * unit:.12g}")


def _regressions(block: Block, unit: float) -> list[dict[str, Any]]:
    """In seconds or joules."""
    found: list[dict[str, Any]] = []
    alpha, beta, (a, b, c) = block.linear.alpha, block.linear.beta, block.nonlinear
    if alpha is not None and beta is not None:
        found.append({"form": "alpha*size^beta", "alpha": _scaled(alpha, unit), "beta": beta})
    if a is not None and b is not None and c is not None:
        found.append({"form": "a*size^b + c", "a": _scaled(a, unit), "b": b, "c": _scaled(c, unit)})
    if block.coefficients:
        values = [_scaled(value, unit) for value in block.coefficients]
        found.append({"form": "terms", "terms": block.terms, "coefficients": values})
    return found
