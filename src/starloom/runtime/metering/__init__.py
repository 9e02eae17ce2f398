"""Energy and counters for a runtime's tasks. With no meter and no counters, none of it loads."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from starloom.counters.barriers import barriers as counter_barriers
from starloom.devices.base import Device
from starloom.devices.cpu import sysfs_mount
from starloom.energy.barriers import barriers as energy_barriers
from starloom.runtime import _core
from starloom.runtime.errors import DeadlockError
from starloom.runtime.observers import Observed
from starloom.runtime.options import Options
from starloom.signals import interruptible

if TYPE_CHECKING:
    from starloom.runtime.metering.observer import Metering
    from starloom.runtime.runtime import Runtime


def is_needed(options: Options, devices: Sequence[Device]) -> bool:
    if options.counters:
        return True
    if not (devices or "starloom.energy.discovery" in sys.modules or _may_have_rapl()):
        return False  # nor can anyone have registered a meter
    from starloom.energy.discovery import meters_of

    return any(meters_of(device).meters for device in (None, *devices))


def _may_have_rapl() -> bool:
    """Far quicker than importing the meters."""
    sysfs = sysfs_mount()
    folders = ("class/powercap", "bus/event_source/devices/power")
    return any(os.path.isdir(os.path.join(sysfs, folder)) for folder in folders)


def of(runtime: "Runtime") -> "Metering":
    """Its observer or, if it needed none, one that follows nothing and says why."""
    from starloom.runtime.metering.observer import Metering

    if (parts := runtime._parts) is None:
        raise RuntimeError("this needs a runtime that was opened: use `with sl.Runtime()`")
    if parts.setup.simulated is not None:
        raise RuntimeError("a simulation measures nothing; its energy is in stats().joules")
    for observer in parts.observers:
        if isinstance(observer, Metering):
            return observer
    idle = Metering(runtime._options)
    idle.stand_by(Observed(parts.session, parts.setup, runtime._devices, parts.costs, parts.trace))
    return idle


def _wait_for_tasks() -> None:
    """Their failures are left for the program's own next wait."""
    session = _core.active_session()
    if session is not None and not (_core.in_task() or session.closed or session.inherited):
        with suppress(DeadlockError):  # what the caller's own `acquire` blocks is not running
            interruptible(session.drain)()


energy_barriers.append(_wait_for_tasks)
counter_barriers.append(_wait_for_tasks)
