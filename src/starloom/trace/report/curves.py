"""The curves under the Gantt chart, and the points of predicted against measured."""

from typing import Any

import numpy as np

from starloom.trace import disk
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.spans import Rate
from starloom.trace.analysis.tracks import rate_of, read_tracks
from starloom.trace.report.lanes import links
from starloom.trace.text import short
from starloom.trace.traffic import bandwidth, rate_curves

_MOST_STEPS = 4000  # beyond this, a curve is averaged over as many equal stretches
_MOST_SERIES = 16
_MOST_CHARTS = 24
_MOST_POINTS = 4000
_FIRST = ("Ready tasks", "Memory", "Transfer bandwidth", "Bandwidth out", "Bandwidth in", "Power")


def charts(analysis: Analysis) -> list[dict[str, Any]]:
    run = analysis.run
    several = len(run.ranks) > 1
    found: dict[tuple[str, str], dict[str, Rate]] = {}

    def add(title: str, unit: str, name: str, rate: Rate) -> None:
        if len(rate.values):
            found.setdefault((title, unit), {})[name] = rate

    def on(rank: int, name: str) -> str:
        return f"r{rank} {name}".strip() if several else name

    if analysis.order or run.has("ready"):
        ready = Rate.summing(analysis.breakdown.runnable, run.start, np.ones(len(run)))
        add("Ready tasks", "", "", ready)
    for track in read_tracks(run, run.trace.tracks):
        shared = {"B": "Memory", "W": "Power"}.get(track.unit)
        shared = "Disk traffic so far" if track.name in disk.TRACKS else shared
        name = on(track.rank, track.name if shared else "")
        add(shared or track.name, track.unit, name, rate_of(track, run))
    for rank, name, starts, ends, sizes in links(analysis):
        for _, times, rates in rate_curves(np.zeros(len(sizes), np.int8), starts, ends, sizes):
            add("Transfer bandwidth", "B/s", on(rank, name), Rate(times, rates[:-1]))
    for track in read_tracks(run, bandwidth(run.trace)):
        add(track.name.capitalize(), track.unit, f"r{track.rank}", rate_of(track, run))

    ordered = sorted(found, key=lambda key: (*_FIRST, key[0]).index(key[0]))
    return [
        {
            "title": short(title)
            + (f" ({_MOST_SERIES} of {len(series)})" if len(series) > _MOST_SERIES else ""),
            "unit": short(unit),
            "series": [
                {"name": short(name), **_steps(rate, run.makespan)}
                for name, rate in list(series.items())[:_MOST_SERIES]
            ],
        }
        for title, unit in ordered[:_MOST_CHARTS]
        for series in [found[title, unit]]
    ]


def _steps(rate: Rate, makespan: int) -> dict[str, list[float]]:
    edges, values = rate.edges, rate.values
    if len(values) > _MOST_STEPS:
        span = max(edges[0], 0), min(edges[-1], makespan)
        edges = np.unique(np.linspace(*span, _MOST_STEPS + 1).astype(np.int64))
        values = rate.over(edges[:-1], edges[1:]) / np.diff(edges)
    return {"edges": edges.tolist(), "values": [float(f"{value:.4g}") for value in values]}


def predictions(analysis: Analysis) -> dict[str, Any]:
    """An even sample of the tasks that have a prediction, with each name at least once."""
    run = analysis.run
    predicted = run.reals("predicted_s") * 1e9
    rows = np.flatnonzero((predicted > 0) & (run.duration > 0))
    count = len(rows)
    if count > _MOST_POINTS:
        firsts = np.unique(run.name[rows], return_index=True)[1][:_MOST_POINTS]
        chosen = np.random.default_rng(0).choice(count, _MOST_POINTS, replace=False)
        rows = rows[np.union1d(firsts, chosen)]
    return {
        "of": count,
        "predicted": np.maximum(predicted[rows].round(), 1).tolist(),
        "measured": run.duration[rows].tolist(),
        "label": run.name[rows].tolist(),
    }
