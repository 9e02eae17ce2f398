"""Gives each instant of a profiled program's workers one cause, from the evidence in its trace.

A worker is a device or a process. Several things may be under way while it idles, so each kind of
evidence, the strongest first, claims what is still unclaimed. What none claims is unknown.
"""

import numpy as np

from starloom.trace.analysis.causes import KINDS, PARTS, WorkerTime
from starloom.trace.analysis.device_time import Devices
from starloom.trace.analysis.evidence import OWN_WORK, Evidence, Ledger
from starloom.trace.analysis.host import LONG_NS
from starloom.trace.analysis.run import Run
from starloom.trace.analysis.spans import Spans
from starloom.trace.analysis.stretches import Stretches


class ProfiledTime(WorkerTime):
    """`timelines` has each worker's whole makespan, labelled. `work` is each task's computing."""

    def __init__(self, run: Run) -> None:
        super().__init__(run, np.where(run.submission_is_known, run.submitted, run.start))
        self.part_names = _part_names(run)
        self.evidence = Evidence(run, self.labels)
        self.work = np.where(run.collective, 0, run.duration)
        self._has_operators = bool(self.evidence.host.is_operator.any())
        self.timelines: list[Stretches] = []
        for rank, members in run.workers_of_rank().items():
            devices = Devices(self.evidence, rank, members)
            for index in members:
                ledger = Ledger(self.whole, self.labels)
                (self._process if run.in_process[index] else devices.attribute)(index, ledger)
                ledger.claim_as("unknown", self.whole)
                self.timelines.append(timeline := ledger.timeline())
                for cause, time in self.labels.totals(timeline.labels, timeline.lengths):
                    self.parts[KINDS[cause.kind][0]][index] += time
                    if cause.kind != "computing":
                        self.idle[cause] += time

    def _process(self, index: int, ledger: Ledger) -> None:
        """A process computes while any of its threads does. The first is its main thread."""
        run, evidence, host = self.run, self.evidence, self.evidence.host
        threads = evidence.lanes(index)
        activities = [host.activities(rows) for rows in threads]
        main, everything = activities[0], np.concatenate(threads)
        life = Spans.of(np.sort(host.start[everything])[:1], np.sort(host.end[everything])[-1:])
        ledger.claim(evidence.only(main, "data_loader"))
        before, working = ledger.free, []
        for rows, doing in zip(threads, activities, strict=True):
            rows = rows[host.is_operator[rows]] if self._has_operators else rows
            # A tracer of MPI records only the calls, so the program computes between them.
            spans = life if run.tool == "mpi" else Spans.of(host.start[rows], host.end[rows])
            working.append(Stretches.of(spans - doing.spans, self.labels.one("computing")))
        ledger.claim(Stretches.joined(working))
        tasks = run.rows_of_worker[index]
        self.work[tasks] = (before - ledger.free).within(run.start[tasks], run.end[tasks]).round()

        calls = evidence.calls_of_worker[index]
        ledger.claim(evidence.communicating(calls, evidence.calls.start[calls]))
        ledger.claim(Stretches.outermost(*evidence.copies(index)))
        # What a thread does says more than that another waits for it.
        ledger.claim(
            Stretches.joined(evidence.only(a, *OWN_WORK, "allocation") for a in activities)
        )
        ledger.claim(evidence.only(main, "synchronisation", "copy", "sleep"))
        if self._has_operators:
            long = ledger.free.longer_than(LONG_NS)
            ledger.claim(main)
            ledger.claim(host.long_calls(threads[0]), long)
            ledger.claim_as("launch", life - long)
            ledger.claim_as("host", Spans.of(host.start[threads[0]], host.end[threads[0]]))
        else:
            ledger.claim(Stretches.joined(evidence.only(doing, "sleep") for doing in activities))
            ledger.claim(Stretches.joined(activities))
        if run.tool == "mpi" and life and (last := int(run.worker[run.end.argmax()])) != index:
            label = self.labels.one("late_rank", "the end of the run", last)
            ledger.claim(Stretches.of(Spans.of(life.ends, [run.makespan]), label))


def _part_names(run: Run) -> dict[str, str]:
    return {
        "computing": PARTS["computing"],
        "dependencies": "waiting for other workers",
        "transfers": "copies and communication",
        "submitter": "waiting for the host" if run.streams else "other work of the program",
        **({"overhead": "between kernels"} if run.streams else {}),
        "unexplained": PARTS["unexplained"],
    }
