"""`starloom trace`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from starloom.cli.output import BAD_INPUT, NOTHING_FOUND, JsonOption, fail, print_json
from starloom.text import printable
from starloom.trace.errors import TraceError
from starloom.trace.text import duration, size

if TYPE_CHECKING:
    from starloom.trace.model import Trace

_SUMMARY_EXAMPLE = "Example: starloom trace summary /tmp/prof_file_*"
_CONVERT_EXAMPLE = "Example: starloom trace convert run --to perfetto -o run.pftrace"
_EVENTS = ("tasks", "transfers", "marks", "sends", "receives", "metrics")
_SHOWN = 20
_NAME_WIDTH = 60

Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="Trace files or folders. Several files are ranks."),
]
Repair = Annotated[
    bool, typer.Option(help="Delay ranks until no message arrives before it was sent.")
]


class Format(StrEnum):
    perfetto = "perfetto"
    paje = "paje"
    parquet = "parquet"
    dot = "dot"


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Summarise and convert traces. Starloom's, StarPU's FxT, Paje and PyTorch's are read.",
        epilog=_SUMMARY_EXAMPLE,
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    group.command(epilog=_SUMMARY_EXAMPLE)(summary)
    group.command(epilog=_CONVERT_EXAMPLE)(convert)
    app.add_typer(group, name="trace")


@contextmanager
def failing_on_bad_traces() -> Iterator[None]:
    """Tables load on first use, so this must cover their use as well as `load`."""
    try:
        yield
    except TraceError as error:
        fail(printable(str(error)), BAD_INPUT)


def load_or_fail(paths: Sequence[Path], repair: bool = True) -> "Trace":
    """Loads a trace, and prints its notes on standard error."""
    from starloom.trace.loading import load

    with failing_on_bad_traces():
        trace = load(*paths, repair=repair)
    for note in trace.notes:
        typer.echo(f"Note: {printable(note.message)}", err=True)
    return trace


def summary(paths: Paths, repair: Repair = True, as_json: JsonOption = False) -> None:
    """Print the makespan, the time in each kind of task, and the messages."""
    from starloom.trace import summarising

    with failing_on_bad_traces():
        report = summarising.summary(load_or_fail(paths, repair))
    if as_json:
        print_json(report)
    else:
        _print_summary(report)
    if not (report["tasks"] or report["messages"]["count"] or report["messages"]["unmatched"]):
        fail("the trace holds no task that ran, and no message", NOTHING_FOUND)


def _print_summary(report: dict[str, Any]) -> None:
    typer.echo(
        f"{report['format']} trace{' of a simulated run' * report['simulated']}: "
        f"{report['ranks']} rank(s), {report['workers']} worker(s), "
        f"{sum(each['count'] for each in report['tasks'].values())} task(s), "
        f"makespan {duration(report['makespan_s'] * 1e9)}"
    )
    _print_tasks(report["tasks"])
    _print_messages(report["messages"])


def convert(
    paths: Paths,
    to: Annotated[Format, typer.Option(help="The format to write.")],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", help="A file; for paje and parquet, a folder or a file."),
    ],
    repair: Repair = True,
    as_json: JsonOption = False,
) -> None:
    """Merge the ranks of a run, and write it for another tool."""
    from starloom.trace.writers import write

    with failing_on_bad_traces():
        trace = load_or_fail(paths, repair)
        # Our own workers have states even when they do nothing.
        events = _EVENTS if trace.metadata.format == "starloom" else (*_EVENTS, "states")
        if not any(len(trace.table(name)) for name in events):
            fail("the trace holds no events, so nothing was written", NOTHING_FOUND)
        files = [str(file) for file in write(trace, output, to.value)]
    if as_json:
        notes = [{"kind": note.kind, "message": note.message} for note in trace.notes]
        print_json({"to": to, "files": files, "ranks": len(trace.metadata.ranks), "notes": notes})
    else:
        for file in files:
            typer.echo(f"Wrote {printable(file)}", err=not Path(file).is_file())  # it may be a pipe


def _print_tasks(tasks: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, each in tasks.items():
        shown = printable(name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}...")
        total = each["total_s"] * 1e9
        rows.append((shown, each["count"], duration(total), duration(total / each["count"])))
    _print_table(("task", "count", "total", "mean"), rows, len(rows))


def _print_messages(messages: dict[str, Any]) -> None:
    if not messages["count"] and not messages["unmatched"]:
        return
    typer.echo(
        f"\n{messages['count']} message(s), {size(messages['bytes'])}; "
        f"{messages['unmatched']} unmatched, {messages['non_causal']} non-causal"
    )
    heaviest = sorted(messages["matrix"], key=lambda pair: -(pair["bytes"] or 0))
    pairs = [(_route(pair), pair["count"], size(pair["bytes"])) for pair in heaviest]
    _print_table(("ranks", "messages", "size"), pairs, len(pairs))
    lost = [
        (
            _route(each),
            "-" if each["tag"] is None else each["tag"],
            size(each["bytes"]),
            *("never" if at is None else duration(at * 1e9) for at in times),
        )
        for each in messages["unmatched_list"]
        for times in [(each["sent_s"], each["received_s"])]
    ]
    _print_table(("unmatched", "tag", "size", "sent", "received"), lost, messages["unmatched"])


def _route(message: dict[str, Any]) -> str:
    ends = message["from_rank"], message["to_rank"]
    return " -> ".join("?" if rank is None else str(rank) for rank in ends)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], total: int) -> None:
    if not rows:
        return
    cells = [list(map(str, row)) for row in (header, *rows[:_SHOWN])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    typer.echo()
    for first, *rest in cells:
        typer.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    if total > _SHOWN:
        typer.echo(f"... and {total - _SHOWN} more (see --json)")
