"""Draws the README's chart from what `npbench.py --peers` printed, and the chart of all targets."""

import argparse
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import Target
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

HERE = Path(__file__).resolve().parent
# Each contender's label, and its columns for the first call and for warm ones.
CONTENDERS = {
    "Starloom\nthe same source": ("first", "ours"),
    "Numba\nrewritten": ("Numba first", "Numba warm"),
    "JAX\nrewritten": ("JAX first", "JAX warm"),
}
_COLUMNS = ("ours", "first", "Numba warm", "Numba first", "JAX warm", "JAX first")
_KERNEL = re.compile(r"(\w+) +[\d.]+ +[\d.]+((?: +(?:[\d.]+|-)){6}) +\d+  (?:bit for bit|close)")
_LEAST_SPEED = 0.005  # speeds are printed to two places, so 0.00 is at most this
_STYLE = {"svg.hashsalt": "starloom", "text.parse_math": False, "font.size": 11}


def common_speeds(printed: str) -> dict[str, dict[str, float]]:
    """Each column's speeds by kernel, for the kernels that every contender ran."""
    rows = {found[1]: found[2].split() for found in _KERNEL.finditer(printed)}
    rows = {name: cells for name, cells in rows.items() if "-" not in cells}
    if not rows:
        raise ValueError("no kernel has a figure for each contender: run npbench.py with --peers")
    return {
        column: {name: max(float(cells[index]), _LEAST_SPEED) for name, cells in rows.items()}
        for index, column in enumerate(_COLUMNS)
    }


@rc_context(_STYLE)
def draw_npbench(printed: str, output: Path) -> None:
    speeds = common_speeds(printed)
    figure = Figure(figsize=(8, 3.1), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for index, (axes, title) in enumerate(zip(panels, ("First run", "Warm"), strict=True)):
        means = {"NumPy": 1.0} | {
            label: statistics.geometric_mean(speeds[columns[index]].values())
            for label, columns in CONTENDERS.items()
        }
        colours = ["#1f6fb2" if label.startswith("Starloom") else "#a8b0b8" for label in means]
        axes.bar_label(axes.barh(list(means), list(means.values()), color=colours), fmt=" %.2f")
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        axes.margins(x=0.15)
    panels[0].invert_yaxis()
    machine = re.search(r"^.* cores, preset \w+$", printed, re.MULTILINE)
    figure.supxlabel(
        f"Speed as a multiple of NumPy's: geometric mean of the {len(speeds['ours'])} NPBench "
        f"kernels that all four ran.\n{machine[0] if machine else ''}",
        fontsize=9,
    )
    _save(figure, output)


def margin(target: Target) -> float | None:
    """How many times better than its bound it is, or None if a ratio means nothing."""
    if target.value <= 0 or target.bound <= 0:
        return None
    return target.value / target.bound if target.relation == ">=" else target.bound / target.value


@rc_context(_STYLE)
def draw_targets(results: Mapping[str, Sequence[Target]], title: str, output: Path) -> None:
    rows = [(name, target) for name, targets in results.items() for target in targets]
    figure = Figure(figsize=(13, 1.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (_, target) in enumerate(rows):
        colour, ratio = "#1f6fb2" if target.met else "#c0392b", margin(target) or 1
        axes.plot([1, ratio], [place, place], color=colour, marker="o", markevery=[1])
    labels = [f"{name}: {t.name}  {t.value:.3g} {t.relation} {t.bound:g}" for name, t in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(rows), -1), title=title)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Times better than the target. Red misses it.")
    _save(figure, output)


def _save(figure: Figure, output: Path) -> None:
    """Without a date, so that the same results give the same file."""
    figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws the README's chart.")
    parser.add_argument("results", nargs="?", type=Path, default=HERE / "results" / "npbench.txt")
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent / "docs" / "npbench.svg")
    chosen = parser.parse_args()
    try:
        draw_npbench(chosen.results.read_text(), chosen.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
