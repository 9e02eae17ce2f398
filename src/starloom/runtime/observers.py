"""Whatever follows a run as it goes, and the thread that feeds it the extension's records."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from starloom.devices.base import Device
from starloom.runtime import _core
from starloom.runtime.arguments.names import Name
from starloom.runtime.arguments.origins import package_of
from starloom.runtime.costs.base import Costs
from starloom.runtime.hooks import source_line
from starloom.runtime.periodic import Periodic
from starloom.runtime.setup import Setup

if TYPE_CHECKING:
    from starloom.trace.recording.writer import Writer

_PERIOD_S = 0.1
_KINDS = (
    *("regions", "overlaps", "accesses", "tasks", "waits", "transfers", "evictions", "requests"),
    "undeclared",
)
_RANDOM_PACKAGES = ("numpy", "random", "torch")


class Observed(NamedTuple):
    """An open runtime. Workers are numbered with the CPUs first, and then one for each device."""

    session: _core.Session
    setup: Setup
    devices: Sequence[Device]
    costs: Costs  # its `entries` explain a task record's `entry`
    trace: "Writer | None"


class Observer:
    def start(self, run: Observed) -> None:
        """Before the first task."""

    def tasks_finished(self, tasks: NDArray[np.void]) -> None:
        """Ten times a second on the pump's thread, and once more at the end. It may be empty."""

    def close(self) -> None:
        """After the last task, or if the runtime could not open. The trace is still open."""


class Pump:
    def __init__(self, run: Observed, observers: Sequence[Observer]) -> None:
        from starloom.trace.recording import layout  # a run with no pump need not wait for it

        self._task_record = layout.RECORDS["tasks"][1]
        self._run = run
        self._observers = observers
        self._declared: set[int] = set()
        self._periodic = Periodic("records", _PERIOD_S, self._pass_on)

    def stop(self) -> None:
        self._periodic.stop()
        self._pass_on()

    def _pass_on(self) -> None:
        (*buffers, uses), sites, regions = self._run.session.take_records()
        records = dict(zip(_KINDS, buffers, strict=True))
        trace = self._run.trace
        if trace is not None:
            self._declare_entries(trace)
            for number, code, instruction in sites:
                trace.site(number, source_line(code, instruction))
            for name, state, number in regions:
                trace.name_region(number, _region_name(name, state))
            for kind, data in records.items():
                trace.write_records(kind, data)
            for memory, time, nbytes in np.frombuffer(uses, "<i8").reshape(-1, 3).tolist():
                trace.memory_used(memory, time, nbytes)
        tasks = np.frombuffer(records["tasks"], self._task_record)
        for observer in self._observers:
            observer.tasks_finished(tasks)
        if trace is not None:
            trace.flush()

    def _declare_entries(self, trace: "Writer") -> None:
        entries = self._run.costs.entries
        if len(entries) == len(self._declared):
            return
        for number in sorted(set(entries) - self._declared):
            key, footprint, flops = entries[number]
            text = str(footprint)
            trace.entry(number, key.task, key.implementation, text, footprint.size_bytes, flops)
            trace.way(number, **self._run.costs.ways[number])
            self._declared.add(number)


def _region_name(name: Name, state: type) -> str:
    """`state` is the type of what keeps a generator's state."""
    is_random = any(package_of(base.__module__) in _RANDOM_PACKAGES for base in state.__mro__)
    if is_random and "iter" not in state.__name__:
        own = f"`{name.path}`" if name.role != "callable" else f"of the process, in `{name.path}`"
        return f"random generator {own}"
    return f"{name.role} `{name.path}`" if name.role != "body" else str(name)
