"""Finds out quickly whether a run needs metering, and lets meters wait for its tasks."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from starloom import _core
from starloom.barriers import barriers
from starloom.devices.base import Device
from starloom.devices.cpu import sysfs_mount
from starloom.errors import DeadlockError
from starloom.signals import interruptible


def has_meters(devices: Sequence[Device]) -> bool:
    if not (devices or "starloom.energy.discovery" in sys.modules or _may_have_rapl()):
        return False  # nor can anyone have registered a meter
    from starloom.energy.discovery import meters_of

    return any(meters_of(device).meters for device in (None, *devices))


def _may_have_rapl() -> bool:
    """Far quicker than importing the meters."""
    sysfs = sysfs_mount()
    folders = ("class/powercap", "bus/event_source/devices/power")
    return any(os.path.isdir(os.path.join(sysfs, folder)) for folder in folders)


def _wait_for_tasks() -> None:
    """Their failures are left for the program's own next wait."""
    session = _core.active_session()
    if session is not None and not (_core.in_task() or session.closed or session.inherited):
        with suppress(DeadlockError):  # what the caller's own `acquire` blocks is not running
            interruptible(session.drain)()


barriers.append(_wait_for_tasks)
