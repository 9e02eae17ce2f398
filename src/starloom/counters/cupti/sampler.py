"""Continuous sampling of a whole GPU, with the metric sets taking turns."""

import atexit
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from starloom.counters import events
from starloom.counters.cupti import structs
from starloom.counters.cupti.catalogue import MetricSet
from starloom.counters.cupti.gpu import Gpu
from starloom.counters.cupti.library import CuptiError
from starloom.counters.cupti.series import Series, Statistics, summarize
from starloom.counters.cupti.structs import CONSTANTS
from starloom.counters.errors import CounterError

_DECODE_S = 0.1
_KEPT_REPORTS = 3600
_HARDWARE_BUFFER_BYTES = 128 << 20
_SAMPLES_IN_IMAGE = 1024
_NO_TIME_TRIGGER = ("TU", "GA100")
_LONGEST_SAMPLE = 100  # periods; a longer one has no real start time


@dataclass(frozen=True)
class Report:
    """The GPU metrics of one period.

    Attributes:
        start_s: Its start on `time.monotonic`, and `end_s` its end.
        metrics: The statistics of each metric.
        overflows: How often the GPU's buffer filled up. Each metric's `coverage` shows what was
            lost.
    """

    start_s: float
    end_s: float
    metrics: dict[str, Statistics]
    overflows: int

    @property
    def values(self) -> dict[str, float | None]:
        """The total of an amount, and the mean of anything else."""
        return {n: s.mean if s.total is None else s.total for n, s in self.metrics.items()}


def _constant(name: str) -> int:
    return CONSTANTS[f"CUPTI_PM_SAMPLING_{name}"]


class Stream:
    """One set of metrics that the GPU itself samples, from when this is made."""

    def __init__(self, gpu: Gpu, metrics: MetricSet, sample_s: float) -> None:
        self._gpu, self.metrics, self._sample_s = gpu, metrics, sample_s
        self._running = self.overflowed = False
        by_cycles = gpu.catalogue.chip.startswith(_NO_TIME_TRIGGER)
        interval = max(1, round(sample_s * (gpu.clock_hz() if by_cycles else 1e9)))
        trigger = _constant(f"TRIGGER_MODE_GPU_{'SYSCLK' if by_cycles else 'TIME'}_INTERVAL")
        made = gpu.cupti.call("PmSamplingEnable", deviceIndex=gpu.ordinal).pPmSamplingObject
        self._call = gpu.cupti.calls_on("PmSampling", pPmSamplingObject=made)
        self._enabled = True
        try:
            self._call(
                "SetConfig",
                configSize=len(metrics.config),
                pConfig=metrics.config,
                hardwareBufferSize=_HARDWARE_BUFFER_BYTES,
                samplingInterval=interval,
                triggerMode=trigger,
                hwBufferAppendMode=_constant("HARDWARE_BUFFER_APPEND_MODE_KEEP_OLDEST"),
            )
            sized = self._call(
                "GetCounterDataSize",
                pMetricNames=metrics.pointers,
                numMetrics=len(metrics.names),
                maxSamples=_SAMPLES_IN_IMAGE,
            )
            self._image = structs.image(sized.counterDataSize)
            self._clear()
            self._call("Start")
            self._running = True
        except BaseException:
            self.close()
            raise

    def _clear(self) -> None:
        image = self._image
        self._call("CounterDataImageInitialize", counterDataSize=len(image), pCounterData=image)

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._call("Stop")

    def decode(self) -> tuple[NDArray[Any], bool]:
        """Rows of a sample's seconds and its values, and whether more are waiting."""
        image = {"pCounterDataImage": self._image, "counterDataImageSize": len(self._image)}
        try:
            decoded = self._call("DecodeData", **image)
            more = decoded.decodeStopReason == _constant("DECODE_STOP_REASON_COUNTER_DATA_FULL")
            self.overflowed |= bool(decoded.overflow)
        except CuptiError as error:
            if error.code != CONSTANTS["CUPTI_ERROR_OUT_OF_MEMORY"]:  # also means an overflow
                raise
            more, self.overflowed = False, True
        count = self._gpu.cupti.call("PmSamplingGetCounterDataInfo", **image).numCompletedSamples
        rows = []
        for index in range(count):
            times = self._call("CounterDataGetSampleInfo", **image, sampleIndex=index)
            seconds = (times.endTimestamp - times.startTimestamp) * 1e-9
            if 0 < seconds < _LONGEST_SAMPLE * self._sample_s:
                rows.append([seconds, *self.metrics.evaluate(self._image, index)])
        self._clear()
        return np.reshape(rows, (len(rows), 1 + len(self.metrics.names))), more and count > 0

    def close(self) -> None:
        with suppress(CounterError):
            self.stop()
        if self._enabled:
            self._enabled = False
            with suppress(CounterError):
                self._call("Disable")


