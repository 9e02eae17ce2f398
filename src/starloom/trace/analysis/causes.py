"""The parts of a worker's time, and the causes into which its idle time divides."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.arrays import Array, Flags, Ints, Reals, number_keys

PARTS = {
    "computing": "computing",
    "dependencies": "waiting for dependencies",
    "transfers": "waiting for transfers",
    "submitter": "waiting for the submitter",
    "gil": "waiting for the GIL",
    "overhead": "runtime overhead",
    "placement": "ready tasks were for others",
    "unexplained": "unknown",
}
# Shares of a part, which choose between findings.
DETAILS = {
    "held_back": "submitter",
    "program_waits": "submitter",
    "serial": "dependencies",  # while some task was computing
    "messages": "transfers",
    "disk": "transfers",
    "gil_of_program": "gil",
}
# The parts that can stall the whole run. "<part> alone" is the share in which nothing computed.
STALLING_PARTS = ("transfers", "submitter", "overhead")

# Each kind of cause, with its part and its words.
KINDS = {
    "computing": ("computing", "computing"),
    "other_tasks": ("dependencies", "waiting for other tasks"),
    "late_rank": ("dependencies", "waiting for another rank"),
    "other_device": ("dependencies", "waiting for another device"),
    "blocked": ("dependencies", "waiting for another thread or process"),
    "copy": ("transfers", "copying"),
    "disk": ("transfers", "waiting for the disk"),
    "network": ("transfers", "moving data between ranks"),
    "communication": ("transfers", "waiting for a rank or moving data"),
    "data_loader": ("submitter", "loading data"),
    "synchronisation": ("submitter", "the program waited for results"),
    "allocation": ("submitter", "allocating memory"),
    "driver": ("submitter", "slow calls to the driver"),
    "compilation": ("submitter", "compiling"),
    "io": ("submitter", "reading or writing files"),
    "garbage_collection": ("submitter", "collecting garbage"),
    "sleep": ("submitter", "sleeping"),
    "launch": ("submitter", "preparing the next call"),
    "host": ("submitter", "other work of the program"),
    "window": ("submitter", "too many tasks were pending"),
    "gil": ("gil", PARTS["gil"]),
    "overhead": ("overhead", "starting what was ready"),
    "placement": ("placement", PARTS["placement"]),
    "unknown": ("unexplained", "unknown"),
}
_MOST_LISTED = 100


class Cause(NamedTuple):
    kind: str
    name: str | None = None  # of the span, copy or collective that is the evidence
    late: int | None = None  # the worker that others waited for


class Labels:
    """Numbers causes, so that arrays can hold them."""

    def __init__(self) -> None:
        self.causes: list[Cause] = []
        self._numbers: dict[Cause, int] = {}

    def one(self, kind: str, name: str | None = None, late: int | None = None) -> int:
        cause = Cause(kind, name, late)
        if self._numbers.setdefault(cause, len(self.causes)) == len(self.causes):
            self.causes.append(cause)
        return self._numbers[cause]

    def each(self, cause: Callable[..., Cause], *columns: Array) -> Ints:
        """A label for each row. `cause` is called once for each distinct one."""
        keys = number_keys(*columns)
        firsts = np.unique(keys, return_index=True)[1]
        rows = zip(*(column[firsts].tolist() for column in columns), strict=True)
        return np.array([self.one(*cause(*row)) for row in rows], np.int64)[keys]

    def are(self, labels: Ints, *kinds: str) -> Flags:
        return np.array([cause.kind in kinds for cause in self.causes], bool)[labels]

    def totals(self, labels: Ints, amounts: Array) -> Iterable[tuple[Cause, float]]:
        sums = np.bincount(labels, amounts)
        return ((self.causes[label], float(sums[label])) for label in np.flatnonzero(sums))


class WorkerTime:
    """`parts` has each worker's nanoseconds by part or detail, and `idle` all workers' by cause.

    `runnable` is when each task had all that it needed from other tasks and from the submitter.
    `waits_for_gil` is by rank.
    """

    def __init__(self, run: Run, runnable: Ints) -> None:
        self.run, self.runnable = run, runnable
        self.whole = Spans.of([0], [run.makespan])
        names = (*PARTS, *DETAILS, *(f"{part} alone" for part in STALLING_PARTS))
        self.parts: dict[str, Reals] = {name: np.zeros(len(run.workers)) for name in names}
        self.labels = Labels()
        self.idle = defaultdict[Cause, float](float)
        self.waits_for_gil: dict[int, Spans] = {}
        self.part_names = PARTS

    def listed(self) -> list[dict[str, Any]]:
        """The largest first. Those beyond the first hundred lose their names."""
        times = defaultdict[tuple[str, str | None, int | None], float](float)
        for at, (cause, time) in enumerate(largest_first(self.idle)):
            late = None if cause.late is None else self.run.workers[cause.late].rank
            named = (cause.name, late) if at < _MOST_LISTED else (None, None)
            times[cause.kind, *named] += time
        return [
            {
                "cause": kind,
                "part": KINDS[kind][0],
                "name": name,
                "late_rank": late,
                "time_s": t / 1e9,
            }
            for (kind, name, late), t in largest_first(times)
            if t >= 0.5
        ]


def largest_first(amounts: dict[Any, float]) -> list[tuple[Any, float]]:
    return sorted(amounts.items(), key=lambda item: -item[1])
