"""What a run that executes bodies needs: limits on libraries' threads, and learned costs."""

import sys
import warnings
from collections.abc import Callable

from starloom.costs.base import Hardware
from starloom.costs.learned import LearnedCosts
from starloom.devices.cpu import affinity
from starloom.devices.launchers import warn_if_bound
from starloom.devices.topology import group_cores
from starloom.models import Store, cpu_hardware, device_hardware
from starloom.runtime.extension import Extension, Run
from starloom.runtime.library_threads import limits


class RealRun(Extension):
    """It comes after whatever opens devices."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def configure(self, run: Run) -> None:
        options, setup = run.options, run.setup
        warn_if_bound(options.cpus)
        limits.acquire(run)
        run.on_stop.callback(limits.release, run)
        setup.serial_queue = options.scheduler == "auto"
        limits.apply()  # here, where the program's own limits can be read
        setup.limit_threads = limits.apply
        # Ranks that repeat a call must get the same bits.
        setup.lends_cores &= run.resources.ranks == 1
        setup.lends_cores &= sys.platform == "linux"  # a loan is judged by its threads' clocks
        if run.cpus > 1:
            setup.cores = group_cores(affinity())
        hardware = [Hardware("cpu", cpu_hardware()) if run.cpus else None]
        for device, described in zip(run.devices, setup.devices, strict=True):
            own = Hardware(device.kind, device_hardware(device))
            hardware += [] if own in hardware else [own]
            described.hardware = hardware.index(own)
        run.costs = costs = LearnedCosts(
            hardware, self._store, options.calibrate or "auto", options.objective
        )
        costs.serial_cpus = run.cpus if setup.serial_queue else 0
        setup.describe = _limiting(costs.describe)
        if options.objective != "time":
            names = [cpu_hardware(), *map(device_hardware, run.devices)]
            setup.idle_watts = sum(costs.rate(name, "idle_watts") or 0.0 for name in names)
            if not setup.idle_watts:
                warnings.warn(
                    f"objective={options.objective!r} has no energy measurements to go by yet, so "
                    "this run is scheduled for time. Call rt.calibrate_energy() once for each "
                    "implementation; `starloom info` shows the meters.",
                    stacklevel=6,
                )


def _limiting(describe: Callable[..., int]) -> Callable[..., int]:
    """A new kind of task may call a library that came with no import, as through ctypes."""

    def limit_and_describe(*arguments: object) -> int:
        limits.apply()
        return describe(*arguments)

    return limit_and_describe
