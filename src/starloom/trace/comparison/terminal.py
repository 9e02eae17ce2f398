"""A comparison for a terminal."""

import textwrap

from starloom.text import printable, table
from starloom.trace.comparison.figures import CAUSES, Figures, run_rows, signed, task_rows
from starloom.trace.text import seconds, short

_WIDTH = 100
_ROWS = 10


def as_text(result: Figures) -> str:
    lines = [*_wrapped(result.verdict), "", *table(run_rows(result), right=range(1, 7)), ""]
    causes = [(label, signed(result.causes_s[cause])) for cause, label in CAUSES.items()]
    causes += [("In all", signed(result.change_s)), ("Noise", f"±{seconds(result.noise_s)}")]
    lines += ["B less A", *(f"  {line}" for line in table(causes, right=[1])), ""]
    lines.append("Changes" if result.changes else "No change is beyond noise.")
    for number, change in enumerate(result.changes[:_ROWS], 1):
        lines += _wrapped(f"{change.title} ({signed(change.change_s)})", f"{number:3}. ")
        lines += _wrapped(change.evidence, "     ")
    lines += _more(len(result.changes))
    rows = [[short(name, 32), *cells] for name, *cells in task_rows(result, _ROWS)]
    lines += ["", *table(rows, right=range(1, 7)), *_more(len(result.tasks))]
    if result.notes:
        lines += ["", "Notes", *(line for note in result.notes for line in _wrapped(note, "  - "))]
    return "\n".join(lines)


def _more(count: int) -> list[str]:
    return [f"and {count - _ROWS:,} more, in the report and under --json"] * (count > _ROWS)


def _wrapped(text: str, first: str = "") -> list[str]:
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    return textwrap.wrap(printable(text), _WIDTH, break_long_words=False, **indents)  # type: ignore[arg-type]
