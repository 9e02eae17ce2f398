"""`starloom models`."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from starloom.cli.output import (
    NOTHING_FOUND,
    JsonOption,
    fail,
    failing_on,
    note,
    print_json,
    warnings_as,
)
from starloom.models import Key, Store, report
from starloom.models.series import Series, file_series, stored_series
from starloom.models.starpu.exporting import export_models
from starloom.models.starpu.importing import import_files
from starloom.models.textfile import file_name, write_text
from starloom.text import printable

app = typer.Typer(
    help="Inspect and exchange the learned performance models.",
    epilog="Example: starloom models show gemm",
)

Target = Annotated[
    str, typer.Argument(metavar="NAME|FILE", help="A task's name, or a StarPU model file.")
]
Energy = Annotated[bool, typer.Option("--energy", help="Joules in place of times.")]
Hardware = Annotated[
    str, typer.Option(help="Only models whose hardware contains this text.", show_default=False)
]


@app.command("list", epilog="Example: starloom models list --json")
def list_(as_json: JsonOption = False) -> None:
    """List the stored models and links."""
    with _store() as store:
        found = report.listing(store)
    _print(found, report.listing_lines(found), as_json)
    if not (found["models"] or found["links"]):
        fail("the store is empty", NOTHING_FOUND)


@app.command(epilog="Example: starloom models show chol_model_gemm.attila")
def show(
    target: Target, hardware: Hardware = "", energy: Energy = False, as_json: JsonOption = False
) -> None:
    """Show the entries of a stored model or of a StarPU model file."""
    with _store() as store:
        series, facts = _series(store, target, hardware, energy)
    _print(facts | report.shown(series), report.shown_lines(series), as_json)
    if not any(one.rows or one.regressions for one in series):
        fail(f"{target} has no entries and no regressions", NOTHING_FOUND)


@app.command(epilog="Example: starloom models plot gemm -o gemm.svg")
def plot(
    target: Target,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .png, .svg or .pdf file.  [default: NAME.png]"),
    ] = None,
    hardware: Hardware = "",
    energy: Energy = False,
    as_json: JsonOption = False,
) -> None:
    """Plot cost against size, with the predictions between the sizes seen."""
    with _store() as store:
        series, facts = _series(store, target, hardware, energy)
        from starloom.models.plot import plot  # Matplotlib is slow to import

        output = output or Path(f"{file_name(facts['name'])}.png")
        curves = plot(facts["name"], series, output)
    _print({"output": str(output), "curves": curves}, [f"Wrote {output}"], as_json)


@app.command("import", epilog="Example: starloom models import --local --name gemm dgemm.myhost")
def import_(
    paths: Annotated[list[Path], typer.Argument(help="StarPU model files, or folders of them.")],
    name: Annotated[
        str | None, typer.Option(help="The task's name.  [default: the file's symbol]")
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="They describe this machine: let runs use them.")
    ] = False,
    energy: Energy = False,
    as_json: JsonOption = False,
) -> None:
    """Bring StarPU model files into the store."""
    with _store() as store:
        files = [file for path in paths for file in _files(path)]
        models, notes = import_files(store, files, name, local, _quantity(energy))
    names = sorted({key.task for key in models})
    entries = sum(map(len, models.values()))
    text = f"Imported {entries} entries of {', '.join(names) or 'no task'}"
    _print({"names": names, "models": len(models), "entries": entries}, [text], as_json, notes)
    if not entries:
        why = "no file has anything usable" if files else "there is no file in the folder"
        fail(f"nothing was imported: {why}", NOTHING_FOUND)


@app.command(epilog="Example: starloom models export gemm -o ~/.starpu/sampling/codelets/45/")
def export(
    name: Annotated[str, typer.Argument(help="A task's name.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="A file, or a folder to get NAME.HOST.")
    ] = ".",
    host: Annotated[
        str | None, typer.Option(help="The host in the file's name.  [default: this one]")
    ] = None,
    gpus: Annotated[int, typer.Option(min=1, max=64, help="Write GPU models for so many.")] = 1,
    fortran: Annotated[
        bool, typer.Option("--fortran", help="The first axis is StarPU's nx, and not the last.")
    ] = False,
    hardware: Hardware = "",
    energy: Energy = False,
    as_json: JsonOption = False,
) -> None:
    """Write a stored model as a StarPU model file of version 45."""
    path = Path(output)
    with _store() as store:
        keys = _keys(store, name, hardware, _quantity(energy))
        text, named, entries, notes = export_models(store, keys, gpus, fortran)
        if not entries:
            why = "; ".join([f"{name!r} has no entry that a StarPU file can hold", *notes])
            fail(why, NOTHING_FOUND)
        if output.endswith(os.sep) or path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            host = host or os.environ.get("STARPU_HOSTNAME") or os.uname().nodename.split(".")[0]
            path /= f"{file_name(name)}.{file_name(host)}"
        write_text(path, text)
    labels = {label: key.implementation for label, key in named}
    lines = [f"Wrote {entries} entries to {path}", *(f"  {a} is {b}" for a, b in labels.items())]
    report = {"output": str(path), "entries": entries, "implementations": labels}
    _print(report, lines, as_json, notes)


@app.command(epilog="Example: starloom models reset gemm")
def reset(
    names: Annotated[
        list[str] | None, typer.Argument(help="Tasks' names.  [default: all, and the links]")
    ] = None,
    hardware: Hardware = "",
    as_json: JsonOption = False,
) -> None:
    """Forget models, so that the next run learns them again."""
    with _store() as store:
        if names:
            keys = {key for name in names for key in _keys(store, name, hardware)}
        else:
            keys = {key for key, *_ in store.models() if _is_on(key, hardware)}
        if names or hardware:
            store.delete(keys)
        else:
            store.clear()
    _print({"removed": len(keys)}, [f"Removed {len(keys)} model(s)"], as_json)
    if hardware and not keys:
        fail(f"no model's hardware contains {hardware!r}", NOTHING_FOUND)


@contextmanager
def _store() -> Iterator[Store]:
    """Turns bad input, and a store that cannot be used, into the command's failure."""
    with warnings_as("Note"), failing_on(ValueError):
        yield Store(strict=True)


