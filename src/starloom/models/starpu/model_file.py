"""Reads a performance model: format versions 42 to 45, and the unversioned layout of 2009."""

import math
from pathlib import Path
from typing import NamedTuple

from starloom.models.records import MAX_BYTES, Footprint, Summary
from starloom.models.starpu.lines import Field, Lines, amount, count, hexadecimal, number

VERSIONS = (42, 43, 44, 45)
LAYOUT_2009 = 2009
MICROSECOND = 1e-6
KINDS = ("cpu", "cuda", "opencl", "mic", "fpga", "mpi", "tcpip", "hip", "sycl")
HASH = "starpu_footprint"  # the scalar under which an imported entry keeps its hash


class Entry(NamedTuple):
    footprint: int
    size: int
    flops: float | None
    mean: float | None
    dev: float | None
    sum: float | None
    sum2: float | None
    n: int


class Linear(NamedTuple):
    """`alpha * size**beta`, with the sums that it was fitted from."""

    sumlnx: float | None
    sumlnx2: float | None
    sumlny: float | None
    sumlnxlny: float | None
    alpha: float | None
    beta: float | None
    n: int
    minx: int | None = None
    maxx: int | None = None


class NonLinear(NamedTuple):
    """`a * size**b + c`."""

    a: float | None
    b: float | None
    c: float | None


class Block(NamedTuple):
    """One implementation on one architecture. None stands for NaN."""

    linear: Linear
    nonlinear: NonLinear
    coefficients: list[float | None]  # of a multiple regression, the intercept first
    terms: list[str]  # their names, if the comment above them has them
    entries: list[Entry]


class Architecture(NamedTuple):
    devices: list[tuple[int, int, int]]  # type, id and cores of each
    implementations: list[Block]


class ModelFile(NamedTuple):
    version: int
    architectures: list[Architecture]
    trailing_lines: int  # after the declared combinations; StarPU ignores them too

    def kind(self, device_type: int) -> str:
        if device_type == 4 and self.version < 45:
            return "scc"
        return KINDS[device_type] if device_type < len(KINDS) else f"type{device_type}_"

    def label(self, architecture: Architecture) -> str:
        """Such as "cpu" or "cuda1"; "cpu0x4" is a task that runs on four cores at once."""
        if architecture.devices == [(0, 0, 1)]:
            return "cpu"
        return "+".join(
            f"{self.kind(kind)}{index}{f'x{cores}' if cores != 1 else ''}"
            for kind, index, cores in architecture.devices
        )


def read_model(path: Path) -> ModelFile:
    lines = Lines(path)
    if len(lines.peek(1)) == 7:  # an entry count, then a regression's sums
        version = LAYOUT_2009
        architectures = [Architecture([(t, 0, 1)], [_block(lines, version)]) for t in (0, 1)]
    else:
        version = lines.count("a StarPU model's format version")
        if version not in VERSIONS:
            raise lines.error(f"format version {version} is not one of 42 to 45")
        architectures = _combinations(lines, version) if version >= 44 else _by_type(lines, version)
    trailing = lines.remaining
    if trailing and (version not in (44, 45) or len(lines.peek()) > 1):
        lines.take("more")
        raise lines.error("there is more data than the counts above declare")
    return ModelFile(version, architectures, trailing)


def _combinations(lines: Lines, version: int) -> list[Architecture]:
    architectures = []
    for _ in range(lines.count("the number of combinations")):
        devices = [
            (lines.count("a device type"), lines.count("a device id"), lines.count("a core count"))
            for _ in range(lines.count("the number of devices"))
        ]
        if not devices:
            raise lines.error("a combination needs at least one device")
        architectures.append(Architecture(devices, _implementations(lines, version)))
    return architectures


def _by_type(lines: Lines, version: int) -> list[Architecture]:
    return [
        Architecture([(kind, index, width + 1)], _implementations(lines, version))
        for kind in range(5)
        for index in range(lines.count("the number of devices"))
        for width in range(lines.count("the number of worker widths"))
    ]


def _implementations(lines: Lines, version: int) -> list[Block]:
    return [_block(lines, version) for _ in range(lines.count("the number of implementations"))]


def _block(lines: Lines, version: int) -> Block:
    old = version == LAYOUT_2009
    entry_count = lines.count("the number of entries")
    sums: dict[str, Field] = dict.fromkeys(Linear._fields[:6], number)
    sums |= dict.fromkeys(Linear._fields[6 : 7 if old else 9], count)
    linear = Linear(*lines.values("a regression", **sums))
    nonlinear = NonLinear(*lines.values("a non-linear regression", a=number, b=number, c=number))
    coefficients, terms = _multiple(lines) if version == 45 else ([], [])

    columns: dict[str, Field] = {"footprint": hexadecimal, "size": count}
    columns |= {} if old else {"flops": number}
    columns |= {"mean": amount, "dev": amount, "sum": number, "sum2": number, "n": count}
    entries = []
    for index in range(entry_count):
        values = lines.values(f"entry {index + 1} of {entry_count}", **columns)
        if old:
            values.insert(2, None)
        entries.append(Entry(*values))
    return Block(linear, nonlinear, coefficients, terms, entries)


def _multiple(lines: Lines) -> tuple[list[float | None], list[str]]:
    first, *rest = lines.take("the number of coefficients")
    declared = lines.parse(first, "the number of coefficients", count)
    if declared != len(rest):
        raise lines.error(f"{declared} coefficient(s) are declared, and {len(rest)} follow")
    names = lines.comment(above=1).split()[1:]
    coefficients = [lines.parse(text, "a coefficient", number) for text in rest]
    return coefficients, names if len(names) == declared else []


def entries_of(block: Block, unit: float, keep_hash: bool) -> dict[Footprint, Summary]:
    """What a block says, as size-only entries. A bare regression is sampled over its range."""
    found: dict[Footprint, Summary] = {}
    for entry in block.entries:
        if entry.n and entry.mean is not None and entry.size < MAX_BYTES:
            scalars = ((HASH, float(entry.footprint)),) if keep_hash else ()
            footprint = Footprint(Footprint.of_size(entry.size).arrays, scalars)
            summary = Summary(entry.n, entry.mean * unit, ((entry.dev or 0) * unit) ** 2 * entry.n)
            if summary.usable:
                found[footprint] = found.get(footprint, Summary(0, 0)).merge(summary)
    low, high = block.linear.minx, block.linear.maxx
    law = regression_of(block)
    if found or law is None or not low or not high or max(low, high) >= MAX_BYTES // 2:
        return found
    a, b, c = law
    for step in range(5):
        size = round(low * (high / low) ** (step / 4))
        mean = (a * math.exp(min(b * math.log(size), 200)) + c) * unit
        if (summary := Summary(max(block.linear.n // 5, 1), mean)).usable:
            found[Footprint.of_size(size)] = summary
    return found


def kept_hash(footprint: Footprint) -> int | None:
    """StarPU's own footprint, if `entries_of` kept one."""
    kept = dict(footprint.scalars).get(HASH, -1) if footprint.size_only else -1
    return int(kept) if 0 <= kept < 2**32 else None


def regression_of(block: Block) -> tuple[float, float, float] | None:
    """`a`, `b` and `c` of the non-linear regression, or else of the linear one."""
    for a, b, c in (block.nonlinear, (block.linear.alpha, block.linear.beta, 0.0)):
        if a and b is not None and c is not None:
            return a, b, c
    return None
