"""Figures for each task name on each kind of device."""

from typing import Any

import numpy as np

from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.tracks import joules_shared_out
from starloom.trace.arrays import Reals, number_keys, quantiles
from starloom.trace.timeline import Track, task_metrics


def task_statistics(analysis: Analysis, tracks: list[Track]) -> list[dict[str, Any]]:
    """The costliest first. A figure that is not known is `None`."""
    run = analysis.run
    group = number_keys(run.name, run.kind)
    count, seconds = int(group.max()) + 1, run.duration / 1e9
    example = np.zeros(count, np.int64)
    example[group] = np.arange(len(run))

    def ratio(top: Reals, bottom: Reals | float) -> Reals:
        """The ratio of the two sums in each group, over its tasks that have both values."""
        both = np.isfinite(top + bottom)
        if not both.any():
            return np.full(count, np.nan)
        above, below = (np.bincount(group, np.where(both, v, 0), count) for v in (top, bottom))
        with np.errstate(over="ignore"):  # an infinite figure is reported as unknown
            return np.asarray(above / np.where(below > 0, below, np.nan))

    metrics = dict(task_metrics(run.trace, run.tasks))
    recorded = next((values for (_, unit), values in metrics.items() if unit == "J"), None)
    joules = joules_shared_out(run, tracks) if recorded is None else recorded
    gflop, sizes = run.reals("flops") / 1e9, np.bincount(group)
    total = np.bincount(group, seconds)
    levels = quantiles(group, seconds, count, 0, 0.5, 0.95, 1)
    columns = {
        "total_s": total,
        "mean_s": total / sizes,
        **dict(zip(("min_s", "median_s", "p95_s", "max_s"), levels, strict=True)),
        "critical_path_s": np.bincount(
            group[analysis.path], analysis.work[analysis.path] / 1e9, count
        )
        + (0.0 if analysis.order else np.nan),
        "predicted_mean_s": ratio(run.reals("predicted_s"), 1.0),
        "gflops": ratio(gflop, seconds),
        "mean_joules": ratio(joules, 1.0),
        "gflop_per_joule": ratio(gflop, joules),
    }
    means = {key: ratio(values, 1.0) for key, values in metrics.items()}
    measured = {name: np.bincount(group, np.isfinite(v)) for (name, _), v in metrics.items()}
    source = "power curve" if recorded is None else "recorded"
    return [
        {
            "name": run.names[run.name[example[g]]],
            "device": run.kinds[run.kind[example[g]]],
            "count": int(sizes[g]),
            **{key: _figure(values[g]) for key, values in columns.items()},
            "joules_source": source if np.isfinite(columns["mean_joules"][g]) else None,
            "metrics": {
                name: {"mean": float(mean[g]), "unit": unit, "tasks": int(measured[name][g])}
                for (name, unit), mean in means.items()
                if np.isfinite(mean[g])
            },
        }
        for g in np.argsort(-total, kind="stable")
    ]


def _figure(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
