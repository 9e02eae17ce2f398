"""`starloom explain`."""

from pathlib import Path
from typing import Annotated

import typer

import starloom as sl
from starloom.cli.output import (
    BAD_INPUT,
    JsonOption,
    fail,
    failing_on,
    print_json,
    print_text,
)
from starloom.cli.trace import Paths
from starloom.text import printable


def explain(
    paths: Paths,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Also write a report, as one HTML file."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a traced run took as long as it did."""
    with failing_on(sl.trace.TraceError):
        trace = sl.trace.load(*paths)
        if output and output.exists() and any(map(output.samefile, trace.metadata.files)):
            fail(f"{output} is the trace. Give the report another name.", BAD_INPUT)
        result = sl.trace.explain(trace)
        if output:
            result.save(output)
    if as_json:
        print_json(result.to_dict())
    else:
        where = f"\n\nThe report is in {printable(str(output))}." if output else ""
        print_text(f"{result}{where}")
