"""What `starloom models list` and `show` print, as JSON and as text."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from starloom.models.series import AMOUNT_KEYS, Series, device_of
from starloom.models.store import Store
from starloom.text import table

_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"))
_WIDEST = 48


def listing(store: Store) -> dict[str, Any]:
    models = [
        {
            "name": key.task,
            "device": device_of(key),
            "kind": key.kind,
            "implementation": key.implementation,
            "hardware": key.hardware,
            "code": key.code,
            "quantity": key.quantity,
            "footprints": footprints,
            "samples": samples,
            "updated": datetime.fromtimestamp(updated, UTC).isoformat(timespec="seconds"),
        }
        for key, footprints, samples, updated in store.models()
    ]
    models.sort(key=lambda model: (model["name"], model["device"]))
    links = [
        {"from": a, "to": b, "latency_s": link.latency_s, "bytes_per_s": link.bytes_per_s}
        for (a, b), link in sorted(store.links().items())
    ]
    return {"store": str(store.path), "models": models, "links": links}


def listing_lines(report: dict[str, Any]) -> Iterator[str]:
    names = ["name", "device", "implementation", "quantity", "footprints", "samples"]
    names += ["code", "hardware"]
    if rows := [[model[name] for name in names] for model in report["models"]]:
        yield from table([names, *rows], (4, 5), _WIDEST)
    else:
        yield f"No models yet in {report['store']}"
    rows = [
        [k["from"], k["to"], amount(k["latency_s"], "s"), amount(k["bytes_per_s"], "B/s")]
        for k in report["links"]
    ]
    if rows:
        yield ""
        yield from table([["link from", "to", "latency", "bandwidth"], *rows], (2, 3), _WIDEST)


def shown(series: Sequence[Series]) -> dict[str, Any]:
    return {
        "entries": [
            {
                **one.describe(),
                "footprint": row.footprint,
                "size_bytes": row.size_bytes,
                **dict(zip(AMOUNT_KEYS[one.quantity], (row.mean, row.std), strict=True)),
                "samples": row.samples,
                **row.details,
            }
            for one in series
            for row in one.rows
        ],
        "regressions": [one.describe() | fit for one in series for fit in one.regressions],
    }


def shown_lines(series: Sequence[Series]) -> Iterator[str]:
    for one in series:
        unit = "s" if one.quantity == "time" else "J"
        yield one.title
        for fit in one.regressions:
            values = ", ".join(f"{name} = {value}" for name, value in fit.items() if name != "form")
            yield f"  {fit['form']} in {unit}: {values}"
        rows = [
            [r.size_bytes, amount(r.mean, unit), amount(r.std, unit), r.samples, r.footprint]
            for r in sorted(one.rows, key=lambda row: row.size_bytes)
        ]
        lines = table([["bytes", "mean", "std", "samples", "footprint"], *rows], range(4), _WIDEST)
        yield from (f"  {line}" for line in (lines if rows else ["no entries"]))
    if not series:
        yield "no entries"


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    scale, prefix = next((pair for pair in _PREFIXES if value >= pair[0]), (1.0, ""))
    return f"{value / scale:.4g} {prefix}{unit}"
