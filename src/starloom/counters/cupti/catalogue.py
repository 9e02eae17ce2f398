"""A chip's metrics: their names, and which fit one pass together. This needs no GPU."""

import ctypes
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from starloom.counters.cupti import library, structs
from starloom.counters.cupti.library import Call, CuptiError
from starloom.counters.cupti.structs import CONSTANTS
from starloom.counters.errors import CounterError, unknown

ROLLUPS = (".sum", ".avg", ".min", ".max")  # over a unit's instances, such as the SMs
_DEFAULTS = {
    "counter": ROLLUPS,
    "ratio": (".pct",),
    "throughput": (".avg.pct_of_peak_sustained_elapsed",),
}
# For versions that don't say: all that CUPTI 13.1 counts only for the whole device, on any chip.
_DEVICE_WIDE = re.compile(r"(\w+\.)*((pcie|nvl[rt]x|ctc|mcc)__\w+|(sys)?lts__\w+_realtime)")


class Metric(NamedTuple):
    name: str
    kind: str  # "counter", "ratio" or "throughput"
    unit: str
    description: str
    suffixes: list[str]


@dataclass
class Passes:
    sets: list[tuple[str, ...]]  # of full names; each set is collected in one pass
    refused: dict[str, CounterError]


def chips() -> list[str]:
    found = library.cupti().call("ProfilerHostGetSupportedChips")
    return structs.strings_at(found.ppChipNames, found.numChips)


