"""A comparison as one page, which needs no script, no other file and no network."""

from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from starloom.text import printable
from starloom.trace.comparison.figures import CAUSES, Figures, run_rows, signed, task_rows
from starloom.trace.text import seconds, short

_MOST_ROWS = 500

Curve = Sequence[tuple[float, int]]  # times, and the tasks that had ended by then


def render(result: Figures, curves: Sequence[Curve]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(seconds=seconds, signed=signed, short=short, text=printable)
    longest_s, most = (max(curve[-1][axis] for curve in curves) for axis in (0, 1))
    return environment.from_string(_asset("comparison", "page.html")).render(
        result=result,
        causes=CAUSES,
        widest_s=max(*map(abs, result.causes_s.values()), result.noise_s) or 1,
        changes=result.changes[:_MOST_ROWS],
        runs=run_rows(result),
        tasks=task_rows(result, _MOST_ROWS),
        longest_s=longest_s,
        most=most,
        curves=[
            " ".join(f"{1000 * t / (longest_s or 1):.1f},{200 - 200 * n / most:.1f}" for t, n in c)
            for c in curves
        ],
        style=Markup(_asset("report", "page.css")),
    )


def _asset(package: str, name: str) -> str:
    return resources.files("starloom.trace").joinpath(package, name).read_text(encoding="utf-8")
