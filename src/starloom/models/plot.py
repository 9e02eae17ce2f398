"""Cost against size: the entries as points, and the predictions between them as a line."""

import warnings
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from starloom.models.model import Entries, merge_by_size
from starloom.models.records import array_text
from starloom.models.regression import NEGLIGIBLE, SizeCurve
from starloom.models.series import Series
from starloom.text import printable

FORMATS = ("png", "svg", "pdf")
MAX_CURVES = 20
_MARKERS = "os^Dv"
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False}


def plot(title: str, series: Sequence[Series], path: Path) -> list[str]:
    """Returns the labels of the curves. Zero sizes and costs have no place on these axes."""
    form = path.suffix[1:].lower()
    if form not in FORMATS:
        raise ValueError(f"{path} must end in one of .{', .'.join(FORMATS)}")
    curves = _curves(series)
    if not curves:
        raise ValueError(f"{title} has no entry with a size and a cost above zero to plot")
    if len(curves) > MAX_CURVES:
        title += f" (the {MAX_CURVES} most sampled of {len(curves)} curves)"
        curves.sort(key=lambda curve: -sum(summary.count for summary in curve[1].values()))
        del curves[MAX_CURVES:]

    with rc_context(_PLAIN_TEXT), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 5), dpi=130)
        axes = figure.add_subplot(xscale="log", yscale="log")
        handles = [_draw(axes, index, entries) for index, (_, entries) in enumerate(curves)]
        labels = [printable(label)[:100] for label, _ in curves]
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, -0.14), frameon=False)
        _widen(axes)
        _label(axes, printable(title)[:100], series[0].quantity)
        image = BytesIO()
        figure.savefig(image, format=form, bbox_inches="tight")
    path.write_bytes(image.getvalue())
    return labels


def _curves(series: Sequence[Series]) -> list[tuple[str, Entries]]:
    curves = []
    for one in series:
        for family in one.families():
            first = next(iter(family))
            types = {array_text((), dtype).removesuffix("[]") for _, dtype in first.arrays if dtype}
            parts = [one.title, *sorted(types), *(f"{n}={v:g}" for n, v in first.scalars)]
            shown = {f: s for f, s in family.items() if f.size_bytes > 0 and s.mean > NEGLIGIBLE}
            if shown:
                curves.append((", ".join(parts), shown))
    return curves


def _draw(axes: Axes, index: int, entries: Entries) -> ErrorbarContainer:
    colour = colormaps["tab10"](index % 10)
    sizes = [float(footprint.size_bytes) for footprint in entries]
    means = np.array([summary.mean for summary in entries.values()])
    stds = np.array([summary.std for summary in entries.values()])
    marker = _MARKERS[(index + index // 10) % len(_MARKERS)]
    bars = [np.minimum(stds, 0.8 * means), stds]
    points = axes.errorbar(sizes, means, bars, fmt=marker, color=colour, markersize=4, capsize=2)
    if min(sizes) < max(sizes):
        curve = SizeCurve(merge_by_size(entries))
        grid = np.unique(np.geomspace(min(sizes), max(sizes), 200).round())
        found = [(x, e.mean, e.std) for x in grid if (e := curve.predict(int(x))) is not None]
        x, mean, std = np.array(found).T
        axes.plot(x, mean, color=colour, linewidth=1)
        low = np.maximum(mean - std, 0.2 * mean)
        axes.fill_between(x, low, mean + std, color=colour, alpha=0.12, linewidth=0)
    return points


def _widen(axes: Axes) -> None:
    """Values that differ only by rounding would leave a logarithmic axis with no length."""
    spans = (axes.dataLim.intervalx, axes.set_xlim), (axes.dataLim.intervaly, axes.set_ylim)
    for (low, high), set_limits in spans:
        if 0 < high < 1.01 * low:
            set_limits(low / 1.5, high * 1.5)


def _label(axes: Axes, title: str, quantity: str) -> None:
    axes.set(title=title, xlabel="total size of the arrays", ylabel=f"{quantity} per call")
    for axis, unit in ((axes.xaxis, "B"), (axes.yaxis, "s" if quantity == "time" else "J")):
        low, high = axis.get_view_interval()
        if high / low < 300:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low > 4 else "all"))
        axis.set_major_formatter(EngFormatter(unit))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
