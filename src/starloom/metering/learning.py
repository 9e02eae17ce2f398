"""Learns each kind of task's energy from an ordinary run."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from time import monotonic
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from starloom.devices.base import Device
from starloom.energy import Meter, Missing
from starloom.energy.attribution import Attribution
from starloom.energy.busy_times import MAX_KINDS
from starloom.energy.tracker import Tracker
from starloom.metering.metered_run import Kind, MeteredRun
from starloom.models import Footprint, Key, Summary

OWN_WORK = "(calibration)"
_WORST_MARGIN = 0.33  # of the estimate; a vaguer one is reported and not stored
_MAX_WEIGHT = 200
_LEAST_WINDOWS = 4
_SPOOLED = np.dtype([("task", "u8"), ("kind", "i4"), ("seconds", "f4")])


@dataclass(frozen=True)
class RunEnergy:
    """What the meters of a runtime's devices saw while it was open. `joules` is the total.

    Attributes:
        by_device: The split among tasks for each device, such as `"cpu"` or `"cuda:0"`.
        missing: What could not be measured, and why.
        integrated: Devices whose energy is integrated power.
    """

    by_device: dict[str, Attribution]
    missing: list[Missing]
    integrated: list[str]

    @property
    def joules(self) -> float | None:
        return sum(found.total_j for found in self.by_device.values()) or None


class DeviceLearner:
    """For the CPUs or one accelerator. Starts when it is made."""

    def __init__(self, run: MeteredRun, device: Device | None, meters: list[Meter]) -> None:
        self._run, self._device, self.label = run, device, run.label(device)
        self._lock = threading.Lock()  # guards the two below
        self._entries: dict[Kind, tuple[Key, Footprint] | None] = {}  # None: not to be stored
        self._spool: IO[bytes] | None = None  # a task's joules are known only when the run ends
        self._final: list[Attribution | None] = []
        self._closing = ExitStack()
        self.tracker = Tracker(meters, None if run.trace is None else self._show_power)
        self._closing.callback(self.tracker.stop)
        if run.trace is not None:
            import tempfile  # slow to import

            with suppress(OSError):
                self._spool = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def _show_power(self, time_s: float, watts: float) -> None:
        self._run.write_sample(f"power {self.label}", "W", round(time_s * 1e9), watts)

    def add(self, records: NDArray[Any], profiled: bool) -> None:
        counts = np.bincount(records["entry"])
        entries, which = np.flatnonzero(counts), (np.cumsum(counts > 0) - 1)[records["entry"]]
        kinds = [self._run.kind_of(int(entry)) for entry in entries]
        start, end = records["start"] * 1e-9, records["end"] * 1e-9
        self.tracker.add_tasks(kinds, which, start, end)
        with self._lock:
            for kind, entry in zip(kinds, entries, strict=True):
                if kind in self._entries or len(self._entries) < MAX_KINDS:
                    model = self._entries.setdefault(kind, self._run.entry(int(entry)))
                    if profiled or model != self._run.entry(int(entry)):  # or two of one name
                        self._entries[kind] = None
            if self._spool is not None:
                places = {kind: place for place, kind in enumerate(self._entries)}
                rows = np.empty(len(records), _SPOOLED)
                rows["task"], rows["seconds"] = records["id"], end - start
                rows["kind"] = np.array([places.get(kind, -1) for kind in kinds])[which]
                try:
                    self._spool.write(rows.tobytes())
                except OSError:  # a full disk costs the trace its joules, and nothing more
                    self._spool = None

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Work that is no task, and would otherwise pass for idle power."""
        start_s = monotonic()
        try:
            yield
        finally:
            span = np.array([start_s]), np.array([monotonic()])
            self.tracker.add_tasks([OWN_WORK], np.zeros(1, np.intp), *span)

    def attribution(self) -> Attribution | None:
        if self._final:
            return self._final[0]
        can_fit = self.tracker.windows >= _LEAST_WINDOWS
        return self.tracker.attribution(self._run.idle_watts(self._device) if can_fit else None)

    def close(self) -> None:
        with suppress(OSError), self._closing:
            self.tracker.stop()
            if self.tracker.windows < _LEAST_WINDOWS:
                return
            self._final = [found := self.attribution()]
            if found is not None:
                self._save(found)
                self._write_joules(found)

    def _save(self, found: Attribution) -> None:
        entries = []
        for kind, model in self._entries.items():
            task = found.tasks.get(kind)
            if model and task and task.joules and task.interval_j:
                margin = task.interval_j[1] - task.joules
                if margin <= _WORST_MARGIN * task.joules:
                    # The sharper an estimate, the more it counts against those of other runs.
                    sharpness = (_WORST_MARGIN * task.joules / margin) ** 2
                    count = int(min(sharpness, task.count, _MAX_WEIGHT))
                    summary = Summary(count, task.joules, count * (margin / 1.96) ** 2)
                    entries.append((*model, summary))
        self._run.save(entries, anew=False)
        idle_w, interval = found.idle_w, found.idle_interval_w
        if idle_w and interval and interval[1] <= 1.1 * idle_w:
            self._run.save_watts(self._device, "idle_watts", idle_w)

    def _write_joules(self, found: Attribution) -> None:
        if self._run.trace is not None:
            self._run.trace.note(f"energy {self.label}", _plain(found))
        if self._spool is None:
            return
        watts = np.full(len(self._entries) + 1, np.nan)
        for place, kind in enumerate(self._entries):
            if (task := found.tasks.get(kind)) and task.total_j and task.seconds:
                watts[place] = task.total_j / task.seconds
        self._spool.seek(0)
        while len(rows := np.frombuffer(self._spool.read(_SPOOLED.itemsize << 18), _SPOOLED)):
            joules = watts[rows["kind"]] * rows["seconds"]
            known = ~np.isnan(joules)
            self._run.write_metric("energy", "J", rows["task"][known], joules[known])


def _plain(found: Attribution) -> dict[str, Any]:
    def name(kind: Hashable) -> dict[str, Any]:
        return kind._asdict() if isinstance(kind, Kind) else {"task": str(kind)}

    return asdict(replace(found, tasks={}, shared=[])) | {
        "idle_j": found.idle_j,
        "tasks": [name(kind) | asdict(task) for kind, task in found.tasks.items()],
        "shared": [vars(group) | {"kinds": list(map(name, group.kinds))} for group in found.shared],
    }
