"""Writes stored models in StarPU's format version 45."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from starloom.models.identity import cpu_hardware
from starloom.models.model import Entries
from starloom.models.records import IMPORTED, Key, Summary
from starloom.models.starpu.footprints import starpu_footprint
from starloom.models.starpu.importing import device_index, origin
from starloom.models.starpu.model_file import KINDS, MICROSECOND, kept_hash
from starloom.models.store import Store

STARPU_MINIMUM = 10  # it predicts nothing from an entry with fewer samples
_MAX_COUNT = 2**31 - 1

Hashed = dict[int, tuple[int, Summary]]  # size and samples, by StarPU's footprint


class Exported(NamedTuple):
    text: str
    implementations: list[tuple[str, Key]]  # StarPU's name for each, such as "cpu0_impl1"
    entries: int
    notes: list[str]


def export_models(store: Store, keys: Sequence[Key], gpus: int, fortran: bool) -> Exported:
    """`keys` are of one task and quantity, the newest first."""
    combinations = _combinations(keys, gpus)
    lines = ["# Performance Model Version", "45", "", "# number of combinations"]
    lines.append(str(len(combinations)))
    named, counts, collisions = [], list[int](), 0
    for (kind, index), implementations in sorted(combinations.items()):
        lines += ["", f"# {kind}{index}: device count, type, id, cores; implementation count"]
        lines += map(str, (1, KINDS.index(kind), index, 1, len(implementations)))
        for number, key in enumerate(implementations):
            entries = store.entries(key)
            hashed = _hashed(entries, fortran)
            collisions += len(entries) - len(hashed)
            counts += [summary.count for _, summary in hashed.values()]
            named.append((f"{kind}{index}_impl{number}", key))
            lines.append(f"# Model for {named[-1][0]}")
            lines += _block(hashed, MICROSECOND if key.quantity == "time" else 1.0)

    notes = []
    written = {key.hardware for _, key in named}
    if others := sorted({key.hardware for key in keys} - written):
        notes.append(f"left out {'; '.join(others)}. --hardware chooses")
    if collisions:
        notes.append(
            f"left out {collisions} less sampled entries that share a StarPU footprint, "
            "which has no dtypes or scalars"
        )
    if few := sum(count < STARPU_MINIMUM for count in counts):
        notes.append(f"StarPU will not use {few} entries of under {STARPU_MINIMUM} samples")
    return Exported("\n".join(lines) + "\n", named, len(counts), notes)


def _combinations(keys: Sequence[Key], gpus: int) -> dict[tuple[str, int], list[Key]]:
    """A file describes one host: measured models come before imported, and this CPU first."""
    ranked = sorted(keys, key=lambda key: (key.code == IMPORTED, key.hardware != cpu_hardware()))
    sources: dict[str, tuple[str, bool]] = {}
    chosen: dict[tuple[str, int], dict[str, Key]] = {}
    for key in ranked:
        host, label = origin(key.hardware) or (key.hardware, None)
        if label is None:
            indices = list(range(1 if key.kind == "cpu" else gpus))
        else:
            indices = [index for index in [device_index(label)] if index is not None]
        source = (host, key.code == IMPORTED)
        if indices and key.kind in KINDS and sources.setdefault(key.kind, source) == source:
            for index in indices:
                chosen.setdefault((key.kind, index), {}).setdefault(key.implementation, key)
    return {device: [found[n] for n in sorted(found)] for device, found in chosen.items()}


def _hashed(entries: Entries, fortran: bool) -> Hashed:
    hashed = {}
    for footprint, summary in sorted(entries.items(), key=lambda item: item[1].count):
        kept = kept_hash(footprint)
        value = starpu_footprint(footprint, fortran) if kept is None else kept
        hashed[value] = (footprint.size_bytes, summary)
    return hashed


def _block(hashed: Hashed, unit: float) -> list[str]:
    rows, points = [], []
    for value, (size, summary) in sorted(hashed.items(), key=lambda item: item[1][0]):
        n, mean, dev = min(summary.count, _MAX_COUNT), summary.mean / unit, summary.std / unit
        amounts = (0.0, mean, dev, n * mean, n * (mean * mean + dev * dev))
        rows.append("\t".join([f"{value:08x}", str(size), *(f"{x:.9e}" for x in amounts), str(n)]))
        if size > 0 and mean > 0:
            points.append((size, mean, min(n, _MAX_COUNT // len(hashed))))
    return [
        "# number of entries",
        str(len(rows)),
        "# sumlnx\tsumlnx2\tsumlny\tsumlnxlny\talpha\tbeta\tn\tminx\tmaxx",
        _linear(points),
        "# a\tb\tc",
        "nan\tnan\tnan",
        "# not multiple-regression-base",
        "0",
        "# hash\tsize\tflops\tmean\tdev\tsum\tsum2\tn",
        *rows,
    ]


def _linear(points: list[tuple[int, float, int]]) -> str:
    """The sums and the fit that a regression-based codelet reads, and goes on from."""
    sizes = [size for size, _, _ in points]
    if not sizes or min(sizes) > 0.9 * max(sizes):
        return "0\t0\t0\t0\tnan\tnan\t0\t0\t0"
    logs = [(math.log(size), math.log(mean), n) for size, mean, n in points]
    total = sum(n for _, _, n in logs)
    powers = ((1, 0), (2, 0), (0, 1), (1, 1))
    sx, sxx, sy, sxy = (math.fsum(x**i * y**j * n for x, y, n in logs) for i, j in powers)
    beta = (total * sxy - sx * sy) / (total * sxx - sx * sx)
    alpha = math.exp(min((sy - beta * sx) / total, 700))
    fit = [f"{value:.12e}" for value in (sx, sxx, sy, sxy, alpha, beta)]
    return "\t".join([*fit, str(total), str(min(sizes)), str(max(sizes))])
