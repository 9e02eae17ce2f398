"""GPU counters for stretches of work. Nothing is ever replayed."""

import atexit
import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from starloom.counters import events
from starloom.counters.cupti import structs
from starloom.counters.cupti.catalogue import MetricSet
from starloom.counters.cupti.gpu import Gpu
from starloom.counters.cupti.structs import CONSTANTS
from starloom.counters.errors import CounterError

_DEVICE_WIDE = CounterError(
    "the GPU counts it only for the whole device, so it can't be credited to a task",
    "Use sl.counters.Sampler",
    "absent",
)


class RangeProfiler:
    """Each range collects one set of the metrics. Ranges of one kind take the sets in turn.

    Without `device_wide`, metrics that would include other processes' work are left out.
    """

    def __init__(
        self, names: str | Iterable[str], device: int = 0, *, device_wide: bool = True
    ) -> None:
        self.names = events.split(names)
        self._lock = threading.Lock()  # held while a range is open
        self._enabled_for: MetricSet | None = None
        self._turns: dict[Hashable, int] = {}
        self._sums: dict[Hashable, dict[str, tuple[float, int]]] = {}
        self._closed = False
        self._gpu = Gpu(device, sampling=False)
        atexit.register(self.close)
        try:
            catalogue = self._gpu.catalogue
            self._full = {name: catalogue.resolve(name)[0] for name in self.names}
            wanted = self._full.values()
            left_out = [] if device_wide else list(filter(catalogue.is_device_wide, wanted))
            plan = catalogue.plan(full for full in wanted if full not in left_out)
            plan.refused.update(dict.fromkeys(left_out, _DEVICE_WIDE))
            self._sets = self._gpu.prepare(plan.sets)
            about = catalogue.describe(self._full.values())
            self.units = {name: metric.unit for name, metric in zip(self.names, about, strict=True)}
            if self._sets:  # so that a refusal comes now, and not in the middle of the work
                with self._gpu.current():
                    self._enable(self._sets[0])
        except BaseException:
            self.close()
            raise
        self.sets = [[n for n, full in self._full.items() if full in names] for names in plan.sets]
        self.missing = {n: plan.refused[f] for n, f in self._full.items() if f in plan.refused}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def range(self, kind: Hashable = "range") -> Iterator[dict[str, float | None]]:
        """Gives a dictionary, which gets this turn's metrics when the block ends."""
        if self._closed:
            raise CounterError("this profiler is closed")
        if not self._lock.acquire(blocking=False):
            raise CounterError("a range is already open on this GPU", "End it first", "busy")
        try:
            values: dict[str, float | None] = dict.fromkeys(self.names)
            if not self._sets:
                yield values
                return
            turn = self._turns.get(kind, 0)
            chosen = self._sets[turn % len(self._sets)]
            with self._collecting(chosen):
                yield values
            measured = dict(zip(chosen.names, chosen.evaluate(self._image, 0), strict=True))
            self._turns[kind] = turn + 1
            sums = self._sums.setdefault(kind, {})
            for name, full in self._full.items():
                if math.isfinite(value := measured.get(full, math.nan)):
                    total, count = sums.get(name, (0.0, 0))
                    values[name], sums[name] = value, (total + value, count + 1)
        finally:
            self._lock.release()

    def means(self, kind: Hashable = "range") -> dict[str, float | None]:
        """The mean over the ranges of a kind. None for a metric that has not had its turn."""
        sums = self._sums.get(kind, {})
        return {n: sums[n][0] / sums[n][1] if n in sums else None for n in self.names}

    @contextmanager
    def _collecting(self, chosen: MetricSet) -> Iterator[None]:
        gpu = self._gpu
        with ExitStack() as undo:  # after any fault, the next range starts from a new object
            undo.callback(self._disable)
            gpu.synchronize()
            with gpu.current():
                self._configure(chosen)
                self._call("Start")
                undo.callback(self._try, "Stop")
                self._call("PushRange", pRangeName=b"starloom")
                undo.callback(self._try, "PopRange")
            yield
            gpu.synchronize()
            undo.pop_all()
        try:
            with gpu.current():
                self._finish()
        except BaseException:
            self._disable()
            raise

    def _enable(self, chosen: MetricSet) -> None:
        if self._enabled_for is chosen:
            return
        self._disable()
        cupti = self._gpu.cupti
        made = cupti.call("RangeProfilerEnable", ctx=self._gpu.context).pRangeProfilerObject
        self._call = cupti.calls_on("RangeProfiler", pRangeProfilerObject=made)
        self._enabled_for = chosen
        sized = self._call(
            "GetCounterDataSize",
            pMetricNames=chosen.pointers,
            numMetrics=len(chosen.names),
            maxNumOfRanges=1,
            maxNumRangeTreeNodes=1,
        )
        self._image = structs.image(sized.counterDataSize)

    def _configure(self, chosen: MetricSet) -> None:
        self._enable(chosen)
        image = self._image
        self._call("CounterDataImageInitialize", counterDataSize=len(image), pCounterData=image)
        self._call(
            "SetConfig",
            configSize=len(chosen.config),
            pConfig=chosen.config,
            counterDataImageSize=len(image),
            pCounterDataImage=image,
            range=CONSTANTS["CUPTI_UserRange"],
            replayMode=CONSTANTS["CUPTI_UserReplay"],  # the one in which CUPTI reruns nothing
            maxRangesPerPass=1,
            numNestingLevels=1,
            minNestingLevel=1,
            passIndex=0,
            targetNestingLevel=1,
        )

    def _finish(self) -> None:
        try:
            self._call("PopRange")
        finally:
            stopped = self._call("Stop")
        if not stopped.isAllPassSubmitted:
            raise CounterError("CUPTI wants a second pass for a set that was planned for one")
        dropped = self._call("DecodeData").numOfRangeDropped
        info = self._gpu.cupti.call(
            "RangeProfilerGetCounterDataInfo",
            pCounterDataImage=self._image,
            counterDataImageSize=len(self._image),
        )
        if dropped or not info.numTotalRanges:
            raise CounterError("CUPTI dropped the range")

    def _try(self, function: str) -> None:
        """Calls a clean-up function and ignores its error, which would hide the first one."""
        if self._enabled_for is not None and not self._gpu.inherited:
            with suppress(CounterError), self._gpu.current():
                self._call(function)

    def _disable(self) -> None:
        self._try("Disable")
        self._enabled_for = None

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed = True
        self._disable()
        self._gpu.close()
