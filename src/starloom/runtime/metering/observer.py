"""Follows a run with meters and counters, and answers the runtime's methods about them."""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from starloom.devices.base import Device
from starloom.energy.discovery import is_the_cpu, meters_of
from starloom.energy.meter import Missing
from starloom.runtime.metering.host import Host
from starloom.runtime.metering.learning import DeviceLearner, RunEnergy
from starloom.runtime.observers import Observed, Observer
from starloom.runtime.options import Options
from starloom.signals import Condition
from starloom.trace.recording import layout

if TYPE_CHECKING:
    from starloom.runtime.metering.counts import RunCounts, TaskCounts

_PUMP_PATIENCE_S = 2.0


class Metering(Observer):
    host: Host

    def __init__(
        self, options: Options, shares_cpus: bool = False, shares_devices: bool = False
    ) -> None:
        self._options = options
        self._shares_cpus, self._shares_devices = shares_cpus, shares_devices  # with other ranks
        self._counts: TaskCounts | None = None
        self._learners: dict[Device | None, DeviceLearner] = {}
        self._missing: list[Missing] = []
        self._profiled: set[Device] = set()
        self._closing = ExitStack()
        self._fed = Condition()  # guards the two below
        self._feeds, self._open = 0, False

    def stand_by(self, run: Observed) -> None:
        self.host = Host(run, frozen=self._options.calibrate == "freeze")
        self._missing = [item for d in self._metered() for item in meters_of(d).missing]

    def start(self, run: Observed) -> None:
        self.host = Host(run, frozen=self._options.calibrate == "freeze")
        if self._options.counters:
            self._start_counts(run)
        for device in self._metered():
            self._start_learner(device)
        self._open = True

    def _metered(self) -> list[Device | None]:
        return [None, *(device for device in self.host.devices if not is_the_cpu(device))]

    def _start_counts(self, run: Observed) -> None:
        from starloom.runtime.metering.counts import TaskCounts

        self._counts = counts = TaskCounts(self.host, run.session, self._options.counters)
        self._closing.callback(counts.close)
        for device, described in zip(run.devices, run.setup.devices, strict=True):
            if described.worker is not None and counts.profiles(device):
                described.worker.wrap_launches(counts.around_launch)
                self._profiled.add(device)

    def _start_learner(self, device: Device | None) -> None:
        meters, missing = meters_of(device)
        if meters and (self._shares_cpus if device is None else self._shares_devices):
            why = "other ranks use it too, and its meter can't tell them apart"
            remedy = "Run one rank on each machine, or use `starloom energy -- mpiexec ...`"
            meters, missing = [], [Missing(self.host.label(device), why, remedy)]
        self._missing += [item for item in missing if not meters or item.cause != "absent"]
        if meters:
            self._learners[device] = DeviceLearner(self.host, device, meters)
            self._closing.callback(self._learners[device].close)

    def learner_of(self, device: Device | None) -> DeviceLearner | None:
        return self._learners.get(None if device is None or is_the_cpu(device) else device)

    def tasks_finished(self, tasks: NDArray[Any]) -> None:
        if self._counts:
            self._counts.collect()
        if self._learners and len(tasks):
            ran = (tasks["outcome"] <= layout.FAILED) & (tasks["entry"] > 0)
            workers, cpus = tasks["worker"], self.host.cpus
            for place, device in enumerate((None, *self.host.devices)):
                if learner := self.learner_of(device):
                    mine = ran & (workers == cpus + place - 1 if place else workers < cpus)
                    if mine.any():
                        learner.add(tasks if mine.all() else tasks[mine], device in self._profiled)
        with self._fed:
            self._feeds += 1
            self._fed.notify_all()

    def energy(self) -> RunEnergy:
        with self._fed:  # the batch that is on its way may be older than this call
            enough, deadline = self._feeds + 2, time.monotonic() + _PUMP_PATIENCE_S
            while self._feeds < enough and self._open and time.monotonic() < deadline:
                self._fed.wait(deadline - time.monotonic())
        report = RunEnergy({}, list(self._missing), [])
        for learner in self._learners.values():
            if found := learner.attribution():
                report.by_device[learner.label] = found
                report.integrated.extend([learner.label] * learner.tracker.integrated)
            else:
                why = learner.tracker.failure or "its meter did not advance"
                report.missing.append(Missing(learner.label, why, "Run again", "failed"))
        return report

    def counts(self) -> "RunCounts":
        if self._counts is None:
            raise RuntimeError("nothing was counted: use sl.Runtime(counters=[...])")
        if self._open:
            self._counts.collect()
        return self._counts.report()

    def close(self) -> None:
        with self._fed:
            self._open = False
            self._fed.notify_all()
        self._closing.close()
