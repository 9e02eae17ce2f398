"""`starloom validate`: its options. Most have RVS's spelling."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from starloom.cli.output import NEW_FILE, JsonOption, fail

KINDS = ("cpu", "cuda", "opencl")  # those that it has loads for
EXAMPLES = """\b
Example: starloom validate
Example: starloom validate gst_single.conf --device cuda -t 10 --junit node.xml
Example: mpiexec -n 16 starloom validate
"""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """RVS's -p and -j may have a value or none, which Typer can't express."""
        has_config = any(word.partition("=")[0] in ("-c", "--config") for word in args)
        words = []
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            has_value = not following.startswith("-")
            words.append("-j" if word == "--json" and has_config and has_value else word)
            if word in ("-p", "--parallel") and following.lower() not in ("true", "false"):
                words.append("true")
            elif word == "-j" and not has_value:
                words.append(NEW_FILE)
        return super().parse_args(ctx, words)


def _option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def validate(
    conf: Annotated[
        Path | None,
        typer.Argument(metavar="CONF", help="An RVS file. Without one, the default suite runs."),
    ] = None,
    config: Annotated[Path | None, _option("-c", "--config", help="The same as CONF.")] = None,
    device: Annotated[
        list[str] | None,
        _option("--device", metavar="KINDS", help=f"Any of {', '.join(KINDS)}, with commas."),
    ] = None,
    dry_run: Annotated[bool, _option("--dry-run", help="Show the plan and run nothing.")] = False,
    strict: Annotated[
        bool, _option("--strict", help="Fail if anything is skipped, as an unsupported action is.")
    ] = False,
    indexes: Annotated[
        str | None,
        _option("-i", "--indexes", metavar="LIST", help="Only the devices with these numbers."),
    ] = None,
    actions: Annotated[
        str | None,
        _option("-s", "--selectActions", metavar="LIST", help="Action names or positions from 0."),
    ] = None,
    duration: Annotated[
        float | None,
        _option("-t", "--duration", metavar="SECONDS", min=0, help="Of every action."),
    ] = None,
    times: Annotated[int, _option("-n", "--numTimes", min=1, help="Repeat the whole plan.")] = 1,
    parallel: Annotated[
        str | None,
        _option("-p", "--parallel", metavar="[true|false]", help="Load all devices at once."),
    ] = None,
    margin: Annotated[
        float | None,
        _option(
            "--margin",
            metavar="FRACTION",
            min=0,
            max=1,
            help="With no target, how far a device may fall below its siblings (0.2) and its "
            "history (0.3).",
        ),
    ] = None,
    new_history: Annotated[
        bool, _option("--new-history", help="Ignore past runs, and make this one the baseline.")
    ] = False,
    rvs_verdict: Annotated[
        bool,
        _option("--rvs-verdict", help="Judge as RVS does: by the best interval, right or wrong."),
    ] = False,
    as_json: JsonOption = False,
    junit: Annotated[Path | None, _option("--junit", help="Write JUnit XML here.")] = None,
    rvs_json: Annotated[
        str | None, _option("-j", metavar="[FILE]", help="Write RVS's JSON here.")
    ] = None,
    log: Annotated[
        Path | None, _option("-l", "--debugLogFile", help="Write RVS's log lines here.")
    ] = None,
    append: Annotated[bool, _option("-a", "--appendLog", help="Add to the log file.")] = False,
    level: Annotated[
        int | None,
        _option("-d", "--debugLevel", min=0, max=5, help="Print RVS's log lines up to this level."),
    ] = None,
    verbose: Annotated[bool, _option("-v", "--verbose", help="The same as -d 5.")] = False,
    quiet: Annotated[bool, _option("-q", "--quiet", help="Print only errors.")] = False,
    list_devices: Annotated[bool, _option("-g", "--listGpus", help="List the devices.")] = False,
    list_tests: Annotated[bool, _option("--listTests", help="List the modules.")] = False,
    version: Annotated[bool, _option("--version", help="Print Starloom's version.")] = False,
    shipped: Annotated[
        str | None, _option("-r", "--run", "-m", "--module", help="", hidden=True)
    ] = None,
) -> None:
    """Check that each device gives right answers at full speed."""
    from starloom.cli import validate_run
    from starloom.validate.run import Choices
    from starloom.validate.verdict import Rules

    if shipped is not None:
        fail("-r and -m choose among the files that RVS ships. Give the file with -c")
    if conf and config:
        fail(f"give one file, not both {conf} and {config}")
    kinds = _words("--device", ",".join(device).lower() if device else None)
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        fail(f"--device takes {', '.join(KINDS)}, not {unknown[0]!r}")
    numbers = _words("-i", None if indexes == "all" else indexes and indexes.replace(" ", ","))
    if not all(word.isascii() and word.isdigit() and len(word) < 19 for word in numbers):
        fail(f"-i takes numbers with commas between them, not {indexes!r}")
    if parallel is not None and parallel.lower() not in ("true", "false"):
        fail(f"-p takes true or false, not {parallel!r}")
    for name, value in (("-t", duration), ("--margin", margin)):
        if value is not None and not math.isfinite(value * 1000):
            fail(f"{name} takes a finite number, not {value}")

    if version or list_tests or list_devices:
        validate_run.describe(version, list_tests, kinds if list_devices else None, as_json)
        return
    choices = Choices(
        conf or config,
        kinds,
        [int(number) for number in numbers],
        _words("-s", actions),
        duration,
        None if parallel is None else parallel.lower() == "true",
        dry_run,
        new_history,
        Rules(rvs_verdict, margin),
        strict,
    )
    outputs = validate_run.Outputs(
        as_json, quiet, 5 if verbose else level, log, append, rvs_json, junit
    )
    validate_run.run(choices, times, outputs)


def _words(option: str, text: str | None) -> list[str]:
    words = [word.strip() for word in (text or "").split(",") if word.strip()]
    if text is not None and not words:
        fail(f"{option} needs a value")
    return words
