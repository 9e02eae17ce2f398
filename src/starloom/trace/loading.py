"""From paths to one trace."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa

from starloom.trace.clocks import HOUR_NS
from starloom.trace.cycles import join_cycles
from starloom.trace.errors import TraceError
from starloom.trace.merging import merge
from starloom.trace.model import Note, Trace, numbers
from starloom.trace.plausibility import check_metadata, checked_table
from starloom.trace.readers import chrome, fxt, paje
from starloom.trace.recording import reader as recording
from starloom.trace.recording.container import latest_run
from starloom.trace.schemas import SCHEMAS
from starloom.trace.source import Reader, Source
from starloom.trace.text import natural_order

_FORMATS = "Starloom reads its own traces, StarPU's FxT files, Paje and Chrome's trace JSON."
_OTHER_KINDS = {
    rb"PAR1": "a Parquet file",
    rb"PK\x03\x04|.{257}ustar": "an archive; unpack it",
    rb"\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd|\x1f\x8b": "compressed, and not by one gzip; decompress it",
    rb"[#\s]*Performance Model": "a StarPU performance model, which `starloom models` reads",
    rb"(Name|Handle|Src|JobId|Control): ": "a .rec file; give the paje.trace beside it",
    rb"\s*digraph": "a Graphviz graph",
    rb"\s*[\[{]": "JSON without `traceEvents`",
    rb"\s*<": "HTML or XML",
}


_readers: list[Reader] = [recording, fxt, chrome, paje]  # in order of preference


def register_reader(reader: Reader) -> None:
    """Makes `load` try `reader` before the built-in ones."""
    _readers.insert(0, reader)


def load(*paths: str | os.PathLike[str], repair: bool = True) -> Trace:
    """Reads trace files, or folders of them. Several files are the ranks of one run.

    With `repair=False`, clocks are aligned from the barriers alone.
    """
    if not paths:
        raise TraceError("Give at least one trace file or folder.")
    notes: list[Note] = []
    files: dict[Path, tuple[Path, Reader]] = {}
    traces: dict[Path, Trace] = {}
    try:
        for given in map(Path, paths):
            found = _in_folder(given, notes) if given.is_dir() else [(given, _reader_for(given))]
            files |= {path.resolve(): (path, reader) for path, reader in found}
        for path, reader in files.values():
            traces[path] = _read(path, reader)
    except OSError as error:
        raise TraceError(f"Can't read {error.filename}: {error.strerror}.") from None
    traces = join_cycles(traces)
    if len(traces) > 1:
        _require_same_times(traces, notes)
        if not any(trace.metadata.names_rank for trace in traces.values()):
            traces = {path: _as_rank(at, trace) for at, (path, trace) in enumerate(traces.items())}
            notes.append(Note("numbered", "The files name no ranks, and are numbered in order."))
        _require_one_run(traces)
    merged = merge(list(traces.values()), notes, repair)
    merged.metadata = replace(merged.metadata, files=tuple(map(str, files)))
    return merged


def _read(path: Path, reader: Reader) -> Trace:
    """Arrow refuses a value that its column can't hold, which only a damaged file has."""

    def checked(name: str) -> pa.Table:
        try:
            return checked_table(path, name, trace.table(name), trace.metadata.start_ns)
        except (pa.ArrowInvalid, OverflowError) as error:
            raise TraceError(f"{path} is damaged: in its {name}, {error}.") from None

    trace = reader.read(Source(path))
    check_metadata(path, trace.metadata)
    return Trace(trace.metadata, trace.notes, **{name: partial(checked, name) for name in SCHEMAS})


def _recognise(source: Source) -> Reader | None:
    return next((reader for reader in _readers if reader.recognises(source)), None)


def _reader_for(path: Path) -> Reader:
    path.stat()
    if not path.is_file():
        raise TraceError(f"{path} is a pipe or a device. Save the trace to a file first.")
    source = Source(path)
    if reader := _recognise(source):
        return reader
    if source.cut_short:
        raise TraceError(f"{path} is truncated or damaged, and too little is left to recognise.")
    if not source.head:
        raise TraceError(f"{path} is empty.")
    for start, kind in _OTHER_KINDS.items():
        if re.match(start, source.head, re.DOTALL):
            raise TraceError(f"{path} is not a trace: it is {kind}. {_FORMATS}")
    raise TraceError(f"{path} is not a trace of a known format. {_FORMATS}")