class Sampler:
    """A context manager. `reports` has the latest periods, and `summary` the whole time.

    The GPU takes a sample every `sample_s`, the next set starts every `rotate_s`, and a report is
    made every `report_s`. `on_report` is called on the sampler's thread.
    """

    def __init__(
        self,
        names: str | Iterable[str],
        device: int = 0,
        sample_s: float = 0.001,
        rotate_s: float = 0.1,
        report_s: float = 1.0,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        if not all(1e-6 <= sample_s <= period < math.inf for period in (rotate_s, report_s)):
            raise ValueError(
                "the sample period must be at least 1 µs, and no longer than the rotation and "
                f"report periods, not {sample_s}, {rotate_s} and {report_s} s"
            )
        self.names, self._device, self._on_report = events.split(names), device, on_report
        self._sample_s, self._rotate_s, self._report_s = sample_s, rotate_s, report_s
        self.reports: deque[Report] = deque(maxlen=_KEPT_REPORTS)
        self.summary: Report | None = None
        self.missing: dict[str, CounterError] = {}
        self._gpu: Gpu | None = None
        self._stream: Stream | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        if self._gpu is not None:
            raise RuntimeError("a sampler is used once: make a new one")
        self._gpu = gpu = Gpu(self._device, sampling=True)
        atexit.register(self._close)
        try:
            self._full = {name: gpu.catalogue.resolve(name) for name in self.names}
            plan = gpu.catalogue.plan(self.names)
            self.sets = plan.sets
            about = gpu.catalogue.describe(self.names)
            self.units = {name: metric.unit for name, metric in zip(self.names, about, strict=True)}
            refused = plan.refused
            self.missing = {n: refused[f[0]] for n, f in self._full.items() if f[0] in refused}
            self._sets = gpu.prepare(plan.sets)
            gpu.synchronize()
            self._whole, self._period = _Totals(gpu, self._full), _Totals(gpu, self._full)
            if self._sets:
                with gpu.current():
                    self._stream = Stream(gpu, self._sets[0], self._sample_s)
                self._whole.start_s = self._period.start_s = time.monotonic()
                self._thread = threading.Thread(
                    target=self._run, args=(gpu,), name="starloom-sampler", daemon=True
                )
                self._thread.start()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._gpu is not None
        try:
            if error_type is None:
                self._gpu.synchronize()
        finally:
            self._close()
        self.summary = self.summary or self._whole.report(time.monotonic())
        if self._error and error_type is None:
            raise self._error

    def _close(self) -> None:
        atexit.unregister(self._close)
        if self._gpu is None or self._gpu.inherited:
            return
        self._stop.set()
        if self._thread and self._thread.is_alive():
            self._thread.join()  # Ctrl-C here leaves the rest to that thread
        else:
            self._release(self._gpu)

    def _release(self, gpu: Gpu) -> None:
        if self._stream:
            self._stream.close()
        gpu.close()

    def _run(self, gpu: Gpu) -> None:
        try:
            with gpu.current():
                self._collect(gpu)
        except BaseException as error:
            self._error = error
        finally:
            self._release(gpu)

    def _collect(self, gpu: Gpu) -> None:
        turn, stopping = 0, False
        rotate_s = self._rotate_s if len(self._sets) > 1 else math.inf
        rotate_at = time.monotonic() + rotate_s
        while not stopping:
            assert self._stream is not None
            stream, report_at = self._stream, self._period.start_s + self._report_s
            pause = min(_DECODE_S, min(rotate_at, report_at) - time.monotonic())
            stopping = self._stop.wait(max(pause, 0))
            now = time.monotonic()
            if stopping or now >= rotate_at:
                stream.stop()
            self._drain(stream, math.inf if stopping or now >= rotate_at else now + _DECODE_S)
            self._whole.overflows += stream.overflowed
            self._period.overflows += stream.overflowed
            if not stopping and (now >= rotate_at or stream.overflowed):  # a full buffer stays full
                stream.close()
                turn = (turn + 1) % len(self._sets)
                self._stream = Stream(gpu, self._sets[turn], self._sample_s)
                rotate_at = time.monotonic() + rotate_s
            if stopping:
                self.summary = self._whole.report(now)
            if stopping or now >= report_at:
                self.reports.append(self._period.report(now))
                self._period = _Totals(gpu, self._full, now)
                if self._on_report:
                    self._on_report(self.reports[-1])

    def _drain(self, stream: Stream, until_s: float) -> None:
        more = True
        while more:
            rows, more = stream.decode()
            for tally in (self._whole, self._period):
                for column, name in enumerate(stream.metrics.names, 1):
                    tally.series[name].add(rows[:, column], rows[:, 0])
            more = more and time.monotonic() < until_s  # the GPU may be faster than we are


class _Totals:
    def __init__(self, gpu: Gpu, full: dict[str, tuple[str, ...]], start_s: float = 0) -> None:
        self._full, self.start_s, self.overflows = full, start_s or time.monotonic(), 0
        is_amount = gpu.catalogue.is_amount
        self.series = {name: Series(is_amount(name)) for names in full.values() for name in names}

    def report(self, end_s: float) -> Report:
        metrics = {
            name: summarize([self.series[part] for part in parts], end_s - self.start_s)
            for name, parts in self._full.items()
        }
        return Report(self.start_s, end_s, metrics, self.overflows)
