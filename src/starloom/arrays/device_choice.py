"""Chooses the device for array kernels, and opens it while the CPUs go on working."""

import os
import sys
from functools import cache

from starloom import _core
from starloom._core import arrays as native
from starloom.api import default_run
from starloom.devices.registry import back_ends
from starloom.errors import DataLostError
from starloom.runtime.extension import Run
from starloom.runtime.launcher import may_split_arrays
from starloom.runtime.registry import open_runs
from starloom.signals import shielded_often

VARIABLE = "STARLOOM_ARRAY_DEVICE"
_KINDS = ("cuda", "opencl")
_CHOICES = ("", "none", *_KINDS, *(f"{kind}:always" for kind in _KINDS))
_OPENING_S = 2.0  # about what loading a GPU's library and starting its driver take

run_device_section = shielded_often(native.run_device_section)


def device_allowance(session: _core.Session | None) -> int:
    """The bytes of a device that arrays may take while this is the program's open session."""
    if (choice := os.environ.get(VARIABLE, "")) not in _CHOICES:
        raise ValueError(f"{VARIABLE} must be one of {', '.join(_CHOICES[1:])}, not {choice!r}")
    if choice == "none" or not default_run.may_start_threads() or may_split_arrays():
        return 0
    kind, _, always = choice.partition(":")
    kinds = [kind] if kind else list(_KINDS)
    if session is None and not (kind or any(back_ends()[k].may_have_devices() for k in kinds)):
        return 0
    run = open_runs.get(session) if session else None
    own = [device for device in (run.devices if run else ()) if device.kind in kinds]
    if session and (run is None or run.is_distributed or not own):
        return 0

    from starloom.arrays import offload

    if run is None:
        offload.open_default(kinds, is_asked=bool(kind), is_forced=bool(always))
        return sys.maxsize
    offload.open_for(run, own[0], is_forced=bool(always))
    return run.setup.devices[list(run.devices).index(own[0])].capacity // 2  # tasks need some too


def look_if_it_paid(run: Run, name: str, code: str, elements: int) -> None:
    """A program that gained on a device before need not first show that it runs for long."""
    if not _may_have_gpu() or os.environ.get(VARIABLE) or native.has_device():
        return
    from starloom.arrays.device_costs import earlier_gain_s, store_of

    if earlier_gain_s(store_of(run), name, code, elements) > _OPENING_S:
        native.look_for_device()


@cache
def _may_have_gpu() -> bool:
    return any(back_ends()[kind].may_have_devices() for kind in _KINDS)


def lost_on_device(cause: str) -> DataLostError:
    return DataLostError(f"this array's values were on a device, and are lost: {cause}")
