"""What all commands share: `--json`, and how they fail."""

import json
from typing import Annotated, Any, NoReturn

import typer

CHECK_FAILED = 1
NOTHING_FOUND = 1
BAD_INPUT = 2
NOT_MEASURED = 125  # a wrapper's own failure, as with `env` and `timeout`

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, indent=2, allow_nan=False))


def fail(message: str, status: int) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(status)
