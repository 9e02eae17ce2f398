"""Fills the page's template."""

from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from starloom.text import printable
from starloom.trace import text
from starloom.trace.analysis.causes import PARTS
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.report import curves
from starloom.trace.report.figures import Figures, cause_rows, headline_figures, task_columns
from starloom.trace.report.lanes import Lanes, pack

_SCRIPTS = ("common.js", "bars.js", "gantt.js", "charts.js", "main.js")
_COLOURS = "#6f9fd3 #f28e2b #6db562 #c290b5 #76b7b2 #edc948 #ff9da7 #b8937d #c5dff0"
_OTHER = "#a9afb6"
_MOST_BARS = 32
_MOST_TASK_ROWS = 500
_MOST_RANKS_IN_MATRIX = 64


def render(result: Figures, analysis: Analysis) -> str:
    run, lanes = analysis.run, Lanes(analysis)
    by_time = np.argsort(-np.bincount(run.name, run.duration, len(run.names)), kind="stable")
    colours = dict(zip(by_time.tolist(), _COLOURS.split(), strict=False))
    colour_of = {run.names[code]: colour for code, colour in colours.items()}
    points = curves.predictions(analysis)
    return _template().render(
        result=result,
        subject=_subject(analysis),
        figures=headline_figures(result),
        parts=analysis.breakdown.part_names,
        causes=cause_rows(result),
        bars=_time_bars(result),
        columns=task_columns(result),
        tasks=result.tasks[:_MOST_TASK_ROWS],
        colour_of=colour_of,
        other=_OTHER,
        other_names=len(run.names) > len(colours),
        kinds={layer["kind"] for row in lanes.rows for layer in row["layers"]},
        points=points,
        matrix=_matrix(result),
        style=Markup(_asset("page.css")),
        script=Markup("\n".join(map(_asset, _SCRIPTS))),
        data={
            "makespan": max(run.makespan, 1),
            "rows": lanes.rows,
            "labels": lanes.labels,
            "colours": colours,
            "other": _OTHER,
            "sources": [text.short(source, 300) for source in run.sources[1]],
            "charts": curves.charts(analysis),
            "points": points,
            "packed": pack(lanes.columns()),
        },
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        seconds=text.seconds, size=text.size, short=text.short, text=printable
    )
    return environment.from_string(_asset("page.html"))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _subject(analysis: Analysis) -> str:
    facts = analysis.run.trace.metadata
    program = PurePath(str(facts.extra.get("program") or "")).name
    words = [
        "" if program.startswith(("-", "__main__")) or program == "starloom" else program,
        f"scheduler {facts.scheduler}" if facts.scheduler else "",
        "simulated" if facts.simulated else "",
        f"{facts.format} trace" if facts.format != "starloom" else "",
    ]
    return " · ".join(text.short(word) for word in words if word)


def _time_bars(result: Figures) -> list[tuple[str, dict[str, float]]]:
    """A bar for each worker, or if they are many, for each kind on each rank, or each kind."""
    for label in ("{name}", "rank {rank} {device}", "{device}"):
        bars: dict[str, dict[str, float]] = {}
        for worker in result.workers:
            bar = bars.setdefault(label.format_map(worker), dict.fromkeys(PARTS, 0.0))
            for part, spent in worker["time_s"].items():
                bar[part] += spent
        if len(bars) <= _MOST_BARS:
            break
    return list(bars.items()) if len(bars) > 1 else []


def _matrix(result: Figures) -> dict[str, Any] | None:
    cells = {(pair["from_rank"], pair["to_rank"]): pair for pair in result.messages}
    ranks = sorted({rank for pair in cells for rank in pair})
    if not cells:
        return None
    return {
        "ranks": ranks[:_MOST_RANKS_IN_MATRIX],
        "of": len(ranks),
        "cells": cells,
        "most": max(pair["bytes"] or 0 for pair in result.messages) or 1,
    }
