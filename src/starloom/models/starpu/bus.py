"""Reads a host's bus files: its device counts, and the links between its memories."""

import re
from pathlib import Path
from typing import NamedTuple

from starloom.models.records import Link
from starloom.models.starpu.lines import Lines, amount, count
from starloom.models.textfile import FormatError

Matrix = list[list[float | None]]


class Bus(NamedTuple):
    cores: int
    memories: list[str]  # "ram0", ..., "cuda0", ..., "opencl0", ..., in the matrices' order
    links: dict[tuple[str, str], Link]


def read_matrix(path: Path) -> Matrix:
    """Reads a bandwidth or latency file, and drops its padding of NaN."""
    lines = Lines(path)
    width = len(lines.peek())
    rows: Matrix = []
    while lines.remaining or not rows:
        texts = lines.take("a row of the matrix")
        if len(texts) != width:
            raise lines.error(f"this row has {len(texts)} values, and the first has {width}")
        rows.append([lines.parse(text, "each value", amount) for text in texts])
    used = [
        max(i, j) + 1
        for i, row in enumerate(rows)
        for j, value in enumerate(row)
        if value is not None and i != j
    ]
    size = max(used, default=1)
    if size > min(len(rows), width):
        raise lines.error(f"the matrix has {len(rows)} rows of {width}, and needs {size} of each")
    return [row[:size] for row in rows[:size]]


def read_bus(folder: Path, host: str) -> Bus:
    names = {path.name.removesuffix(".gz"): path for path in sorted(folder.iterdir(), reverse=True)}

    def file(suffix: str) -> Path:
        if (path := names.get(f"{host}.{suffix}")) is None:
            hosts = sorted(n.removesuffix(".config") for n in names if n.endswith(".config"))
            known = f"Hosts there: {', '.join(hosts) or 'none'}"
            raise FileNotFoundError(f"{folder} has no bus file {host}.{suffix}. {known}")
        return path

    counts = _read_counts(file("config"))
    kinds = {"ram": max(counts.get("numa", 1), 1)} | {k: counts.get(k, 0) for k in _DEVICE_KINDS}
    bandwidth, latency = (read_matrix(file(suffix)) for suffix in ("bandwidth", "latency"))
    needed = sum(kinds.values())
    for suffix, matrix in (("bandwidth", bandwidth), ("latency", latency)):
        if len(matrix) < needed:
            cause = f"it has {len(matrix)} memory nodes, and {host}.config counts {needed}"
            raise FormatError(file(suffix), cause)
    memories = [f"{kind}{index}" for kind, number in kinds.items() for index in range(number)]
    links = {}
    for i, source in enumerate(memories):
        for j, target in enumerate(memories):
            rate, delay = bandwidth[i][j], latency[i][j]
            if i != j and rate and delay is not None:
                if not (1e-6 <= rate < _LARGEST and delay < _LARGEST):
                    path = file("bandwidth" if delay < _LARGEST else "latency")
                    raise FormatError(path, f"its value from {source} to {target} is out of range")
                links[source, target] = Link(delay * 1e-6, rate * 1e6)
            elif i != j and "ram0" in (source, target) and not source[:3] == target[:3] == "ram":
                path = file("latency" if rate else "bandwidth")
                raise FormatError(path, f"it has no value from {source} to {target}")
    return Bus(counts["cpu"], memories, links)


_DEVICE_KINDS = ("cuda", "opencl")
_LARGEST = 1e30


def _read_counts(path: Path) -> dict[str, int]:
    """Which lines there are changes with the release, so go by their comments."""
    lines = Lines(path)
    counts: dict[str, int] = {}
    while lines.remaining:
        (value,) = lines.values("a count and its comment", count=count)
        if named := re.search(r"\b(cpu|numa|cuda|opencl)s?\b", lines.comment().lower()):
            counts.setdefault(named[1], value)
    if not counts.get("cpu"):
        raise lines.error("expected a line such as `12 # Number of CPUs`")
    return counts