def _in_folder(folder: Path, notes: list[Note]) -> list[tuple[Path, Reader]]:
    """The traces in a folder. Of several formats, the one nearest to the recording wins."""
    found = []
    paths, note = latest_run(sorted(folder.iterdir(), key=lambda path: natural_order(path.name)))
    notes += [note] if note else []
    if any(path.name.endswith(".trace.json.gz") for path in paths):  # JAX writes each trace twice
        paths = [path for path in paths if path.name != "perfetto_trace.json.gz"]
    for path in paths:
        hidden = path.name.startswith(".")
        if path.is_file() and not hidden and (reader := _recognise(Source(path))):
            found.append((path, reader))
    if not found and (runs := sorted(folder.glob("plugins/profile/*/"))):  # as JAX lays them out
        if len(runs) > 1:
            message = f"{folder} holds {len(runs)} runs. This is the latest, {runs[-1].name}."
            notes.append(Note("skipped", message))
        return _in_folder(runs[-1], notes)
    if not found and (inner := next(filter(_holds_traces, paths), None)):
        raise TraceError(
            f"The folder {folder} holds no trace, but {inner} does. Name that, or several such "
            "folders if they are the ranks or the cycles of one run."
        )
    if not found:
        raise TraceError(f"The folder {folder} holds no trace. {_FORMATS}")
    best = next(reader for reader in _readers if any(reader is other for _, other in found))
    if others := [path.name for path, reader in found if reader is not best]:
        message = (
            f"{folder} also holds another format, which was not read: {', '.join(others[:5])}."
        )
        notes.append(Note("skipped", message))
    return [(path, reader) for path, reader in found if reader is best]


def _holds_traces(folder: Path) -> bool:
    with suppress(OSError, TraceError):
        files = (path for path in folder.iterdir() if path.is_file())
        return any(_recognise(Source(path)) for path in islice(files, 20))
    return False


def _different_runs(one: Path, other: Path, why: str) -> TraceError:
    return TraceError(f"{one} and {other} are from different runs: {why}.")


def _require_one_run(traces: dict[Path, Trace]) -> None:
    for fact, words in (
        ("format", "formats"),
        ("run_id", "run ids"),
        ("world_size", "rank counts"),
    ):
        values = {getattr(trace.metadata, fact): path for path, trace in traces.items()}
        values.pop(None, None)
        if len(values) > 1:
            (one, first), (other, second), *_ = values.items()
            raise _different_runs(first, second, f"their {words} are {one} and {other}")
    holders: dict[int, Path] = {}
    for path, trace in traces.items():
        for rank in trace.metadata.ranks:
            if holders.setdefault(rank, path) != path:
                raise _different_runs(holders[rank], path, f"both hold rank {rank}")


def _require_same_times(traces: dict[Path, Trace], notes: list[Note]) -> None:
    """Where files carry no run id, only their dates can tell runs apart."""
    spans = []
    for path, trace in traces.items():
        metadata = trace.metadata
        if metadata.run_id is None and metadata.unix_ns is not None:
            end = int(numbers(trace.tasks["end"]).max(initial=metadata.end_ns or metadata.start_ns))
            spans.append((metadata.unix_ns + metadata.start_ns, metadata.unix_ns + end, path))
    if not spans:
        return
    (start, _, later), (_, end, earlier) = max(spans), min(spans, key=lambda span: span[1])
    if start - end > HOUR_NS:
        hours = (start - end) / HOUR_NS
        raise _different_runs(earlier, later, f"they were recorded {hours:.0f} hour(s) apart")
    if start > end:
        message = f"{earlier} ends before {later} begins, so they may be from different runs."
        notes.append(Note("disjoint", message))


def _as_rank(rank: int, trace: Trace) -> Trace:
    def relabelled(name: str) -> pa.Table:
        table = trace.table(name)
        own: Sequence[str] = ("from_rank", "to_rank") if name == "dependencies" else ("rank",)
        return table.drop_columns([column for column in own if column in table.column_names])

    tables = {name: partial(relabelled, name) for name in SCHEMAS}
    return Trace(replace(trace.metadata, ranks=(rank,)), trace.notes, **tables)
