"""`starloom trace` and `starloom explain`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import starloom as sl
from starloom.cli import compare
from starloom.cli.output import (
    NOTHING_FOUND,
    JsonOption,
    fail,
    failing_on,
    note,
    print_json,
    print_result,
)
from starloom.text import printable, table
from starloom.trace.errors import TraceError
from starloom.trace.text import duration, size

_SUMMARY_EXAMPLE = "Example: starloom trace summary /tmp/prof_file_*"
_EVENTS = ("tasks", "transfers", "marks", "sends", "receives", "metrics")
_SHOWN = 20
_NAME_WIDTH = 60

app = typer.Typer(
    help="Summarise, compare and convert traces, also other tools'.",
    epilog=_SUMMARY_EXAMPLE,
)
Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="Trace files or folders. Several files are ranks."),
]
Format = Literal["perfetto", "paje", "parquet", "dot"]
Repair = Annotated[
    bool, typer.Option(help="Delay ranks until no message arrives before it was sent.")
]


def load(paths: Sequence[Path], repair: bool = True) -> "sl.trace.Trace":
    """Loads a trace, and prints its notes. Tables load on first use, so that can fail too."""
    trace = sl.trace.load(*paths, repair=repair)
    for each in trace.notes:
        note(each.message)
    return trace


@app.command(epilog=_SUMMARY_EXAMPLE)
def summary(paths: Paths, repair: Repair = True, as_json: JsonOption = False) -> None:
    """Print the makespan, the time in each kind of task, and the messages."""
    with failing_on(TraceError):
        report = sl.trace.summary(load(paths, repair))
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
    rows = []
    for name, each in report["tasks"].items():
        shown = name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."
        total = each["total_s"] * 1e9
        rows.append((shown, each["count"], duration(total), duration(total / each["count"])))
    _print_table(("task", "count", "total", "mean"), rows, len(rows))
    _print_messages(report["messages"])


@app.command(epilog="Example: starloom trace convert run --to perfetto -o run.pftrace")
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
    with failing_on(TraceError):
        trace = load(paths, repair)
        # Our own workers have states even when they do nothing.
        events = _EVENTS if trace.metadata.format == "starloom" else (*_EVENTS, "states")
        if not any(len(trace.table(name)) for name in events):
            fail("the trace holds no events, so nothing was written", NOTHING_FOUND)
        files = [str(file) for file in sl.trace.write(trace, output, to)]
    if as_json:
        notes = list(map(asdict, trace.notes))
        print_json({"to": to, "files": files, "ranks": len(trace.metadata.ranks), "notes": notes})
    else:
        for file in files:
            typer.echo(f"Wrote {printable(file)}", err=not Path(file).is_file())  # it may be a pipe


app.command(epilog=compare.EXAMPLE)(compare.compare)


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
    typer.echo("\n".join(["", *table([header, *rows[:_SHOWN]], right=range(1, len(header)))]))
    if total > _SHOWN:
        typer.echo(f"... and {total - _SHOWN} more (see --json)")


def explain(
    paths: Paths,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Also write a report, as one HTML file."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a traced run took as long as it did."""
    with failing_on(TraceError):
        trace = sl.trace.load(*paths)
        if output and output.exists() and any(map(output.samefile, trace.metadata.files)):
            fail(f"{output} is the trace. Give the report another name.")
        result = sl.trace.explain(trace)
        if output:
            result.save(output)
    print_result(result, as_json, output)
