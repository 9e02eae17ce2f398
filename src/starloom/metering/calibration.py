"""Energy from a batch of one task: Starloom's own, or the user's."""

import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from starloom.costs.base import Hardware
from starloom.costs.calls import Call
from starloom.energy import barriers, meters_of
from starloom.energy.tracker import Tracker
from starloom.energy.updates import Update
from starloom.energy.window import TRUSTED_PERIODS
from starloom.metering.batches import Batch
from starloom.metering.extension import Metering
from starloom.models import Summary, cpu_hardware, device_hardware
from starloom.runtime.extension import Run
from starloom.runtime.local import LocalOperations
from starloom.signals import interruptible, shielded_contextmanager
from starloom.tasks.task import Task

_LEAST_S = 1.0
_SETTLE_S = 0.2  # power falls slowly after work
_NO_MORE_THAN_IDLE = "the batch used no more than idle power; was something else running before it?"


@dataclass
class Calibration:
    """What `calibrate_energy` or `credit_energy` found. What was not measured is None.

    Attributes:
        task: What was credited, with `implementation` and `device`.
        count: The number of calls.
        joules: The energy of one, above idle.
        seconds: The length of the batch.
        total_j: What the meter saw: `count * joules + idle_j + restoring_j`.
        idle_w: The idle power, whose energy is `idle_j`.
        restoring_j: The energy of resetting the written arguments between runs.
        too_short: As for `sl.energy.Energy`, and so is `integrated`.
        stored: A batch is not stored if it was too short, had no meter or used no more than idle
            power.
        why: Which of those it was.
    """

    task: str
    implementation: str
    device: str
    count: int | None = None
    joules: float | None = None
    seconds: float | None = None
    total_j: float | None = None
    idle_w: float | None = None
    idle_j: float | None = None
    restoring_j: float = 0.0
    too_short: bool = False
    integrated: bool = False
    stored: bool = False
    why: str | None = None


class Request(NamedTuple):
    """A call's arguments, and the user's choice of where and how it runs."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    on: str
    device: int
    implementation: str | None


class _StandsStill(Exception):
    pass


class _Bench:
    """Measures spans that start and end at the meter's own updates, so none is cut in two."""

    def __init__(self, run: Run, method: str, task: Task[Any], request: Request) -> None:
        if run.session.closed:
            raise RuntimeError(f"{method}() needs a runtime that is still open")
        self._metering = Metering.of(run)
        self.metered = metered = self._metering.run
        interruptible(LocalOperations(run).drain)()

        args, kwargs, on, ordinal, _ = request
        call = Call.of(task, args, dict(kwargs))
        places = {metered.label(d): d for d in (*[None] * bool(metered.cpus), *metered.devices)}
        label = "cpu" if (on, ordinal) == ("cpu", 0) else f"{on}:{ordinal}"
        if label not in places:
            raise ValueError(f"this runtime has no device {label!r}, only {', '.join(places)}")
        self.device, self.number = places[label], _implementation(task, request)
        hardware = Hardware(on, device_hardware(self.device) if self.device else cpu_hardware())
        key = metered.costs.key_of(call, task.definition.implementations[self.number], hardware)
        self._entry = key, call.footprint()
        self.result = Calibration(key.task, key.implementation, label)

    @shielded_contextmanager
    def tracking(self) -> Iterator[bool]:
        """Gives whether there is a meter. If it stands still, the block ends with a `why`."""
        meters, missing = meters_of(self.device)
        if not meters:
            self.result.why = "\n".join(map(str, missing))
            yield False
            return
        self._tracker = Tracker(meters)
        try:
            self.trusted_s = TRUSTED_PERIODS * self._tracker.period_s
            yield True
        except _StandsStill as error:
            self.result.why = str(error)
        finally:
            self._tracker.stop()

    @shielded_contextmanager
    def working(self) -> Iterator[None]:
        learner = self._metering.learner_of(self.device)
        with learner.own_work() if learner else nullcontext():
            yield

    def edge(self) -> Update:
        if (update := self._tracker.next_update()) is None:
            raise _StandsStill(self._tracker.failure or "the meter does not advance")
        return update

    def since(self, start: Update) -> tuple[float, float]:
        """Seconds and joules."""
        end = self.edge()
        return end.time_s - start.time_s, end.joules - start.joules

    @interruptible
    def measure_idle(self) -> None:
        time.sleep(_SETTLE_S)
        start = self.edge()
        time.sleep(max(_LEAST_S, self.trusted_s) / 2)
        seconds, joules = self.since(start)
        self.idle_w = joules / seconds

    def divide(self, start: Update, count: int) -> float:
        """Share the energy since `start` among the tasks, and store it. Returns the work's time."""
        result, trusted_s, worked_s = self.result, self.trusted_s, time.monotonic() - start.time_s
        result.seconds, result.total_j = self.since(start)
        result.idle_w, result.idle_j = self.idle_w, self.idle_w * result.seconds
        result.too_short, result.integrated = worked_s < trusted_s, self._tracker.integrated
        above_idle_j = result.total_j - result.idle_j - result.restoring_j
        result.joules = above_idle_j / count if above_idle_j > 0 else None
        if result.joules is None:
            result.why = _NO_MORE_THAN_IDLE
        elif result.too_short:
            result.why = f"the batch took {worked_s:.3g} s, and the meter needs {trusted_s:.3g} s"
        elif self.metered.frozen:
            result.why = "the runtime has calibrate='freeze'"
        else:
            self.metered.save([(*self._entry, Summary(count, result.joules))], anew=True)
            self.metered.save_watts(self.device, "idle_watts", self.idle_w)
            result.stored = True
        return worked_s


