"""Writes a machine file, laid out for editing."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

from starloom.models import Footprint, Link
from starloom.models.records import array_text
from starloom.models.textfile import write_text
from starloom.simulation.machine_costs import Cost
from starloom.simulation.machine_file import AMOUNTS, FORMAT_VERSION, TOP_KEYS


def write_machine(machine: dict[str, Any], path: Path) -> None:
    """Takes the fields of a `Machine`."""
    write_text(path, "\n".join(_sections(machine)))


def _sections(machine: dict[str, Any]) -> Iterator[str]:
    yield _section(
        "# A Starloom machine. Times are in seconds and sizes in bytes.",
        {"version": FORMAT_VERSION} | {key: machine[key] for key in TOP_KEYS},
    )
    watts = {"idle_watts": machine["cpu_idle_watts"], "busy_watts": machine["cpu_busy_watts"]}
    yield _section("[cpu]", {"workers": machine["cpus"], **watts})
    for device in machine["devices"]:
        yield _section("[[device]]", asdict(device))
    for (source, target), link in machine["peer_links"].items():
        yield _section("[[peer_link]]", {"from": source, "to": target, **asdict(link)})
    places = {"cpu", *(name for d in machine["devices"] for name in (d.name, d.hardware, d.kind))}
    for task in machine["costs"].tasks():
        for cost in machine["costs"].newest(task):
            if cost.on in places:
                yield _cost(task, cost)


def _cost(task: str, cost: Cost) -> str:
    values = {"task": task, "on": cost.on, "implementation": cost.implementation}
    amounts: dict[str, float | None] = {"watts": cost.watts}
    for quantity, constant in cost.constants.items():
        amounts.update(zip(AMOUNTS[quantity], (constant.mean, constant.std or None), strict=True))
    rows = []
    for quantity, model in cost.models.items():
        mean_key, std_key = AMOUNTS[quantity]
        for footprint, seen in sorted(model.entries.items(), key=lambda item: item[0].size_bytes):
            if all(abs(value) < 1e100 for _, value in footprint.scalars + footprint.terms):
                samples = min(seen.count, 2**62)
                row = {mean_key: seen.mean, std_key: seen.std or None, "samples": samples}
                rows.append(f"    {_value(_call(footprint) | row)},\n")
    if not rows and not cost.constants and cost.watts is None:
        return ""
    entries = f"entries = [\n{''.join(rows)}]\n" if rows else ""
    return _section("[[cost]]", values | amounts) + entries


def _call(footprint: Footprint) -> dict[str, Any]:
    if footprint.size_only:
        return {"bytes": footprint.size_bytes}
    return {
        "arrays": [array_text(shape, dtype) for shape, dtype in footprint.arrays],
        "scalars": dict(footprint.scalars) or None,
        "terms": dict(footprint.terms) or None,
    }


def _section(heading: str, values: dict[str, Any]) -> str:
    return "".join(f"{line}\n" for line in [heading, *_pairs(values)])


def _pairs(values: dict[str, Any]) -> list[str]:
    return [
        f"{key if re.fullmatch('[A-Za-z0-9_]+', key) else _value(key)} = {_value(value)}"
        for key, value in values.items()
        if value is not None
    ]


def _value(value: Any) -> str:
    if isinstance(value, str | bool):  # JSON's escapes are TOML's, but for this one character
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Link):
        return _value(asdict(value))
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, Integral):
        return str(value)
    return repr(float(f"{value:.12g}"))  # without the noise that a change of unit leaves
