"""What all commands share: `--json`, notes, and how they fail."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from starloom.models import StoreWarning
from starloom.text import encodable, printable

CHECK_FAILED = 1
NOTHING_FOUND = 1
BAD_INPUT = 2
NOT_MEASURED = 125  # a wrapper's own failure, as with `env` and `timeout`

NEW_FILE = "\0"  # stands for the file after a bare `validate -j`; no path can be this

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


@contextmanager
def failing_on(*errors: type[Exception]) -> Iterator[None]:
    """Turns these errors, and a file that can't be used, into the status for bad input."""
    try:
        yield
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except errors as error:
        fail(str(error))


@contextmanager
def warnings_as(label: str) -> Iterator[None]:
    """Shows each warning as one line of standard error."""
    with warnings.catch_warnings(action="default", category=StoreWarning):
        warnings.showwarning = lambda message, *_, **__: note(str(message), label)
        yield


def note(text: str, label: str = "Note") -> None:
    typer.echo(f"{label}: {printable(text)}", err=True)


def print_text(text: str) -> None:
    """Prints text, with escapes for what the terminal's encoding lacks."""
    typer.echo(encodable(text, sys.stdout.encoding or "utf-8"))


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def fail(message: str, status: int = BAD_INPUT) -> NoReturn:
    note(message, "Error")
    raise typer.Exit(status)


def print_result(result: Any, as_json: bool, report: Path | None) -> None:
    """For an explanation or a comparison, whose report may have been saved."""
    if as_json:
        print_json(result.to_dict())
    else:
        where = f"\n\nThe report is in {printable(str(report))}." if report else ""
        print_text(f"{result}{where}")
