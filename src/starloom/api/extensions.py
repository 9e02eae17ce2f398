"""Chooses a runtime's extensions from its options. Each is imported only if it is needed."""

import sys
from collections.abc import Iterator, Sequence

from starloom.api.options import AllOptions
from starloom.data.budget import checked_folder
from starloom.metering import detection
from starloom.models import Store
from starloom.runtime.extension import Extension, Resources
from starloom.runtime.real_run import RealRun
from starloom.runtime.spilling import Spilling
from starloom.runtime.stalls import StallWatch


def extensions_for(
    options: AllOptions, resources: Resources, own: Sequence[Extension]
) -> Iterator[Extension]:
    """`own` are the user's, and then the one for other ranks, whose start can't be undone."""
    is_real, memory = options.simulate is None, None
    if options.simulate is not None:
        from starloom.simulation.extension import Simulation

        yield Simulation(options.simulate)
    else:
        store = Store()
        if resources.devices:
            from starloom.memory.extension import DeviceMemory

            yield (memory := DeviceMemory(options.devices, options.device_memory, store))
        yield RealRun(store)
    folder = None if options.spill_dir is None else checked_folder("spill_dir", options.spill_dir)
    yield Spilling(options.memory, folder, applies=is_real)
    if options.trace is not None:
        from starloom.tracing.recorder import TraceRecorder

        yield TraceRecorder(options.trace)
    if is_real and options.sample_log is not None:
        from starloom.tracing.sample_log import SampleLog

        yield SampleLog(options.sample_log)
    has_meters = is_real and options.measures_energy and detection.has_meters(resources.devices)
    if has_meters or (is_real and options.counters):
        from starloom.metering.extension import Metering

        yield Metering(options.counters)
    if options.progress and sys.stderr is not None and sys.stderr.isatty():
        from starloom.runtime.progress import ProgressBar

        yield ProgressBar()
    if is_real and options.stall_s is not None:
        yield StallWatch(options.stall_s)
    yield from own
    if is_real and options.check:  # last, so that it gets each call before any other router
        from starloom.checking.extension import Checker

        yield Checker(memory.fetch if memory else None)