class Catalogue:
    """The metrics of a chip such as "GH100", for ranges or for continuous `sampling`.

    `names` lists them. It works with no GPU, given CUPTI 13.1 or older.
    """

    def __init__(self, chip: str, sampling: bool = False, *, availability: Any = None) -> None:
        self._cupti = library.cupti()
        self.chip, self.sampling, self._availability = chip.upper(), sampling, availability
        if availability is None and self.chip not in chips():  # an image describes newer chips
            raise unknown("chip", chip, chips(), "starloom counters list --chip GH100")
        self._kinds: dict[str, str] = {}
        with self.host() as host:
            for kind in _DEFAULTS:
                found = host("GetBaseMetrics", metricType=_type_of(kind))
                names = structs.strings_at(found.ppMetricNames, found.numMetrics)
                self._kinds.update(dict.fromkeys(names, kind))

    @property
    def names(self) -> list[str]:
        return sorted(self._kinds)

    @contextmanager
    def host(self) -> Iterator[Call]:
        """Metrics can't be taken out of a host object, so each trial needs its own."""
        use = "PM_SAMPLING" if self.sampling else "RANGE_PROFILER"
        made = self._cupti.call(
            "ProfilerHostInitialize",
            profilerType=CONSTANTS[f"CUPTI_PROFILER_TYPE_{use}"],
            pChipName=self.chip.encode(),
            pCounterAvailabilityImage=self._availability,
        )
        host = self._cupti.calls_on("ProfilerHost", pHostObject=made.pHostObject)
        try:
            yield host
        finally:
            host("Deinitialize")

    def describe(self, names: Iterable[str] | None = None) -> list[Metric]:
        """Each metric's `name`, `kind`, `unit`, `description` and `suffixes`."""
        with self.host() as host:
            return [self._describe(host, name) for name in (self.names if names is None else names)]

    def _describe(self, host: Call, name: str) -> Metric:
        base = self._base_of(name)
        kind = self._kinds[base]
        found = host("GetSubMetrics", metricType=_type_of(kind), pMetricName=base.encode())
        suffixes = structs.strings_at(found.ppSubMetrics, found.numOfSubmetrics)
        full = name if name[len(base) :] in suffixes else base + _DEFAULTS[kind][0]
        try:
            about = host("GetMetricProperties", pMetricName=full.encode())
        except CuptiError:
            return Metric(base, kind, "", "", suffixes)
        unit, description = about.pDimUnit or b"", about.pDescription or b""
        return Metric(base, kind, unit.decode(), description.decode(), suffixes)

    def _base_of(self, name: str) -> str:
        base = name
        while base and base not in self._kinds:  # some base names have dots of their own
            base = base.rpartition(".")[0]
        if base:
            return base
        _, dot, suffix = name.partition("__")[2].partition(".")
        known = [f"{candidate}{dot}{suffix}" for candidate in self._kinds]
        what = f"{self.chip} {'sampling ' * self.sampling}metric"
        raise unknown(what, name, known, f"starloom counters list --chip {self.chip}")

    def resolve(self, name: str) -> tuple[str, ...]:
        """The full names. A bare counter gives its sum, then its mean, minimum and maximum."""
        (metric,) = self.describe([name])
        suffix = name[len(metric.name) :]
        if not suffix:
            return tuple(name + suffix for suffix in _DEFAULTS[metric.kind])
        if suffix not in metric.suffixes:
            known = [metric.name + suffix for suffix in metric.suffixes]
            raise unknown(f"{self.chip} metric", name, known, "starloom counters list --json")
        return (name,)

    def is_amount(self, full_name: str) -> bool:
        """Whether its values add up over time, as bytes do and a rate does not."""
        base = self._base_of(full_name)
        return self._kinds[base] == "counter" and full_name[len(base) :] in ROLLUPS

    def is_device_wide(self, full_name: str) -> bool:
        """Whether it counts all that the GPU does, other processes' work included."""
        if self._cupti.version < structs.SAYS_SCOPE:
            return bool(_DEVICE_WIDE.fullmatch(self._base_of(full_name)))
        with self.host() as host:
            about = host("GetMetricProperties", pMetricName=full_name.encode())
        return bool(about.metricCollectionScope != structs.CONTEXT_SCOPE)

    def passes(self, full_names: Iterable[str]) -> int:
        """The passes that these full names need together."""
        with self.host() as host:
            image = MetricSet(host, tuple(full_names)).config
        found = self._cupti.call(
            "ProfilerHostGetNumOfPasses", configImageSize=len(image), pConfigImage=image
        )
        return int(found.numOfPasses)

    def plan(self, names: Iterable[str]) -> Passes:
        """Put each metric into the first set that still fits one pass with it.

        The result has the `sets`, and the metrics that were `refused`.
        """
        plan = Passes([], {})
        for name in dict.fromkeys(full for asked in names for full in self.resolve(asked)):
            try:
                alone = self.passes([name])
            except CuptiError as error:
                plan.refused[name] = CounterError(f"CUPTI can't schedule it: {error.why}")
                continue
            if alone > 1:
                plan.refused[name] = CounterError(
                    f"it alone needs {alone} passes, and Starloom never runs work twice",
                    "Ask for the counters that it is made of, or use Nsight Compute",
                    "absent",
                )
                continue
            for index, members in enumerate(plan.sets):
                if self._fits((*members, name)):
                    plan.sets[index] = (*members, name)
                    break
            else:
                plan.sets.append((name,))
        return plan

    def _fits(self, full_names: tuple[str, ...]) -> bool:
        try:
            return self.passes(full_names) <= 1
        except CuptiError:
            return False


class MetricSet:
    """One pass's metrics, ready to configure the GPU and to evaluate what it counted."""

    def __init__(self, host: Call, names: tuple[str, ...]) -> None:
        self._host, self.names, self.pointers = host, names, structs.string_array(names)
        host("ConfigAddMetrics", ppMetricNames=self.pointers, numMetrics=len(names))
        self.config = structs.image(host("GetConfigImageSize").configImageSize)
        host("GetConfigImage", configImageSize=len(self.config), pConfigImage=self.config)

    def evaluate(self, image: Any, index: int) -> list[float]:
        values = (ctypes.c_double * len(self.names))()
        self._host(
            "EvaluateToGpuValues",
            pCounterDataImage=image,
            counterDataImageSize=len(image),
            rangeIndex=index,
            ppMetricNames=self.pointers,
            numMetrics=len(values),
            pMetricValues=values,
        )
        return list(values)


def _type_of(kind: str) -> int:
    return CONSTANTS[f"CUPTI_METRIC_TYPE_{kind.upper()}"]
