"""`starloom run`. It reads its own options, since importing Typer would delay every script."""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from starloom import _core
from starloom.data import budget
from starloom.launch.program import Program
from starloom.launch.redirection import redirect_numpy
from starloom.runtime.launcher import may_split_arrays
from starloom.text import parse_size, printable

SUMMARY = "Run a Python program with its NumPy code in parallel."
_USAGE = "Usage: starloom run [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS]..."
_HELP = f"""{_USAGE}

  {SUMMARY}

  It runs as with `python`, but `import numpy` gives `starloom.numpy` in the
  script and in your own modules. Installed packages keep NumPy. Everything
  after SCRIPT, MODULE or CODE goes to the program.

Options:
  --cpus N     The number of CPU workers.
  --memory N   The budget for arrays, such as 8GB. The rest goes to disk.
  --trace DIR  Record the run in this folder.
  --explain    End with the lines that cost most, on standard error.
  -m MODULE    Run a module, as `python -m` does.
  -c CODE      Run a string, as `python -c` does.
  -h, --help   Show this message and exit.

  Example: starloom run --explain solve.py --steps 100"""


def run(arguments: Sequence[str]) -> None:
    options, program = _parse(list(arguments))
    if "--memory" in options:
        _limit_memory(options["--memory"])
    is_echo = may_split_arrays() and _join_ranks(program)
    if "--cpus" in options or "--trace" in options:
        _configure(options.get("--cpus"), options.get("--trace"))
    if "--explain" in options and not is_echo:
        _explain_at_exit()
    redirect_numpy()
    try:
        program.run()
    except SystemExit as ending:
        if isinstance(ending.code, str) and is_echo and _core.arrays.splits_here():
            ending.code = 1
        raise


def _join_ranks(program: Program) -> bool:
    """Whether rank 0 speaks for this process."""
    from starloom.arrays.ranks.job import job
    from starloom.arrays.ranks.joining import join

    join(program.preview(), mutes_others=True)
    return job.rank > 0


def _parse(words: list[str]) -> tuple[dict[str, str], Program]:
    options: dict[str, str] = {}

    def value_of(option: str) -> str:
        return words.pop(0) if words else _fail(f"{option} needs a value")

    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        name, has_value, value = word.partition("=")
        if word == "--":
            break
        if word[:2] in ("-m", "-c"):
            return options, Program(word[:2], word[2:] or value_of(word), words)
        if word in ("-h", "--help"):
            print(_HELP)
            sys.exit(0)
        if word != "--explain" and name not in ("--cpus", "--memory", "--trace"):
            _fail(f"no such option: {word}")
        options[name] = value if has_value or word == "--explain" else value_of(name)
    if not words:
        _fail("give a script to run, as in: starloom run solve.py")
    try:
        return options, Program(None, words[0], words[1:])
    except OSError as error:
        _fail(f"can't open file {words[0]!r}: {error.strerror}")


def _configure(cpus: str | None, trace: str | None) -> None:
    if cpus is not None and not (cpus.isdecimal() and int(cpus) > 0):
        _fail(f"--cpus takes a whole number above 0, and not {cpus!r}")
    if trace == "":
        _fail("--trace needs a value")
    from starloom.arrays.workers import configure

    try:
        # The script may change the working folder.
        configure(int(cpus) if cpus else None, os.path.abspath(trace) if trace else None)
    except (OSError, ValueError) as error:
        _fail(str(error))


def _limit_memory(size: str) -> None:
    try:
        budget.impose(budget.Budget(parse_size("--memory", size)))
    except (OSError, ValueError) as error:
        _fail(str(error))


def _explain_at_exit() -> None:
    """At exit, the script's threads and exit handlers have done their work too."""
    from starloom.arrays import report

    process, stderr = os.getpid(), sys.stderr

    def explain() -> None:
        if os.getpid() == process:
            text = report.text()
            with suppress(OSError, ValueError):  # the script closed it
                print(text.rstrip("\n"), file=stderr, flush=True)

    report.start()
    atexit.register(explain)


def _fail(message: str) -> NoReturn:
    print(f"{_USAGE}\nError: {printable(message)}", file=sys.stderr)
    sys.exit(2)
