"""What the threads of a profiled program were doing."""

import re

import numpy as np
import pyarrow as pa

from starloom.trace.analysis.causes import Cause, Labels
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.stretches import Stretches
from starloom.trace.arrays import Flags, Ints, number_keys, pick
from starloom.trace.model import known, matching, numbers, texts
from starloom.trace.span_names import FILLS, LAUNCHES, OPERATORS, activity

LONG_NS = 1_000_000  # a pause on the host that is more than the usual cost of a call
_WORTH_NAMING_NS = LONG_NS // 4
_STEP = r"ProfilerStep.*"  # it wraps everything, and so explains nothing
_DRIVER = r"(cuda|cu|hip|ze|ur)[A-Z]"
_BACK_END = r"(gloo|mpi|ucc|[nrx]?ccl):\w+.*"


class HostSpans:
    """The marks, and the tasks of CPU workers, which are the outermost of the same calls."""

    def __init__(self, run: Run, labels: Labels) -> None:
        self._labels = labels
        marks = known(run.trace.marks, "start", "end", "worker")
        calls = run.tasks.filter(run.in_process[run.worker])
        columns = ["rank", "worker", "name", "start", "end"]
        spans = pa.concat_tables(
            [
                marks.select([*columns, "category"]),
                calls.select([*columns, "implementation"]).rename_columns([*columns, "category"]),
            ]
        )
        self.rank, self.lane = numbers(spans["rank"]), numbers(spans["worker"])
        self.start, self.end = run.spans(spans)
        self.name, self.names = texts(spans, "name", "(unnamed)")
        titles = np.r_[texts(marks, "thread")[0], np.zeros(len(calls), np.int32)]
        self.thread = number_keys(self.rank, self.lane, np.where(self.lane < 0, titles, 0))
        self.is_operator = matching(spans, "category", "|".join(OPERATORS))
        self.is_launch = matching(spans, "category", LAUNCHES)
        self.is_memset = matching(spans, "category", FILLS)
        self._is_step = matching(spans, "name", _STEP)
        self._is_region = matching(spans, "category", "user_annotation") & ~self._is_step
        kinds = list(map(activity, self.names))
        # PyTorch's own call only queues a collective, if its back end has a span for the rest.
        if not (run.collective.any() or any(re.fullmatch(_BACK_END, n) for n in self.names)):
            kinds = [
                "communication" if name.startswith("c10d::") else kind
                for name, kind in zip(self.names, kinds, strict=True)
            ]
        self._kinds = kinds
        self._has_kind = np.array([kind is not None for kind in kinds], bool)[self.name]
        self.communicates = np.array([k == "communication" for k in kinds], bool)[self.name]

    def activities(self, rows: Ints) -> Stretches:
        """The spans whose names say what they are, such as a data loader's, with all in them."""
        rows = rows[self._has_kind[rows]]
        found = Stretches.outermost(self.start[rows], self.end[rows], self.name[rows])

        def cause(name: int) -> Cause:
            return Cause(self._kinds[name] or "host", self.names[name])

        return found.labelled(self._labels.each(cause, found.labels))

    def long_calls(self, rows: Ints) -> Stretches:
        """The narrowest span of some length at each instant, and the user's region around it."""
        lasts: Flags = self.end[rows] - self.start[rows] >= _WORTH_NAMING_NS
        rows = rows[lasts & ~self._is_step[rows]]
        calls, regions = (
            Stretches.innermost(self.start[some], self.end[some], self.name[some])
            for some in (rows, rows[self._is_region[rows]])
        )
        at = regions.starts.searchsorted(calls.starts, "right") - 1
        around = np.where(calls.starts < pick(regions.ends, at), pick(regions.labels, at), -1)

        def cause(name: int, region: int) -> Cause:
            where = "" if region in (-1, name) else f" in {self.names[region]}"
            kind = "driver" if re.match(_DRIVER, self.names[name]) else "host"
            return Cause(kind, self.names[name] + where)

        return calls.labelled(self._labels.each(cause, calls.labels, around))
