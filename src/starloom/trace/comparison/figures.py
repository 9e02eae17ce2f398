"""What a comparison found."""

from dataclasses import dataclass
from typing import Any

from starloom.trace.comparison.effects import MORE, SLOWER, TRANSFERS, WAITING
from starloom.trace.text import seconds

CAUSES = {SLOWER: "Slower tasks", MORE: "More tasks", TRANSFERS: "Transfers", WAITING: "Waiting"}


@dataclass(frozen=True)
class Change:
    """One difference that is beyond noise. `change_s` is what it adds to the makespan."""

    cause: str  # slower_tasks, more_tasks, transfers or waiting
    name: str | None  # of the task, or the kind of waiting
    title: str
    evidence: str
    change_s: float


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Figures:
    """Every change is B less A, so that a positive one is a loss."""

    verdict: str
    outcome: str  # slower, faster or same
    change_s: float
    change: float  # as a fraction of A's makespan
    noise_s: float
    threshold: float | None
    passed: bool | None
    causes_s: dict[str, float]
    changes: list[Change]
    a: dict[str, Any]
    b: dict[str, Any]
    tasks: list[dict[str, Any]]
    notes: list[str]


def signed(value_s: float) -> str:
    text = seconds(value_s)
    return f"+{text}" if value_s > 0 and text != "0 s" else text


def run_rows(result: Figures) -> list[list[str]]:
    def row(label: str, run: dict[str, Any]) -> list[str]:
        counts = (f"{run[key]:,.0f}" for key in ("tasks", "transfers", "workers", "ranks", "runs"))
        return [label, seconds(run["makespan_s"]), *counts]

    header = ["Run", "Makespan", "Tasks", "Transfers", "Workers", "Ranks", "Runs"]
    return [header, row("A", result.a), row("B", result.b)]


def task_rows(result: Figures, most: int) -> list[list[str]]:
    """The first cell of a row is the user's own text."""
    rows = [["Task", "Count A", "Count B", "Mean A", "Mean B", "By speed", "By count", "Speed"]]
    for task in result.tasks[:most]:
        means = [task["mean_a_s"], task["mean_b_s"]]
        rows.append(
            [
                task["name"],
                *(f"{task[key]:,.0f}" for key in ("count_a", "count_b")),
                *("-" if mean is None else seconds(mean) for mean in means),
                *(signed(task[key]) for key in ("by_speed_s", "by_count_s")),
                task["speed"] or "-",
            ]
        )
    return rows
