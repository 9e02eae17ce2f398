"""Writes values for tasks, and curves, to a trace if there is one."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from starloom.trace.recording.writer import Writer

_numbers = itertools.count()  # energy and counters share a trace, and must not share a number


class Metrics:
    def __init__(self, trace: "Writer | None") -> None:
        self._trace = trace
        self._numbers: dict[str, int] = {}

    def write(self, name: str, unit: str, tasks: NDArray[Any], values: NDArray[Any]) -> None:
        if self._trace is None or not len(tasks):
            return
        from starloom.trace.recording.layout import RECORDS

        fresh = next(_numbers) if name not in self._numbers else -1
        if (number := self._numbers.setdefault(name, fresh)) == fresh:
            self._trace.metric(number, name, unit)
        records = np.zeros(len(tasks), RECORDS["metrics"][1])
        records["task"], records["metric"], records["value"] = tasks, number, values
        self._trace.write_records("metrics", records.view(np.uint8))

    def sample(self, name: str, unit: str, time_ns: int, value: float) -> None:
        if self._trace is not None:
            self._trace.track(name, unit, time_ns, float(value))
