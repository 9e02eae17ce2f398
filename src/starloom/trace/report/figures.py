"""The figures of an explanation, and the rows that its text and its page share."""

from dataclasses import dataclass
from typing import Any

from starloom.trace import disk
from starloom.trace.analysis.causes import KINDS
from starloom.trace.analysis.findings import Finding
from starloom.trace.text import counted, figure, seconds, short

_CAUSE_ROWS = 8


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Figures:
    verdict: str
    makespan_s: float
    critical_path_s: float | None  # `None` if the trace holds no dependencies
    work_bound_s: float
    lower_bound_s: float
    worker_time_s: dict[str, float]  # by part; it adds up to the makespan times the workers
    causes: list[dict[str, Any]]  # of all that time but computing, the largest first
    findings: list[Finding]  # the costliest first
    notes: list[str]
    critical_path: dict[str, Any] | None
    gflops: float | None
    joules: float | None
    gflop_per_joule: float | None
    disk: dict[str, float] | None  # written_bytes, read_bytes and seconds, if the run spilled
    tasks: list[dict[str, Any]]
    workers: list[dict[str, Any]]
    messages: list[dict[str, Any]]


def headline_figures(result: Figures) -> list[tuple[str, str, str]]:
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
    remark = f"the run took {figure(ratio)} times as long"
    rows.append(("Lower bound", seconds(result.lower_bound_s), remark))
    if result.disk:
        remark = f"of workers' time, for {disk.volume(result.disk)}"
        rows.append(("Disk", seconds(result.disk["seconds"]), remark))
    if result.gflops is not None:
        rows.append(("GFLOP/s", figure(result.gflops), "of the tasks that declare their flops"))
    if result.joules is not None:
        remark = f"{figure(result.joules / (result.makespan_s or 1))} W on average"
        if result.gflop_per_joule is not None:
            remark += f", {figure(result.gflop_per_joule)} GFLOP/J"
        rows.append(("Energy", f"{figure(result.joules)} J", remark))
    return rows


def cause_rows(result: Figures) -> list[tuple[str, str, str, str]]:
    """The larger causes, in words, with their evidence, time and share of all workers' time.

    There are none if they would only repeat the parts.
    """
    total = sum(result.worker_time_s.values()) or 1
    shown = [row for row in result.causes[:_CAUSE_ROWS] if row["time_s"] >= 0.005 * total]
    if all(
        row["name"] is None and row["late_rank"] is None and row["cause"] != "disk" for row in shown
    ):
        return []
    rows = [
        (
            KINDS[row["cause"]][1] if late is None else f"waiting for rank {late}",
            short(row["name"] or "", 44),
            row["time_s"],
        )
        for row in shown
        for late in [row["late_rank"]]
    ]
    if rest := result.causes[len(shown) :]:
        rows.append((f"{len(rest)} more", "", sum(row["time_s"] for row in rest)))
    return [(cause, name, seconds(time), f"{time / total:.1%}") for cause, name, time in rows]


def task_columns(result: Figures) -> dict[str, list[tuple[float | None, str]]]:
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
