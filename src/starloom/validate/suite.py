"""The default suite. Its sizes depend only on the hardware, so that runs can be compared."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from starloom.validate.engines.base import Engine
from starloom.validate.gemm import Gemm
from starloom.validate.plan import LINK_MODULES, Action
from starloom.validate.traffic.plans import BIT_FADE, MEMORY_TESTS, Copies, Patterns, Stream

_MIB = 1 << 20
_IN_TURN = (*LINK_MODULES, "pebb", "pbqt")
_FULL_TURNS = 16  # however many links there are, each action takes no longer than these
_TYPES = {  # input, output and compute
    "fp64": ("float64", "float64", "float64"),
    "fp32": ("float32", "float32", "float32"),
    "tf32": ("float32", "float32", "tf32"),
    "fp16": ("float16", "float16", "float32"),
    "bf16": ("bfloat16", "bfloat16", "float32"),
    "int8": ("int8", "int32", "int32"),
    "fp8": ("float8_e4m3fn", "bfloat16", "float32"),
}
_TYPES_OF = {
    "cuda": tuple(_TYPES),
    "opencl": ("fp64", "fp32", "fp16", "int8"),
    "opencl-cpu": ("fp64", "fp32"),
    "cpu": ("fp64", "fp32"),
}


class Traits(NamedTuple):
    family: str
    threads: int
    largest_buffer: int

    @classmethod
    def of(cls, engine: Engine) -> "Traits":
        return cls(engine.family, engine.threads or 1, engine.largest_buffer)


def default_suite(devices: Sequence[Traits]) -> list[Action]:
    families = {name: [d for d in devices if d.family == name] for name in _TYPES_OF}
    return [action for name, found in families.items() if found for action in _suite(name, found)]


def _suite(family: str, devices: list[Traits]) -> Iterator[Action]:
    threads = max(device.threads for device in devices)
    memory = min(device.largest_buffer for device in devices)

    def action(name: str, module: str, duration_ms: int, **load: Any) -> Action:
        return Action(
            f"{family}-{name}",
            module,
            duration_ms=duration_ms,
            interval_ms=math.inf,  # shorter ones would judge noise
            ramp_ms=0 if "traffic" in load else duration_ms / 4,
            # In parallel, many devices take no longer than one. But links share switches, and
            # devices that are the CPU share its cores.
            parallel=module not in _IN_TURN and not family.endswith("cpu"),
            family=family,
            **load,
        )

    for name in _TYPES_OF[family]:
        size = {"cuda": 4096, "opencl-cpu": 512}.get(family, 2048 if threads <= 16 else 4096)
        # A deep product fills a GPU's matrix units, and leaves no more elements to check.
        depth = 2 * size if family == "cuda" and name not in ("fp64", "fp32") else size
        gemm = Gemm(size, size, depth, *_TYPES[name], transa=True, transb=False, beta=0.0)
        yield action(name, "gst", 2000 if family == "cpu" else 800, gemm=gemm, type=name)

    # Well beyond the last cache.
    mebibytes = {"cpu": min(max(16 * threads, 256), 2048), "opencl-cpu": 128}.get(family, 512)
    copy_bytes = min(mebibytes * _MIB, 1 << ((memory // 4).bit_length() - 1))
    yield action("memory", "memory", 1000 if family == "cpu" else 500, copy_bytes=copy_bytes)
    if family != "cpu":
        for way in LINK_MODULES:
            yield action(way, way, 100, copy_bytes=min(64 * _MIB, copy_bytes))

    array_bytes = copy_bytes // 2  # there are three
    yield action("babel", "babel", 600, traffic=Stream(array_bytes // 4, "float32"))
    tests = tuple(test for test in range(len(MEMORY_TESTS)) if test != BIT_FADE)
    patterns = Patterns(max(min(array_bytes // _MIB, 256), 1), tests, 2, stress_passes=100)
    yield action("mem", "mem", 500, traffic=patterns)
    sizes = (min(64 * _MIB, copy_bytes),)
    links = Copies(sizes, back=True, back_to_back=True, full_turns=_FULL_TURNS)
    yield action("pebb", "pebb", 100, traffic=links)
    yield action("pbqt", "pbqt", 100, traffic=replace(links, back=False, to_itself="if alone"))