def calibrate(run: Run, task: Task[Any], request: Request, seconds: float | None) -> Calibration:
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be positive, not {seconds!r}")
    bench = _Bench(run, "calibrate_energy", task, request)
    batch = Batch(task, bench.number, bench.device, request.args, request.kwargs, run)
    result = bench.result
    with bench.tracking() as has_meter:
        if not has_meter:
            return result
        seconds = seconds or max(_LEAST_S, bench.trusted_s)
        with bench.working():
            batch.run(0.0)  # compiles kernels, and raises the body's exception early
        bench.measure_idle()
        restoring_j = 0.0
        if batch.restores:
            start = bench.edge()
            with bench.working():
                restored = batch.run(seconds / 2, only_restore=True)
            span_s, joules = bench.since(start)
            restoring_j = max(joules - bench.idle_w * span_s, 0.0) / restored
        start = bench.edge()
        with bench.working():
            result.count = batch.run(seconds)
        result.restoring_j = restoring_j * result.count
        worked_s = bench.divide(start, result.count)
        if result.stored and result.total_j and result.idle_j and batch.fills_the_device:
            busy_w = bench.idle_w + (result.total_j - result.idle_j) / worked_s
            bench.metered.save_watts(bench.device, "busy_watts", busy_w)
    return result


@shielded_contextmanager
def credit(run: Run, task: Task[Any], request: Request, count: int | None) -> Iterator[Calibration]:
    bench = _Bench(run, "credit_energy", task, request)
    result, start = bench.result, None
    result.count = None if count is None else _checked(count)
    with bench.tracking() as has_meter:
        try:
            if has_meter:
                barriers.synchronize()
                bench.measure_idle()
                start = bench.edge()
        except _StandsStill as error:  # the user's batch runs all the same
            result.why = str(error)
        with bench.working():
            yield result
            interruptible(LocalOperations(run).drain)()
            barriers.synchronize()
        count = _checked(result.count)
        if start is not None:
            bench.divide(start, count)


def _implementation(task: Task[Any], request: Request) -> int:
    """The chosen one's number among the task's."""
    name, on, bodies = task.name, request.on, task.definition.implementations
    labels = {number: body.label for number, body in enumerate(bodies) if body.kind == on}
    if not labels:
        raise ValueError(f"{name}() has no implementation on {on!r}")
    chosen = [number for number, label in labels.items() if request.implementation in (None, label)]
    if len(chosen) != 1:
        choices = ", ".join(map(repr, labels.values()))
        raise ValueError(f"name one implementation= of {name}() on {on!r}: {choices}")
    return chosen[0]


def _checked(count: int | None) -> int:
    if count is None or operator.index(count) < 1:
        raise ValueError(f"count must be the number of tasks in the batch, not {count!r}")
    return int(count)
