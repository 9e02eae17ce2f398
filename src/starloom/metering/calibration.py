"""Energy from a batch of one task: Starloom's own, or the user's."""

import math
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starloom.devices.base import Device
from starloom.energy import barriers, meters_of
from starloom.energy.tracker import Tracker
from starloom.energy.window import TRUSTED_PERIODS
from starloom.metering.batches import Batch
from starloom.metering.extension import Metering
from starloom.metering.metered_run import Variant
from starloom.models import Summary
from starloom.runtime.extension import Run
from starloom.runtime.local import LocalOperations
from starloom.signals import interruptible, shielded_contextmanager
from starloom.tasks.task import Task

_LEAST_S = 1.0
_SETTLE_S = 0.2  # power falls slowly after work


@dataclass
class Calibration:
    """`total_j` is `count * joules + idle_j + restoring_j`. What was not measured is None."""

    task: str
    implementation: str
    device: str
    count: int | None = None
    joules: float | None = None  # of one task, above idle
    seconds: float | None = None
    total_j: float | None = None
    idle_w: float | None = None
    idle_j: float | None = None
    restoring_j: float = 0.0  # of resetting the written arguments between runs
    too_short: bool = False
    integrated: bool = False
    stored: bool = False
    why: str | None = None  # if it was not stored


class _StandsStill(Exception):
    pass


class _Bench:
    """Measures spans that start and end at the meter's own updates, so none is cut in two."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.trusted_s = TRUSTED_PERIODS * tracker.period_s
        self.idle_w = 0.0

    def edge(self) -> tuple[float, float]:
        if (update := self.tracker.next_update()) is None:
            raise _StandsStill(self.tracker.failure or "the meter does not advance")
        return update.time_s, update.joules

    def since(self, start: tuple[float, float]) -> tuple[float, float]:
        """Seconds and joules."""
        end = self.edge()
        return end[0] - start[0], end[1] - start[1]

    @interruptible
    def measure_idle(self) -> None:
        time.sleep(_SETTLE_S)
        start = self.edge()
        time.sleep(max(_LEAST_S, self.trusted_s) / 2)
        seconds, joules = self.since(start)
        self.idle_w = joules / seconds


@shielded_contextmanager
def _bench(device: Device | None, result: Calibration) -> Iterator[_Bench | None]:
    meters, missing = meters_of(device)
    if not meters:
        result.why = "\n".join(map(str, missing))
        yield None
        return
    tracker = Tracker(meters)
    try:
        yield _Bench(tracker)
    except _StandsStill as error:
        result.why = str(error)
    finally:
        tracker.stop()


@shielded_contextmanager
def _working(metering: Metering, device: Device | None) -> Iterator[None]:
    with ExitStack() as stack:
        if learner := metering.learner_of(device):
            stack.enter_context(learner.own_work())
        yield


def calibrate(
    run: Run,
    task: Task[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    on: str,
    device: int,
    implementation: str | None,
    seconds: float | None,
) -> Calibration:
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be positive, not {seconds!r}")
    metering = _drained(run, "calibrate_energy")
    variant = metering.run.choose(task, args, kwargs, on, device, implementation)
    batch = Batch(task, variant, args, kwargs, run)
    result = _blank(metering, variant)
    with _bench(variant.device, result) as bench:
        if bench is None:
            return result
        seconds = seconds or max(_LEAST_S, bench.trusted_s)
        with _working(metering, variant.device):
            batch.run(0.0)  # compiles kernels, and raises the body's exception early
        bench.measure_idle()
        restoring_j = 0.0
        if batch.restores:
            start = bench.edge()
            with _working(metering, variant.device):
                restored = batch.run(seconds / 2, only_restore=True)
            span_s, joules = bench.since(start)
            restoring_j = max(joules - bench.idle_w * span_s, 0.0) / restored
        start = bench.edge()
        with _working(metering, variant.device):
            result.count = batch.run(seconds)
        worked_s = time.monotonic() - start[0]
        result.restoring_j = restoring_j * result.count
        _divide(metering, variant, bench, start, worked_s, result)
        if result.stored and result.total_j and result.idle_j and batch.fills_the_device:
            busy_w = bench.idle_w + (result.total_j - result.idle_j) / worked_s
            metering.run.save_watts(variant.device, "busy_watts", busy_w)
    return result


@shielded_contextmanager
def credit(
    run: Run,
    task: Task[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    on: str,
    device: int,
    implementation: str | None,
    count: int | None,
) -> Iterator[Calibration]:
    metering = _drained(run, "credit_energy")
    variant = metering.run.choose(task, args, kwargs, on, device, implementation)
    result = _blank(metering, variant)
    result.count = count
    if count is not None:
        _check(count)
    with _bench(variant.device, result) as bench:
        start = None
        try:
            if bench is not None:
                barriers.synchronize()
                bench.measure_idle()
                start = bench.edge()
        except _StandsStill as error:  # the user's batch runs all the same
            result.why = str(error)
        with _working(metering, variant.device):
            yield result
            interruptible(LocalOperations(run).drain)()
            barriers.synchronize()
        _check(result.count)
        if bench is not None and start is not None:
            _divide(metering, variant, bench, start, time.monotonic() - start[0], result)


@interruptible
def _drained(run: Run, method: str) -> Metering:
    if run.session.closed:
        raise RuntimeError(f"{method}() needs a runtime that is still open")
    metering = Metering.of(run)
    LocalOperations(run).drain()
    return metering


def _blank(metering: Metering, variant: Variant) -> Calibration:
    key = variant.key
    return Calibration(key.task, key.implementation, metering.run.label(variant.device))


def _check(count: int | None) -> None:
    if count is None or operator.index(count) < 1:
        raise ValueError(f"count must be the number of tasks in the batch, not {count!r}")


def _divide(
    metering: Metering,
    variant: Variant,
    bench: _Bench,
    start: tuple[float, float],
    worked_s: float,
    result: Calibration,
) -> None:
    assert result.count is not None
    result.seconds, result.total_j = bench.since(start)
    result.idle_w, result.idle_j = bench.idle_w, bench.idle_w * result.seconds
    result.too_short, result.integrated = worked_s < bench.trusted_s, bench.tracker.integrated
    above_idle_j = result.total_j - result.idle_j - result.restoring_j
    result.joules = above_idle_j / result.count if above_idle_j > 0 else None
    if result.joules is None:
        result.why = "the batch used no more than idle power; was something else running before it?"
    elif result.too_short:
        result.why = f"the batch took {worked_s:.3g} s, and the meter needs {bench.trusted_s:.3g} s"
    elif metering.run.frozen:
        result.why = "the runtime has calibrate='freeze'"
    else:
        summary = Summary(int(result.count), result.joules)
        metering.run.save([(variant.key, variant.footprint, summary)], anew=True)
        metering.run.save_watts(variant.device, "idle_watts", bench.idle_w)
        result.stored = True
