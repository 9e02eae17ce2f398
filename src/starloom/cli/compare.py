"""`starloom trace compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

import starloom as sl
from starloom.cli.output import (
    CHECK_FAILED,
    JsonOption,
    fail,
    failing_on,
    note,
    print_result,
)

EXAMPLE = "Example: starloom trace compare yesterday today --threshold 10% -o changes.html"


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The earlier run: a file or a folder.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The later run.")],
    threshold: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Exit with 1 if B is slower by more, such as 10%."),
    ] = None,
    runs: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Use each folder's last N runs, to measure noise."),
    ] = 1,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write a report, as one HTML file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what changed between two runs, largest first."""
    from starloom.trace.comparison.repeats import last_runs

    share = None if threshold is None else _share(threshold)
    with failing_on(ValueError):
        sides = [[[path]] if runs == 1 else last_runs(path, runs) for path in (a, b)]
        first, second = ([sl.trace.load(*paths) for paths in side] for side in sides)
        files = [file for trace in first + second for file in trace.metadata.files]
        if output and output.exists() and any(map(output.samefile, files)):
            fail(f"{output} is one of the traces. Give the report another name.")
        result = sl.trace.compare(first, second, share)
        if output:
            result.save(output)
    print_result(result, as_json, output)
    if result.passed is False:
        fail(result.verdict, CHECK_FAILED)


def _share(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        fail(f"--threshold takes a share such as 10% or 0.1, not {text!r}")
    if number != text.strip():
        return value / 100
    if value >= 1:  # as a fraction it would let nearly everything pass
        note(f"--threshold {number} is read as {number}%.")
        return value / 100
    return value
