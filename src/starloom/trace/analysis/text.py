"""An explanation for a terminal, and the rows that the report shares with it."""

import textwrap
from typing import TYPE_CHECKING, Any

from starloom.text import printable
from starloom.trace.analysis.split import PARTS
from starloom.trace.analysis.wording import counted, figure, seconds, short
from starloom.trace.text import size

if TYPE_CHECKING:
    from starloom.trace.analysis.explanation import Explanation

_WIDTH = 100
_BAR = 30
_TASK_ROWS = 10


def headline_figures(result: "Explanation") -> list[tuple[str, str, str]]:
    """Each with a label, a value and a remark."""
    ranks = len({worker["rank"] for worker in result.workers})
    machine = counted(len(result.workers), "worker") + (f" in {ranks} ranks" if ranks > 1 else "")
    tasks = counted(sum(row["count"] for row in result.tasks), "task")
    rows = [("Makespan", seconds(result.makespan_s), f"{tasks} on {machine}")]
    if result.critical_path is None or result.critical_path_s is None:
        rows.append(("Critical path", "unknown", ""))
    else:
        remark = f"the longest chain, of {counted(result.critical_path['tasks'], 'task')}"
        if crossings := result.critical_path["rank_crossings"]:
            remark += f"; it changes rank {counted(crossings, 'time')}"
        rows.append(("Critical path", seconds(result.critical_path_s), remark))
    how = "by speed" if len({worker["device"] for worker in result.workers}) > 1 else "evenly"
    rows.append(("Work bound", seconds(result.work_bound_s), f"all computing, shared out {how}"))
    ratio = result.makespan_s / result.lower_bound_s if result.lower_bound_s else 1
    rows.append(
        (
            "Lower bound",
            seconds(result.lower_bound_s),
            f"the run took {figure(ratio)} times as long",
        )
    )
    if result.gflops is not None:
        rows.append(("GFLOP/s", figure(result.gflops), "of the tasks that declare their flops"))
    if result.joules is not None:
        remark = f"{figure(result.joules / (result.makespan_s or 1))} W on average"
        if result.gflop_per_joule is not None:
            remark += f", {figure(result.gflop_per_joule)} GFLOP/J"
        rows.append(("Energy", f"{figure(result.joules)} J", remark))
    return rows


def task_columns(result: "Explanation") -> dict[str, list[tuple[float | None, str]]]:
    """By heading, each row's number and its text. A column that is all unknown is left out."""
    rows = result.tasks

    def column(values: list[Any], show: Any = figure) -> list[tuple[float | None, str]]:
        return [(value, "" if value is None else show(value)) for value in values]

    estimated = any(row["joules_source"] == "power curve" for row in rows)
    chosen = {
        "Count": ("count", "{:,}".format),
        "Total": ("total_s", seconds),
        "Mean": ("mean_s", seconds),
        "Median": ("median_s", seconds),
        "95%": ("p95_s", seconds),
        "Max": ("max_s", seconds),
        "On path": ("critical_path_s", seconds),
        "Predicted": ("predicted_mean_s", seconds),
        "GFLOP/s": ("gflops", figure),
        "J/task" + " (est.)" * estimated: ("mean_joules", figure),
        "GFLOP/J" + " (est.)" * estimated: ("gflop_per_joule", figure),
    }
    columns = {title: column([r[key] for r in rows], show) for title, (key, show) in chosen.items()}
    units = {name: metric["unit"] for row in rows for name, metric in row["metrics"].items()}
    for name, unit in units.items():
        if unit != "J":
            title = f"{short(name)}/task" + (f" ({short(unit)})" if unit else "")
            columns[title] = column([row["metrics"].get(name, {}).get("mean") for row in rows])
    return {title: cells for title, cells in columns.items() if any(text for _, text in cells)}


def as_text(result: "Explanation") -> str:
    lines = [*_wrapped(result.verdict), ""]
    lines += [f"{a:<15}{b:>9}   {c}".rstrip() for a, b, c in headline_figures(result)]
    lines += ["", "Worker time"]
    total = sum(result.worker_time_s.values()) or 1
    for part, label in PARTS.items():
        spent = result.worker_time_s[part]
        if spent or part != "placement":
            bar = "#" * round(_BAR * spent / total)
            lines.append(f"  {label:<28}{seconds(spent):>9}{spent / total:>8.1%}  {bar}".rstrip())
    lines += ["", "Findings" if result.findings else "No findings."]
    for number, finding in enumerate(result.findings, 1):
        lines += _wrapped(f"{finding.title} (about {seconds(finding.cost_s)})", f"  {number}. ")
        lines += _wrapped(finding.evidence, "     Evidence: ")
        lines += _wrapped(finding.remedy, "     Remedy:   ")
    lines += ["", *_task_table(result)]
    if result.messages:
        lines += ["", _traffic(result.messages)]
    if result.notes:
        lines += ["", "Notes"]
        lines += [line for note in result.notes for line in _wrapped(note, "  - ")]
    return "\n".join(lines)


def _traffic(pairs: list[dict[str, Any]]) -> str:
    messages = counted(sum(pair["count"] for pair in pairs), "message")
    if not (sized := [pair for pair in pairs if pair["bytes"] is not None]):
        return f"{messages} of unknown size."
    busiest = max(sized, key=lambda pair: pair["bytes"])
    return (
        f"{messages} carried {size(sum(pair['bytes'] for pair in sized))}. Most went from rank "
        f"{busiest['from_rank']} to rank {busiest['to_rank']}: {size(busiest['bytes'])}."
    )


def _task_table(result: "Explanation") -> list[str]:
    shown = result.tasks[:_TASK_ROWS]
    columns = [
        ["Task", *(short(row["name"], 32) for row in shown)],
        ["On", *(short(row["device"], 10) for row in shown)],
        *(
            [title, *(text for _, text in cells[:_TASK_ROWS])]
            for title, cells in task_columns(result).items()
            if title not in ("Median", "95%", "Max")
        ),
    ]
    padded = [
        [(cell.ljust if index < 2 else cell.rjust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    if more := len(result.tasks) - len(shown):
        lines.append(f"and {more:,} more, in the report and under --json")
    return lines


def _wrapped(text: str, first: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )
