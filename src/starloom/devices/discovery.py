"""Finds accelerators. A back end is imported only if its library is installed."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from starloom.devices.base import Device, Unavailable

_LIBRARIES = {"cuda": ("cupy", "CuPy"), "opencl": ("pyopencl", "PyOpenCL")}
_DRIVER_NODES = ("nv", "kfd", "dri", "dxg", "accel", "mali", "kgsl", "galcore")
_VENDORS_OF_CUDA = ("NVIDIA", "Advanced Micro Devices")
_LEAST_FREE_BYTES = 64 << 20  # with less, a library can't even load its kernels

_already_said: set[object] = set()


def back_end(kind: str) -> Any:
    module, library = _LIBRARIES[kind]
    remedy = f"Install Starloom with its {kind} extra: pip install 'starloom[{kind}]'"
    if kind == "cuda":
        remedy += ", or 'starloom[cuda12]' for a driver older than 580"
    if find_spec(module) is None:
        raise Unavailable(f"{library} is not installed", remedy)
    try:
        return import_module(f"starloom.devices.{kind}")
    except ImportError as error:
        raise Unavailable(f"{library} does not load ({str(error).strip()})", remedy) from None


def find(kind: str) -> list[Device]:
    """Every device of a kind. Raises Unavailable if there is none."""
    return list(back_end(kind).devices())


def exists(kind: str) -> bool:
    try:
        return bool(find(kind))
    except Unavailable:
        return False


def select(cuda: int | None, opencl: int | None) -> list[Device]:
    """The first so many of each kind; for None, those that are worth using."""
    chosen = _select("cuda", cuda)
    others = _select("opencl", opencl)
    if chosen and opencl is None:  # the same GPUs again
        others = [d for d in others if not d.details["vendor"].startswith(_VENDORS_OF_CUDA)]
    return chosen + others


def open_devices(devices: Sequence[Device], cuda: int | None, opencl: int | None) -> list[Device]:
    """Those that open. One that does not is an error only if its kind was asked for by number."""
    opened = []
    for device in devices:
        count = {"cuda": cuda, "opencl": opencl}[device.kind]
        try:
            if (free := device.open()) < _LEAST_FREE_BYTES and count is None:
                raise MemoryError(f"only {free >> 20} MiB of its memory are free")
        except Exception as error:  # each library has its own kinds
            label = f"{device.kind}:{find(device.kind).index(device)}"
            why = f"{label} ({device.name}) can't be opened: {error}"
            if count is not None:
                raise RuntimeError(f"{device.kind}={count} asks for a device, but {why}") from error
            _say_once(device, why)
        else:
            opened.append(device)
    return opened


def _say_once(subject: object, why: str) -> None:
    if subject not in _already_said:
        _already_said.add(subject)
        warnings.warn(f"{why}. Starloom carries on without it.", RuntimeWarning, stacklevel=2)


def _has_driver() -> bool:
    """Loading a back end takes a large part of a second, so look for a device file first."""
    if sys.platform != "linux":
        return True
    nodes = [node for node in os.listdir("/dev") if not node.startswith(("nvme", "nvram"))]
    return any(node.startswith(_DRIVER_NODES) for node in nodes)


def _select(kind: str, count: int | None) -> list[Device]:
    if count == 0 or (count is None and not _has_driver()):
        return []
    try:
        found = find(kind)
    except Unavailable as missing:
        if count is None:
            if missing.is_fault:
                _say_once(kind, str(missing))
            return []
        raise RuntimeError(f"{kind}={count} asks for a device, but {missing}") from None
    if count is None:
        return [device for device in found if device.used_by_default]
    if count > len(found):
        raise RuntimeError(f"{kind}={count} asks for more than the {len(found)} device(s) found")
    return found[:count]
