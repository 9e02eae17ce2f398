"""Everything that is measured once and then used by the findings and the report."""

from functools import cached_property

import numpy as np

from starloom.trace.analysis.breakdown import Breakdown
from starloom.trace.analysis.causes import DETAILS, STALLING_PARTS, WorkerTime
from starloom.trace.analysis.gil import gil_inside_bodies
from starloom.trace.analysis.nodes import nodes_as_ranks
from starloom.trace.analysis.order import Order, find_order
from starloom.trace.analysis.profiled import ProfiledTime
from starloom.trace.analysis.run import Run
from starloom.trace.arrays import Ints, Reals
from starloom.trace.model import Trace


class Analysis:
    """Times are in nanoseconds."""

    def __init__(self, trace: Trace) -> None:
        self.run = run = Run(nodes_as_ranks(trace))
        self.gil_inside = gil_inside_bodies(run)
        profiled = ProfiledTime(run) if run.profiled else None
        self.work: Ints = profiled.work if profiled else run.duration - self.gil_inside
        order = find_order(run, self.work)
        self.order = order if isinstance(order, Order) else None
        self.why_no_order = order if isinstance(order, str) else None
        self.breakdown: WorkerTime = profiled or Breakdown(run, self.order, self.gil_inside)
        self.parts = self.breakdown.parts
        self.work_bound = min(self._weighted("computing"), float(run.makespan))
        self.path: Ints = self.order.path if self.order else np.zeros(0, np.int64)
        # Estimated times on a device may overlap, and then count once.
        chain = run.occupied(self.path).total - int((run.duration - self.work)[self.path].sum())
        self.critical_path = max(chain, 0) if self.order else None
        self.lower_bound = max(self.work_bound, self.critical_path or int(self.work.max()))

    def cost(self, part: str) -> float:
        """What a part of the workers' time, or a detail of one, means for the makespan.

        While nothing computes, workers that wait for dependencies really wait for what has stopped
        the others, so their time is charged to that.
        """
        whole, own = DETAILS.get(part, part), self._weighted(part)
        if whole not in STALLING_PARTS or not (alone := self._weighted(f"{whole} alone")) > 0:
            return own
        knock_on = self._weighted("dependencies") - self._weighted("serial")
        share = alone / sum(self._weighted(f"{other} alone") for other in STALLING_PARTS)
        return own + knock_on * share * own / self._weighted(whole)

    def _weighted(self, part: str) -> float:
        return max(float(self.weights @ self.parts[part]), 0.0)

    @cached_property
    def jobs_by_kind(self) -> tuple[Ints, Reals]:
        """How often each job ran on each kind of worker, and its mean time there or 0."""
        run, kinds = self.run, len(self.run.kinds)
        cells, shape = run.job * kinds + run.kind, (int(run.job.max()) + 1, kinds)
        counts = np.bincount(cells, minlength=shape[0] * kinds).reshape(shape)
        totals = np.bincount(cells, self.work, counts.size).reshape(shape)
        return counts, totals / np.maximum(counts, 1)

    @cached_property
    def weights(self) -> Reals:
        """Each worker's share of the machine's power: an idle GPU costs more than an idle core."""
        run, kinds = self.run, len(self.run.kinds)
        members = np.bincount(run.kind_of_worker)
        if kinds == 1 or run.profiled:
            return np.full(len(run.workers), 1 / len(run.workers))
        counts, means = self.jobs_by_kind
        engaged = self.parts["computing"] + self.parts["transfers"] + self.parts["gil"]
        # With no job in common, a kind matters as much as its most engaged worker was needed.
        power = np.array([engaged[run.kind_of_worker == kind].max() for kind in range(kinds)])
        main = int(power.argmax())
        for kind in range(kinds):
            common = (means[:, kind] > 0) & (means[:, main] > 0)
            if kind != main and common.any():
                there, here = counts[common].sum(axis=1) @ means[common][:, [main, kind]]
                power[kind] = power[main] / members[main] * members[kind] * there / here
        weights = (power / members)[run.kind_of_worker] + 1e-9
        return np.asarray(weights / weights.sum())
