"""An explanation for a terminal."""

import textwrap
from typing import Any

from starloom.text import printable, table
from starloom.trace.analysis.causes import PARTS
from starloom.trace.report.figures import Figures, cause_rows, headline_figures, task_columns
from starloom.trace.text import counted, seconds, short, size

_WIDTH = 100
_BAR = 30
_TASK_ROWS = 10


def as_text(result: Figures, parts: dict[str, str] = PARTS) -> str:
    lines = [*_wrapped(result.verdict), ""]
    lines += [f"{a:<15}{b:>9}   {c}".rstrip() for a, b, c in headline_figures(result)]
    lines += ["", "Worker time"]
    total = sum(result.worker_time_s.values()) or 1
    for part, label in parts.items():
        spent = result.worker_time_s[part]
        if spent or part != "placement":
            bar = "#" * round(_BAR * spent / total)
            lines.append(f"  {label:<28}{seconds(spent):>9}{spent / total:>8.1%}  {bar}".rstrip())
    if causes := cause_rows(result):
        lines += ["", "Causes of idle time", *(f"  {row}" for row in table(causes, right=(2, 3)))]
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


def _task_table(result: Figures) -> list[str]:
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
    lines = table(list(zip(*columns, strict=True)), right=range(2, len(columns)))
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
