"""What a real and a simulated run share: turning each new kind of call into a profile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from starloom import _core
from starloom._core.setup import NO_LIMIT
from starloom.costs.calls import Call, Sizes
from starloom.devices.registry import number_of
from starloom.models import Estimate, Footprint, Key, Prediction, Summary

if TYPE_CHECKING:
    from starloom.tasks.definition import Implementation
    from starloom.tasks.signature import Outline
    from starloom.tasks.task import Task


class Hardware(NamedTuple):
    """Its index among a runtime's is the number that the extension knows it by."""

    kind: str
    name: str


class Entry(NamedTuple):
    """One implementation on one kind of hardware, for one footprint."""

    key: Key
    footprint: Footprint
    flops: float | None


@dataclass(eq=False, repr=False)
class Way:
    """A way to run a call, and what is known of it beforehand."""

    hardware: int
    implementation: int
    key: Key
    time: Estimate | None
    fixed: bool = False  # it is not to be measured
    least_s: float = 0.0
    stored: Summary | None = None
    joules: float | None = None  # above idle power
    serial: bool = False  # in a simulation, its calls take turns with the GIL


class Costs(ABC):
    """Guarded by the GIL. Two threads may describe the same call at once, which does no harm."""

    session: _core.Session  # set before the first task
    cpus = 1  # likewise
    most_profiles_of_a_name = math.inf  # further calls share one for each range of sizes

    def __init__(self, hardware: Sequence[Hardware | None], learns: bool) -> None:
        self.hardware = hardware  # None for CPUs that have no worker
        self.entries: dict[int, Entry] = {}
        self.ways: dict[int, dict[str, Any]] = {}  # what a trace says of each entry, for a replay
        self.knows_joules = True  # of every call so far
        self._worker_watts = math.inf
        self._learns = learns
        self._profiles: dict[Hashable, int] = {}
        self._families: dict[Hashable, int] = {}
        self._profiles_by_name: Counter[str] = Counter()

    def describe(
        self,
        task: Task[Any],
        outline: Outline,
        sizes: Sizes,
        kinds: int,
        pinned: int,
        by_size_only: bool,
        threads: int,
    ) -> int:
        """Called by the extension for a call unlike any before. Returns its profile's number.

        With 0 `threads`, the call may be lent idle cores.
        """
        call = Call(task, outline, sizes)
        footprint = call.footprint(by_size_only)
        crowded = self._profiles_by_name[task.name] >= self.most_profiles_of_a_name
        if crowded:
            footprint = Footprint.of_size(round(_rounded(footprint.size_bytes)))
        number = self._profile(call, footprint.on_cores(threads or 1), kinds, pinned, crowded)
        if not threads and self.cpus > 1:
            counts = self.core_counts(call, footprint)
            if (cores := max((n for n in counts if n <= self.cpus), default=1)) > 1:
                wide = self._profile(call, footprint.on_cores(cores), kinds, pinned, crowded)
                self.session.link_profiles(number, wide, cores)
        return number

    def _profile(
        self, call: Call, footprint: Footprint, kinds: int, pinned: int, crowded: bool
    ) -> int:
        ways = self.ways_to_run(call, footprint, kinds)
        if pinned >= 0:
            ways = [way for way in ways if way.implementation == pinned]
        fixed_s = [way.time.mean if way.fixed and way.time else None for way in ways]
        identity = (
            footprint,
            pinned,
            *((way.key, way.implementation) for way in ways),
            *(_rounded(seconds) if crowded and seconds else seconds for seconds in fixed_s),
        )
        if identity not in self._profiles:
            self._profiles_by_name[call.task.name] += 1
            learns = self._learns and pinned < 0
            self._profiles[identity] = self.add_profile(
                ways, footprint, call.flops(), learns, kinds
            )
        return self._profiles[identity]

    def add_profile(
        self, ways: list[Way], footprint: Footprint, flops: float | None, learns: bool, kinds: int
    ) -> int:
        options = [self._option(way, footprint) for way in ways]
        size_bytes = min(footprint.size_bytes, NO_LIMIT)  # broadcast arrays can add up to more
        number, first = self.session.add_profile(size_bytes, learns, self._worker_watts, options)
        for entry, way in enumerate(ways, first):
            self.ways[entry] = {
                "profile": number,
                "kind": way.key.kind,
                "hardware": way.hardware,
                "allowed": bool(kinds >> number_of(way.key.kind) & 1),
                "seconds": way.time.mean if way.time else None,
                "arrays": footprint.arrays,
                "scalars": footprint.scalars,
                "terms": footprint.terms,
            }
            self.entries[entry] = Entry(way.key, footprint, flops)
        return number

    def describe_native(self, name: str, code: str, footprint: Footprint) -> int | None:
        """The profile for CPU work of the runtime's own, if such work has costs in this run."""
        return None

    def weigh_energy(self, objective: str, idle_watts_of_worker: float) -> None:
        """Choose implementations by joules too. To "edp", time is worth about twice as much."""
        self._worker_watts = max(idle_watts_of_worker * (2 if objective == "edp" else 1), 1e-9)

    def can_run_on_cpu(self, task_name: str) -> bool:
        """False if its cost there is not known and can't be learned."""
        return True

    def save(self, last: bool = True) -> None:  # noqa: B027
        """Store what has been learned, if anything."""

    @abstractmethod
    def predict(self, call: Call, kind: str) -> Prediction | None:
        """For the fastest implementation on that kind of device."""

    @abstractmethod
    def ways_to_run(self, call: Call, footprint: Footprint, kinds: int) -> list[Way]: ...

    @abstractmethod
    def core_counts(self, call: Call, footprint: Footprint) -> Iterator[int]:
        """On how many cores such calls have been measured."""

    def footprint_to_predict(self, call: Call) -> Footprint:
        threads = _core.options_of(call.task)[3]
        return call.footprint().on_cores(max(min(threads, self.cpus), 1))

    def placements(self, task: Task[Any], kinds: int) -> Iterator[tuple[int, int, Implementation]]:
        for number, hardware in enumerate(self.hardware):
            if hardware is not None and kinds >> number_of(hardware.kind) & 1:
                for index, implementation in enumerate(task.definition.implementations):
                    if implementation.kind == hardware.kind:
                        yield number, index, implementation

    def _option(self, way: Way, footprint: Footprint) -> tuple[float, ...]:
        """As native/python/calls/profiles.hpp wants it."""
        dtypes = frozenset(dtype for _, dtype in footprint.arrays)
        family = (way.key, dtypes, footprint.scalars)
        stored = way.stored or Summary(0, 0.0)
        return (
            way.hardware,
            way.implementation,
            self._families.setdefault(family, len(self._families)),
            way.fixed,
            way.time.mean if way.time else math.nan,
            way.least_s,
            math.nan if way.joules is None else way.joules,
            stored.count,
            stored.mean,
            stored.m2,
        )


def _rounded(amount: float) -> float:
    """To one of four steps in each doubling."""
    return amount and 2 ** (round(4 * math.log2(amount)) / 4)


def from_cost_function(call: Call, implementation: Implementation) -> Estimate | None:
    cost = implementation.cost
    return None if cost is None else Estimate(call.seconds(cost), 0.0, "cost function")
