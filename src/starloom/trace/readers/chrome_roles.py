"""What the spans of a Chrome trace mean, which depends on the tool that wrote it."""

import re
from enum import IntEnum
from typing import NamedTuple

from starloom.trace.arrays import NOWHERE
from starloom.trace.readers.building import scaled
from starloom.trace.readers.chrome_events import Events, Label
from starloom.trace.schemas import HOST, MAX_RANKS
from starloom.trace.span_names import LAUNCHES, OPERATORS, PYTHON


class Role(IntEnum):
    KERNEL = 0
    COPY = 1
    BESIDE_KERNELS = 2  # on a device, and no work of its own
    HOST = 3  # part of a thread's call stack
    ASIDE = 4  # an instant, or an asynchronous span
    PROFILE = 5  # when the profiler ran
    MALFORMED = 6


class Meaning(NamedTuple):
    role: Role
    category: str
    stream: tuple[int, str] | None = None  # with its device
    route: tuple[int, int] = (NOWHERE, NOWHERE)  # a copy's memories


# The capitalised categories are those of 2021.
_ON_DEVICE = {
    **dict.fromkeys(("kernel", "Kernel", "mtia_ccp_events"), Role.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), Role.COPY),
    **dict.fromkeys(("gpu_memset", "Memset", "gpu_user_annotation"), Role.BESIDE_KERNELS),
}
_OF_NO_THREAD = ("cuda_sync", "cuda_profiler_range", "overhead")
_OF_PYTORCH = {*_ON_DEVICE, "cpu_op", "Operator", "user_annotation", "cuda_runtime", "Trace"}
_XLA_DEVICE = re.compile(r"/device:([GT]PU):(\d{1,6})")
_DIRECTION = re.compile(
    r"(?:\b|(?<=Memcpy))([HDAP])(?:to|2)([HDAP])\b|\b([HD])[A-Z]+_TO_([HD])[A-Z]+"
)


def tool_of(events: Events) -> str | None:
    if "viztracer_metadata" in events.header:
        return "viztracer"
    if any(re.search("/(host|device):", name) for name in events.process_names.values()):
        return "jax"
    categories = {label.category for label in events.labels}
    if categories & _OF_PYTORCH or events.header.keys() & {"schemaVersion", "distributedInfo"}:
        return "pytorch"
    return "viztracer" if categories & {"fee", "FEE"} else None


def device_kind(events: Events) -> str:
    for name in events.process_names.values():
        if found := _XLA_DEVICE.search(name):
            return found[1].lower()
    for label in events.labels:
        if re.fullmatch(LAUNCHES, label.category) and label.name.startswith("hip"):
            return "hip"
        if found := re.match("(mtia|xpu)_", label.category):
            return found[1]
    return "cuda"


def meanings(events: Events, tool: str | None) -> list[Meaning]:
    """One for each label."""
    with_streams = {pid for (pid, _), name in events.thread_names.items() if "Stream #" in name}

    def meaning(label: Label) -> Meaning:
        if not label.nests or label.category in _OF_NO_THREAD:
            return Meaning(Role.ASIDE, label.category)
        if tool != "jax":
            return _of_kineto(label)
        if found := _XLA_DEVICE.search(events.process_names.get(label.pid, "")):
            line = events.thread_names.get((label.pid, label.tid), "")
            # The other lines repeat these spans, grouped by module, step or source line.
            if "Stream #" in line if label.pid in with_streams else line == "XLA Ops":
                return _of_xla_device(label, int(found[2]))
            return Meaning(Role.ASIDE, line)
        if "hlo_op" in label.details:
            return Meaning(Role.HOST, OPERATORS[-1])
        return Meaning(Role.HOST, PYTHON if label.name.startswith("$") else "xla_runtime")

    return list(map(meaning, events.labels))


def _of_kineto(label: Label) -> Meaning:
    role, category, details = _ON_DEVICE.get(label.category), label.category, label.details
    if role is None:
        return Meaning(Role.PROFILE if category == "Trace" else Role.HOST, category)
    if category == "mtia_ccp_events" and label.name.startswith(("dma_", "event_")):
        role = Role.COPY if label.name.startswith("dma_") else Role.BESIDE_KERNELS
    try:
        device = _device(details.get("device", label.pid))
        stream = details.get("stream", label.tid).removeprefix("stream ").removesuffix(".0")
        route = _route(f"{label.name} {details.get('direction', '')}", device)
        if "fromDevice" in details and "toDevice" in details:
            route = 1 + _device(details["fromDevice"]), 1 + _device(details["toDevice"])
    except (ValueError, ArithmeticError):
        return Meaning(Role.MALFORMED, category)
    return Meaning(role, category, (device, stream), route)


def _of_xla_device(label: Label, device: int) -> Meaning:
    stream = device, label.tid
    if label.name.startswith("Memcpy"):
        return Meaning(Role.COPY, "gpu_memcpy", stream, _route(label.name, device))
    if label.name.startswith("Memset"):
        return Meaning(Role.BESIDE_KERNELS, "gpu_memset", stream)
    return Meaning(Role.KERNEL, "kernel", stream)


def _device(text: str) -> int:
    """A tool that rewrites the file may spell 7 as 7.0 or "GPU 7", or leave it out."""
    device = 0 if text == "None" else scaled(text.rpartition(" ")[2], 0)
    if not 0 <= device < MAX_RANKS:
        raise ValueError("no such device")
    return device


def _route(text: str, device: int) -> tuple[int, int]:
    if not (found := _DIRECTION.search(text)):
        return NOWHERE, 1 + device
    ends = {"H": HOST, "P": NOWHERE}
    source, target = (ends.get(side, 1 + device) for side in filter(None, found.groups()))
    return (1 + device if source == target == NOWHERE else source), target
