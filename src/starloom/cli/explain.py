"""`starloom explain`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from starloom.cli.output import BAD_INPUT, JsonOption, fail, print_json
from starloom.cli.trace import Paths, failing_on_bad_traces
from starloom.text import printable


def register(app: typer.Typer) -> None:
    app.command(epilog="Example: starloom explain run -o report.html")(explain)


def explain(
    paths: Paths,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Also write a report, as one HTML file."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a traced run took as long as it did."""
    from starloom.trace import analysis
    from starloom.trace.loading import load

    try:
        with failing_on_bad_traces():
            trace = load(*paths)
            if output and _is_among(output, trace.metadata.files):
                fail(printable(f"{output} is the trace. Give the report another name."), BAD_INPUT)
            result = analysis.explain(trace)
            if output:
                result.save(output)
    except OSError as error:
        fail(printable(f"{error.filename or output}: {error.strerror}"), BAD_INPUT)
    if as_json:
        print_json(result.to_dict())
        return
    text = str(result) + (f"\n\nThe report is in {printable(str(output))}." if output else "")
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _is_among(output: Path, files: tuple[str, ...]) -> bool:
    return output.exists() and any(output.samefile(file) for file in files)
