"""`starloom energy`, and how it and `starloom counters` run a command."""

import errno
import os
import signal
import subprocess
import sys
from typing import Annotated

import typer

import starloom as sl
from starloom.cli.output import NOT_MEASURED, JsonOption, fail, print_json

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(help="The command and its arguments.", metavar="-- CMD", show_default=False),
]
# Options after the command's name are the command's, even without the `--`.
SETTINGS = {"allow_interspersed_args": False}

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)  # the command gets these by itself
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)
_NOT_FOUND, _NOT_RUNNABLE = 127, 126
EXAMPLE = "starloom energy -- python solve.py"


def energy(command: CommandArgument = None, as_json: JsonOption = False) -> None:
    """Run a command, and show the energy used meanwhile."""
    if not command:
        fail(f"give a command to measure, as in: {EXAMPLE}")
    with sl.energy.measure() as measured:
        status = run_command(command, as_json)
    if as_json:
        print_json({"command": command, "exit_status": status, **measured.as_dict()})
    else:
        typer.echo("\n".join(["", *_lines(measured.result)]), err=True)
    if measured.joules is None and not any(measured.platform.values()):
        fail("no energy was measured", status or NOT_MEASURED)
    raise typer.Exit(status)


def _lines(found: "sl.energy.Energy") -> list[str]:
    def row(name: str, joules: float | None, note: str = "") -> str:
        if joules is None:
            return f"{name:<20}{'not measured':>14}"
        note += "  (integrated power)" * (name in found.integrated)
        return f"{name:<20}{joules:>12.3f} J{joules / found.seconds:>10.2f} W{note}"

    lines = [row(name, joules) for name, joules in found.by_domain.items()]
    lines.append(row("total", found.joules, "  (partial)" * found.partial))
    lines += [row(name, joules, "  (not in the total)") for name, joules in found.platform.items()]
    lines.append(f"{'time':<20}{found.seconds:>12.3f} s")
    if found.too_short:
        lines.append("The command was too short for the meter, so these figures are rough.")
    # With a total to show, leave out the meters of hardware that the machine does not have.
    return lines + [str(m) for m in found.missing if found.joules is None or m.cause != "absent"]


def run_command(command: list[str], output_to_stderr: bool) -> int:
    """The exit status, as a shell would give it."""
    started: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def handle(number: int, _: object) -> None:
        if not started:
            early.append(number)
        elif number in _PASSED_ON or not _in_the_foreground():
            started[0].send_signal(number)

    # A signal that is ignored, as under nohup, stays so for the command.
    wanted = [n for n in _FROM_THE_TERMINAL + _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, handle) for number in wanted}
    try:
        output = sys.stderr.fileno() if output_to_stderr else None
        try:
            started.append(subprocess.Popen(command, stdout=output, close_fds=False))
        except OSError as error:
            status = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE
            fail(f"can't run {command[0]!r}: {error.strerror}", status)
        for number in early:
            started[0].send_signal(number)
        status = started[0].wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
