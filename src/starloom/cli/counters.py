"""`starloom counters`."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any

import typer

from starloom.cli.energy import CommandArgument, run_command
from starloom.cli.output import (
    NOT_MEASURED,
    NOTHING_FOUND,
    JsonOption,
    fail,
    failing_on,
    print_json,
)
from starloom.counters import Catalogue, CounterError, Counts, Sampler
from starloom.counters.events import is_gpu_metric, split
from starloom.counters.listing import catalogue_of, cpu_events
from starloom.counters.window import DEFAULT_EVENTS, explained

EXAMPLES = """Example: starloom counters -e page-faults,task-clock -- python solve.py

Example: starloom counters list

Example: starloom counters list --chip GH100 -e dram__bytes_read,sm__inst_executed"""


class Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`list` takes options after it, and `-- list` is a program."""
        takes_value = {o for p in self.params if not getattr(p, "is_flag", 0) for o in p.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            index += 1 + (args[index] in takes_value)
        if args[index : index + 1] == ["list"]:
            args = ["--list", *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)


def counters(
    command: CommandArgument = None,
    events: Annotated[
        list[str] | None,
        typer.Option(
            "--events",
            "-e",
            metavar="NAMES",
            help="Perf events and CUPTI metrics, with commas between.",
        ),
    ] = None,
    device: Annotated[int, typer.Option(min=0, help="The GPU, by CUDA's number.")] = 0,
    sample_s: Annotated[float, typer.Option(help="Seconds between the GPU's samples.")] = 0.001,
    rotate_s: Annotated[float, typer.Option(help="Seconds for each set of GPU metrics.")] = 0.1,
    report_s: Annotated[float, typer.Option(help="Seconds that one GPU report covers.")] = 1.0,
    chip: Annotated[str | None, typer.Option(help="List for this chip, with no GPU.")] = None,
    sampling: Annotated[
        bool, typer.Option("--sampling", help="List the GPU metrics that can be sampled.")
    ] = False,
    listing: Annotated[bool, typer.Option("--list", hidden=True)] = False,
    as_json: JsonOption = False,
) -> None:
    """Count a command's events. With `list` in its place, show what can be counted."""
    names = split(events or [])
    if events and not names:
        fail("-e needs at least one name, such as page-faults")
    if listing and command:
        fail(f"`list` takes only options, not {command[0]!r}")
    if names and not command and not listing:
        fail("give a command to measure, as in: starloom counters -e faults -- ls")
    if command and (chip or sampling):
        fail("--chip and --sampling go with `list`, not with a command")
    with failing_on(ValueError, CounterError):
        if command:
            report = _count(command, names, device, (sample_s, rotate_s, report_s), as_json)
        else:
            report = _list(names, chip, device, sampling)
    if as_json:
        print_json(report)
    else:
        lines = ["", *_count_lines(report)] if command else _list_lines(report)
        typer.echo("\n".join(lines), err=bool(command))
    if command:
        if all(value is None for value in report["values"].values()):
            fail("nothing was counted", report["exit_status"] or NOT_MEASURED)
        raise typer.Exit(report["exit_status"])
    usable = report["sets"] if names else report["metrics"]
    if not (usable or any(event["available"] for event in report["events"])):
        fail(f"{'none of these' if names else 'nothing'} can be counted here", NOTHING_FOUND)


def _count(
    command: list[str],
    names: list[str],
    device: int,
    periods: tuple[float, float, float],
    as_json: bool,
) -> dict[str, Any]:
    names = names or list(DEFAULT_EVENTS)
    metrics = list(filter(is_gpu_metric, names))
    counts = Counts([name for name in names if name not in metrics], "command", device)
    sampler, status, failure = Sampler(metrics, device, *periods), None, None
    try:
        with ExitStack() as stack:
            try:
                if metrics:
                    stack.enter_context(sampler)
            except CounterError as error:
                failure = error
            with counts:
                status = run_command(command, as_json)
    except CounterError as error:  # the command has run, so its status and the CPU's counts stand
        failure = error
    report = {"command": command, "exit_status": status, **counts.as_dict()}
    values = dict.fromkeys(names) | report["values"]
    if sampler.summary and not failure:
        values |= sampler.summary.values
        report["units"] |= sampler.units
        report["gpu"] = asdict(sampler.summary) | {"reports": list(map(asdict, sampler.reports))}
        for name, found in sampler.summary.metrics.items():
            if found.total is not None and found.coverage < 1:
                report["scaled"][name] = found.coverage
    unsampled = CounterError("it got no sample", "Run for longer, or lower --rotate-s", "absent")
    report["missing"] += [
        explained(name, failure or sampler.missing.get(name, unsampled))
        for name in metrics
        if values[name] is None
    ]
    return report | {"values": values}


def _count_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in report["values"].items():
        shown = "not counted" if value is None else f"{value:,.{2 * isinstance(value, float)}f}"
        notes = ["(user space only)"] * (name in report["user_only"])
        if share := report["scaled"].get(name):
            notes.append(f"(estimated from {share:.0%} of the time)")
        if spread := report.get("gpu", {}).get("metrics", {}).get(name, {}).get("percentiles"):
            notes.append(f"(a sample: median {spread[50]:.4g}, 95th percentile {spread[95]:.4g})")
        unit = report["units"].get(name, "") if value is not None else ""
        lines.append(f"{shown:>20} {unit:<6}{name}  {' '.join(notes)}".rstrip())
    lines.append(f"{report['seconds']:>20.6f} {'s':<6}elapsed")
    return lines + _missing_lines(report["missing"])


def _missing_lines(missing: list[dict[str, str]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for item in missing:
        names.setdefault(f"{item['why']}. {item['remedy']}".strip(), []).append(item["what"])
    return [f"{', '.join(whats)}: {text}" for text, whats in names.items()]


def _list(names: list[str], chip: str | None, device: int, sampling: bool) -> dict[str, Any]:
    metrics = list(filter(is_gpu_metric, names))
    events = [name for name in names if name not in metrics]
    report: dict[str, Any] = {"events": [], "chip": None, "metrics": [], "sets": [], "missing": []}
    if events or not (names or chip):
        report["events"] = cpu_events(events)
    if names and not metrics:
        return report
    try:
        catalogue = Catalogue(chip, sampling) if chip else catalogue_of(device, sampling)
    except CounterError as error:
        if chip:
            raise
        return report | {"missing": [explained("nvidia counters", error)]}
    plan = catalogue.plan(metrics)
    return report | {
        "chip": catalogue.chip,
        "metrics": [metric._asdict() for metric in catalogue.describe(metrics or None)],
        "sets": plan.sets,
        "missing": [explained(name, error) for name, error in plan.refused.items()],
    }


def _list_lines(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{event['name']:<28}{event['family']}{', user space only' * event['user_only']}"
        for event in report["events"]
        if event["available"]
    ]
    lines += [f"{m['name']:<60} {m['kind']:<11}{m['description']}" for m in report["metrics"]]
    lines += [f"pass {i}: {', '.join(names)}" for i, names in enumerate(report["sets"], 1)]
    absent = [event | {"what": event["name"]} for event in report["events"] if event["why"]]
    notes = _missing_lines(absent + report["missing"])
    return lines + ["", "Not available:", *notes] * bool(notes)
