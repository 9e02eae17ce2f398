"""Follows a run with meters and counters, and answers the runtime's methods about them."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from starloom.devices.base import Device
from starloom.energy.discovery import meters_of
from starloom.energy.meter import Missing
from starloom.metering.learning import DeviceLearner, RunEnergy
from starloom.metering.metered_run import MeteredRun
from starloom.runtime.extension import Extension, Run
from starloom.runtime.records import Records
from starloom.signals import Condition
from starloom.trace.recording import layout

if TYPE_CHECKING:
    from starloom.metering.counts import RunCounts, TaskCounts

_RECORDS_PATIENCE_S = 2.0


class Metering(Extension):
    run: MeteredRun

    def __init__(self, counters: Iterable[str] = ()) -> None:
        self._counters = counters
        self._counts: TaskCounts | None = None
        self._learners: dict[Device | None, DeviceLearner] = {}
        self._missing: list[Missing] = []
        self._profiled: set[Device] = set()
        self._closing = ExitStack()
        self._fed = Condition()  # guards the two below
        self._feeds, self._open = 0, False

    @classmethod
    def of(cls, run: Run) -> "Metering":
        """The run's own or, if it needed none, one that follows nothing and says why."""
        if not run.runs_bodies:
            raise RuntimeError("a simulation measures nothing; its energy is in stats().joules")
        if (metering := run.find(cls)) is None:
            metering = cls()
            metering.run = MeteredRun(run)
            metering._missing = [item for d in metering._metered() for item in meters_of(d).missing]
        return metering

    def configure(self, run: Run) -> None:
        run.setup.records = True
        run.setup.lends_cores &= not self._counters  # a body's own threads would go uncounted
        run.on_close.callback(self._close)

    def start(self, run: Run) -> None:
        self.run = MeteredRun(run)
        if self._counters:
            self._start_counts(run)
        for device in self._metered():
            sharers = run.resources.ranks_on_device if device else run.resources.ranks_on_node
            self._start_learner(device, is_shared=sharers > 1)
        self._open = True

    def _metered(self) -> list[Device | None]:
        return [None, *(device for device in self.run.devices if not device.is_cpu)]

    def _start_counts(self, run: Run) -> None:
        from starloom.metering.counts import TaskCounts

        self._counts = counts = TaskCounts(self.run, run.session, self._counters)
        self._closing.callback(counts.close)
        for device, described in zip(run.devices, run.setup.devices, strict=True):
            if described.worker is not None and counts.profiles(device):
                described.worker.wrap_launches(counts.around_launch)
                self._profiled.add(device)

    def _start_learner(self, device: Device | None, is_shared: bool) -> None:
        meters, missing = meters_of(device)
        if meters and is_shared:
            why = "other ranks use it too, and its meter can't tell them apart"
            remedy = "Run one rank on each machine, or use `starloom energy -- mpiexec ...`"
            meters, missing = [], [Missing(self.run.label(device), why, remedy)]
        self._missing += [item for item in missing if not meters or item.cause != "absent"]
        if meters:
            self._learners[device] = DeviceLearner(self.run, device, meters)
            self._closing.callback(self._learners[device].close)

    def learner_of(self, device: Device | None) -> DeviceLearner | None:
        return self._learners.get(None if device is None or device.is_cpu else device)

    def record(self, records: Records) -> None:
        tasks = records.tasks
        if self._counts:
            self._counts.collect()
        if self._learners and len(tasks):
            ran = (tasks["outcome"] <= layout.FAILED) & (tasks["entry"] > 0)
            workers, cpus = tasks["worker"], self.run.cpus
            for place, device in enumerate((None, *self.run.devices)):
                if learner := self.learner_of(device):
                    mine = ran & (workers == cpus + place - 1 if place else workers < cpus)
                    if mine.any():
                        learner.add(tasks if mine.all() else tasks[mine], device in self._profiled)
        with self._fed:
            self._feeds += 1
            self._fed.notify_all()

    def energy(self) -> RunEnergy:
        with self._fed:  # the batch that is on its way may be older than this call
            enough, deadline = self._feeds + 2, time.monotonic() + _RECORDS_PATIENCE_S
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

    def _close(self) -> None:
        with self._fed:
            self._open = False
            self._fed.notify_all()
        self._closing.close()
