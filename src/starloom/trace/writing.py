"""Writes a trace for other tools. A file appears whole or not at all."""

import gzip
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TypeAlias

from starloom.trace.errors import TraceError
from starloom.trace.model import Trace
from starloom.trace.writers import dot, paje, parquet, perfetto
from starloom.trace.writers.columns import Content

# A writer says which files it would make, and makes each one's content when that is iterated.
Writer: TypeAlias = Callable[[Trace, Path], Mapping[Path, Content]]

_writers: dict[str, Writer] = {
    "perfetto": perfetto.files,
    "paje": paje.files,
    "parquet": parquet.files,
    "dot": dot.files,
}


def register_writer(name: str, writer: Writer) -> None:
    """Makes `write(trace, path, to=name)` call `writer`."""
    _writers[name] = writer


def write(trace: Trace, path: str | os.PathLike[str], to: str) -> list[Path]:
    """Writes `trace` in the format `to`, and returns the files made."""
    if to not in _writers:
        raise TraceError(f"Unknown format {to!r}. Use {', '.join(_writers)}.")
    drafts: dict[Path, Path] = {}
    file = Path(path)
    try:
        if os.fspath(path).endswith(os.sep):
            file.mkdir(parents=True, exist_ok=True)
        files = _writers[to](trace, file)
        for file in files:
            _require_replaceable(file, trace)
        for file, content in files.items():
            if file.exists() and not file.is_file():  # such as /dev/stdout
                _fill(file, content, compress=False)
                continue
            real = file.resolve()
            real.parent.mkdir(parents=True, exist_ok=True)
            drafts[real] = real.with_name(f".starloom-{os.getpid()}-{len(drafts)}")
            _fill(drafts[real], content, compress=file.suffix == ".gz")
        for file, draft in drafts.items():
            draft.replace(file)
    except OSError as error:
        raise TraceError(f"Can't write {file}: {error.strerror}.") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return list(files)


def _require_replaceable(file: Path, trace: Trace) -> None:
    if file.is_dir():
        raise TraceError(f"{file} is a folder. Give the name of a file.")
    inputs = (read for read in trace.metadata.files if os.path.exists(read))
    if file.exists() and any(map(file.samefile, inputs)):
        raise TraceError(f"{file} is one of the traces being converted. Write somewhere else.")


def _fill(file: Path, content: Content, compress: bool) -> None:
    with (
        file.open("wb") as raw,
        gzip.GzipFile("", "wb", 4, raw) if compress else nullcontext(raw) as stream,
    ):
        for piece in content:
            stream.write(piece)