def _print(
    report: dict[str, Any], lines: Iterable[str], as_json: bool, notes: list[str] | None = None
) -> None:
    if as_json:
        print_json(report if notes is None else report | {"notes": notes})
        return
    for line in lines:
        typer.echo(printable(line))
    for text in notes or ():
        note(text)


def _quantity(energy: bool) -> str:
    return "energy" if energy else "time"


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")


def _is_on(key: Key, hardware: str) -> bool:
    return hardware.casefold() in key.hardware.casefold()


def _keys(store: Store, name: str, hardware: str, quantity: str | None = None) -> list[Key]:
    keys = [key for key, *_ in store.models(name)]
    if not keys:
        close = difflib.get_close_matches(name, {key.task for key, *_ in store.models()}, 1)
        hint = f"Is it {close[0]!r}?" if close else "`starloom models list` shows them all"
        raise ValueError(f"no model is stored for {name!r}. {hint}")
    chosen = [key for key in keys if _is_on(key, hardware) and quantity in (None, key.quantity)]
    if not chosen:
        stored = "; ".join(sorted({f"{key.quantity} on {key.hardware}" for key in keys}))
        raise ValueError(f"{name!r} has no such model. It has {stored}")
    return chosen


def _series(
    store: Store, target: str, hardware: str, energy: bool
) -> tuple[list[Series], dict[str, Any]]:
    """A stored task wins over a file of the same name, unless that is written as a path."""
    as_path, exists = os.sep in target, os.path.exists(target)
    if (as_path and exists) or ((as_path or exists) and not store.models(target)):
        series, facts = file_series(Path(target), _quantity(energy))
        if facts["trailing_lines"]:
            note(f"{target}: ignored what follows the declared combinations, as StarPU does")
        return series, {"name": Path(target).name, **facts}
    return stored_series(store, _keys(store, target, hardware, _quantity(energy))), {"name": target}
