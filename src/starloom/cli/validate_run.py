"""`starloom validate`: signals, output and the exit status."""

import json
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

import typer

from starloom.cli.output import (
    BAD_INPUT,
    CHECK_FAILED,
    NEW_FILE,
    fail,
    failing_on,
    note,
    print_json,
    warnings_as,
)
from starloom.text import printable
from starloom.validate import config, junit, rvs_output, table
from starloom.validate.cluster import Cluster
from starloom.validate.engines import discovery
from starloom.validate.errors import BadInput
from starloom.validate.measure import Stop
from starloom.validate.plan import RVS_MODULES
from starloom.validate.results import Report
from starloom.validate.run import Choices, prepare
from starloom.validate.session import Listener, Session

INTERRUPTED = 130
_MAX_CAUSE = 500  # characters
_JSON_FOLDER = "/var/tmp"  # where RVS puts the file of a bare -j


@dataclass
class Outputs:
    as_json: bool
    quiet: bool
    level: int | None
    log: Path | None
    append: bool
    rvs_json: str | None
    junit: Path | None


class _File:
    """A failure to write is reported once, and the run and its other outputs go on."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.failed = file, False

    def write(self, text: str) -> None:
        try:
            if not self.failed:
                self.file.write(text)
                self.file.flush()
        except OSError as error:
            self.failed = True
            if not isinstance(error, BrokenPipeError):
                typer.echo(f"Error: cannot write {self.file.name}: {error.strerror}", err=True)

    def close(self) -> None:
        with suppress(OSError):  # what `write` could not flush
            self.file.close()


def describe(version: bool, tests: bool, kinds: Sequence[str] | None, as_json: bool) -> None:
    facts: dict[str, Any] = {}
    lines = []
    if version:
        facts["starloom"] = metadata.version("starloom")
        lines.append(facts["starloom"])
    if tests:
        facts["modules"] = RVS_MODULES
        lines += RVS_MODULES
    if kinds is not None:
        with failing_on(BadInput):
            engines = discovery.find(kinds, cpu_beside_gpus=True)
        facts["devices"] = [
            {"index": e.index, "gpu_id": e.gpu_id, "device": e.label, "name": e.name}
            for e in engines
        ]
        lines += [f"GPU[{e.index:2} - {e.gpu_id:5}] {e.label} {e.name}" for e in engines]
    if as_json:
        print_json(facts)
    else:
        typer.echo("\n".join(map(printable, lines)))


def run(choices: Choices, times: int, outputs: Outputs) -> None:
    stop, cluster = Stop(), None
    try:
        with _stopped_by_signals(stop), warnings_as("Warning"):
            cluster = Cluster()
            session, report = prepare(choices, cluster, stop)
            is_root = cluster.rank == 0
            with ExitStack() as opened:
                files = cluster.everywhere(
                    lambda: _open_files(choices, outputs, opened) if is_root else {}
                )
                if is_root:
                    _run_and_show(session, report, choices, times, outputs, files)
                elif not choices.dry_run:
                    session.run(report, times, [])
            # This also holds each rank until the output is written: a launcher may end all
            # ranks when the first one exits.
            passed = cluster.exchange(report.passed)[0]
    except BadInput as error:
        if cluster and cluster.rank:
            raise typer.Exit(BAD_INPUT) from None
        fail(str(error))
    except Exception:
        if cluster and cluster.size > 1:
            traceback.print_exc()
            cluster.abort()
        raise
    status = INTERRUPTED if report.interrupted else 0 if passed else CHECK_FAILED
    if not status and any(file.failed for file in files.values()):
        status = BAD_INPUT
    if session.is_busy:  # a normal exit would wait for the call, or unload a library beneath it
        cluster.close()
        sys.stdout.flush()
        os._exit(status)
    raise typer.Exit(status)


@contextmanager
def _stopped_by_signals(stop: Stop) -> Iterator[None]:
    """Ctrl-C, and the SIGTERM of a batch system."""

    def request(*_: object) -> None:
        stop.requested = True

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, request))
        yield


def _open_files(choices: Choices, outputs: Outputs, opened: ExitStack) -> dict[str, _File]:
    """Opens the output files before the run, so that a bad path does not cost its results."""
    if choices.dry_run:
        return {}
    paths = {"-l": outputs.log, "--junit": outputs.junit, "-j": outputs.rvs_json}
    taken = {os.path.realpath(choices.config): "the configuration"} if choices.config else {}
    files = {}
    try:
        if outputs.rvs_json == NEW_FILE:
            descriptor, paths["-j"] = tempfile.mkstemp(".json", "rvs_", _JSON_FOLDER)
            os.close(descriptor)
            typer.echo(f"JSON goes to {paths['-j']}", err=True)
        for option, path in paths.items():
            if path is not None:
                other = taken.setdefault(os.path.realpath(path), option)
                if other != option and (os.path.isfile(path) or not os.path.exists(path)):
                    raise BadInput(f"{option} {path} would overwrite the file of {other}")
                if _is_a_configuration(Path(path)):  # as in `-j node.conf`, meant as a bare -j
                    raise BadInput(f"{option} {path} would overwrite a configuration; use -c")
                files[option] = _File(open(path, "a", encoding="utf-8"))  # noqa: SIM115
                opened.callback(files[option].close)
    except OSError as error:
        raise BadInput(f"cannot write {error.filename}: {error.strerror}") from None
    for option, file in files.items():  # only now that all could be opened
        if not (option == "-l" and outputs.append):
            with suppress(OSError):  # a pipe or a terminal
                file.file.truncate(0)
    return files


def _is_a_configuration(path: Path) -> bool:
    with suppress(BadInput):
        return path.is_file() and bool(config.load(path))
    return False


def _run_and_show(
    session: Session,
    report: Report,
    choices: Choices,
    times: int,
    outputs: Outputs,
    files: dict[str, _File],
) -> None:
    console = table.console()
    shows_text = not (outputs.as_json or outputs.quiet)
    if not outputs.quiet:
        for warning in report.warnings:
            note(warning, "Warning")

    if not choices.dry_run:
        # A script that runs one of RVS's files expects RVS's lines.
        scripted = choices.config is not None and not console.is_terminal
        prints_lines = shows_text and (scripted if outputs.level is None else outputs.level > 0)
        targets = [_File(sys.stdout)] * prints_lines + ([files["-l"]] if "-l" in files else [])
        level = rvs_output.DEFAULT_LEVEL if outputs.level is None else outputs.level
        log = rvs_output.Log(level, [file.write for file in targets], choices.rules.rvs)
        listeners: list[Listener] = [log]
        with ExitStack() as live:
            if shows_text and console.is_terminal and not prints_lines:
                listeners.append(progress := table.LiveTable(report))
                live.enter_context(progress.shown(console))
            session.run(report, times, listeners)
        log.summary(report)
        if "-j" in files:
            layout = rvs_output.as_json(report, choices.rules.rvs)
            files["-j"].write(json.dumps(layout, indent=2) + "\n")
        if "--junit" in files:
            files["--junit"].write(junit.as_xml(report))

    if outputs.as_json:
        print_json(report.as_dict())
    elif shows_text:
        table.show(report, console)
    if not (report.passed or (shows_text and console.is_terminal)):
        failed = [o for o in report.outcomes if o.status == "failed"]
        if report.strict:
            failed += [o for o in report.outcomes if o.reason]
        cause = f". {failed[0].action.name}, {failed[0].reason}" if failed else ""
        typer.echo(printable(report.verdict + cause)[:_MAX_CAUSE], err=True)
