"""`starloom simulate`."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import starloom as sl
from starloom.cli.output import JsonOption, failing_on, note, print_json, print_text
from starloom.runtime.options import MAX_DEVICES, MAX_WORKERS, SCHEDULERS, device_counts
from starloom.simulation.hardware import MAX_NODES
from starloom.text import parse_size, printable
from starloom.trace.text import duration, size

if TYPE_CHECKING:
    from starloom.replay.running import Replay


def _count(help: str, most: int) -> Any:
    return typer.Option(min=0, max=most, metavar="N", help=help)


def simulate(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="TRACE...", help="A folder or the files of Starloom's or StarPU's."),
    ],
    machine: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A machine file to run on.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="S", help=f"One of {', '.join(SCHEDULERS)}.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, max=MAX_NODES, metavar="N", help="Nodes, each one rank.")
    ] = None,
    latency: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Of the network, such as 2e-6.")
    ] = None,
    bandwidth: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of the network each second, such as 25GB.")
    ] = None,
    cpus: Annotated[int | None, _count("CPU workers of a node.", MAX_WORKERS)] = None,
    cuda: Annotated[int | None, _count("CUDA devices.", MAX_DEVICES)] = None,
    opencl: Annotated[int | None, _count("OpenCL devices.", MAX_DEVICES)] = None,
    device: Annotated[
        list[str] | None, typer.Option(metavar="KIND=N", help="Devices of any kind. Repeatable.")
    ] = None,
    device_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Each device's memory, such as 8e9, 8GB or 512MiB."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Record the replay in this folder.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a trace in the simulator. What is not given stays as it was recorded."""
    from starloom.replay.simulate import replay

    with failing_on(ValueError, MemoryError):
        if latency is not None and not math.isfinite(latency):
            raise ValueError(f"--latency takes a finite number of seconds, not {latency}")
        if bandwidth and re.search(r"[a-zA-Z]b(/s)?\s*$", bandwidth):  # networks are sold in bits
            raise ValueError(f"--bandwidth is in bytes, so 100 Gb/s is 12.5GB, not {bandwidth!r}")
        result = replay(
            *paths,
            machine=None if machine is None else sl.Machine.load(machine),
            scheduler=scheduler,
            cpus=cpus,
            devices=device_counts(
                dict(map(_kind_and_count, device or ())), cuda=cuda, opencl=opencl
            ),
            device_memory=_size("--device-memory", device_memory),
            nodes=nodes,
            latency_s=latency,
            bytes_per_s=_size("--bandwidth", bandwidth and bandwidth.removesuffix("/s")),
            trace=trace,
        )
    for text in result.notes:
        note(text)
    if as_json:
        print_json(_report(result))
        return
    lines = _lines(result) + ([f"The replay's trace is in {trace}."] if trace else [])
    print_text("\n".join(map(printable, lines)))


def _kind_and_count(text: str) -> tuple[str, int]:
    kind, _, count = text.partition("=")
    if not count.isdecimal():
        raise ValueError(f"--device takes a kind and a number, such as cuda=2, not {text!r}")
    return kind, int(count)


def _size(option: str, text: str | None) -> int | None:
    return None if text is None else parse_size(option, text)


def _workers(machine: "sl.Machine") -> dict[str, int]:
    kinds = [device.kind for device in machine.devices]
    return {"cpu": machine.cpus} | {kind: kinds.count(kind) for kind in kinds}


def _report(result: "Replay") -> dict[str, Any]:
    stats, machine = result.stats, result.machine
    return {
        "makespan_s": stats.makespan_s,
        "recorded_makespan_s": result.recorded.makespan_s,
        "scheduler": result.scheduler,
        "nodes": machine.nodes,
        "workers": _workers(machine),
        "network": asdict(machine.network) if machine.network and machine.nodes > 1 else None,
        "tasks_by_device": stats.tasks_by_device,
        "bytes_moved": stats.bytes_moved,
        "messages": stats.messages_sent,
        "joules": stats.joules,
        "notes": result.notes,
    }


def _lines(result: "Replay") -> list[str]:
    recorded, stats, network = result.recorded, result.stats, result.machine.network

    def counts(by_kind: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {kind}" for kind, count in by_kind.items() if count) or "none"

    def row(label: str, seconds: float, scheduler: str, machine: "sl.Machine") -> str:
        workers = f"{machine.nodes:,} nodes of " * (machine.nodes > 1) + counts(_workers(machine))
        return f"{label:<11}{duration(seconds * 1e9):>11}  {scheduler} on {workers}"

    lines = [
        row("Recorded", recorded.makespan_s, recorded.scheduler, recorded.machine),
        row("Simulated", stats.makespan_s, result.scheduler, result.machine),
        "",
    ]
    if recorded.makespan_s:
        share = stats.makespan_s / recorded.makespan_s
        lines.append(f"The replay takes {share:.3g} times as long as the recorded run.")
    lines.append(f"Tasks: {counts(stats.tasks_by_device)}. Moved: {size(stats.bytes_moved)}.")
    if network and result.machine.nodes > 1:
        lines.append(
            f"Messages: {stats.messages_sent:,}, with a latency of "
            f"{duration(network.latency_s * 1e9)} and {size(network.bytes_per_s)}/s."
        )
    return lines + ([] if stats.joules is None else [f"Energy: {stats.joules:.4g} J, predicted."])
