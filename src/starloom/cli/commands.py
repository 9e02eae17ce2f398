"""The list of commands."""

from typing import Annotated

import typer

from starloom import __version__
from starloom.cli import counters, demo, energy, info, models, run, simulate, trace, validate

app = typer.Typer(
    help="Run sequential NumPy programs as parallel tasks.",
    epilog="Example: starloom demo cholesky --n 4096",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command(
    "run",
    help=run.SUMMARY,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True, **energy.SETTINGS},
)
def _run(context: typer.Context) -> None:
    """Here for the list in `--help`: `main` goes to it directly."""
    run.run(context.args)


app.command(epilog="Example: starloom info --json")(info.info)
app.command(epilog="Example: starloom explain run -o report.html")(trace.explain)
app.command(epilog="Example: starloom simulate run --cpus 32 --scheduler dmdas")(simulate.simulate)
app.command(epilog=f"Example: {energy.EXAMPLE}", context_settings=energy.SETTINGS)(energy.energy)
app.command(epilog=counters.EXAMPLES, cls=counters.Command, context_settings=energy.SETTINGS)(
    counters.counters
)
app.command(epilog=validate.EXAMPLES, cls=validate.Command)(validate.validate)
for name, group in (("demo", demo.app), ("models", models.app), ("trace", trace.app)):
    app.add_typer(group, name=name, no_args_is_help=True)
