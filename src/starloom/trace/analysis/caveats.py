"""What a reader should know before trusting an explanation."""

from collections.abc import Iterator

import numpy as np

from starloom.trace import disk
from starloom.trace.analysis.causes import KINDS, largest_first
from starloom.trace.analysis.evidence import OWN_WORK
from starloom.trace.analysis.findings.base import NOTABLE
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.profiled import ProfiledTime
from starloom.trace.analysis.spans import Spans
from starloom.trace.model import matching
from starloom.trace.text import counted, ns_text, short


def caveats(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    trace = run.trace
    yield from (note.message for note in trace.notes)
    if trace.metadata.simulated:
        yield "This run was simulated: its times are predictions."
    if analysis.why_no_order:
        yield analysis.why_no_order
    if run.streams:
        yield (
            "Each device counts as one worker. The trace holds no order between streams, so the "
            "critical path follows one stream and may be too short."
        )
        yield from _before_the_device(analysis)
    elif run.tool == "mpi":
        yield "The time between a rank's MPI calls counts as computing."
    elif run.profiled:
        yield "Each process counts as one worker, which computes while any of its threads does."
    elif not (analysis.order or run.has("ready")):
        yield "The trace does not say when tasks became ready, so why workers idled is unknown."
    elif not run.has("submitted"):
        yield "The trace holds no submission times, so a slow submitter can't be seen."

    if disk.traffic(trace):
        yield (
            "The system's page cache may have served some of the disk's bytes. Pages that a body "
            "or the program touches without our reading ahead count as its own time."
        )

    used = np.bincount(run.kind, minlength=len(run.kinds))
    if unused := [short(kind) for kind, count in zip(run.kinds, used, strict=True) if not count]:
        yield f"No task ran on {' or '.join(unused)} workers, so the work bound leaves them out."

    stopped = [
        f"{counted(count, 'task')} {outcome}"
        for outcome in ("failed", "skipped", "cancelled")
        if (count := int(matching(trace.tasks, "outcome", outcome).sum()))
    ]
    if stopped:
        yield f"The run did not do all its work: {', '.join(stopped)}."

    off_cpu = np.maximum(analysis.work - run.reals("cpu_s") * 1e9, 0)[run.kind_is("cpu")]
    share = float(np.nansum(off_cpu)) / max(float(analysis.work.sum()), 1)
    if share >= 0.25:
        yield (
            f"For {share:.0%} of what counts as computing, bodies were not on a CPU: "
            "they slept, waited for I/O, or shared their cores with other threads or programs."
        )


def _before_the_device(analysis: Analysis) -> Iterator[str]:
    """In a profile of one step, its loader comes before the makespan begins."""
    time, makespan = analysis.breakdown, analysis.run.makespan
    assert isinstance(time, ProfiledTime)
    host = time.evidence.host
    if not len(early := np.flatnonzero(host.start < 0)):
        return
    work = time.evidence.only(host.activities(early), *OWN_WORK)
    work &= Spans.of([host.start.min()], [0])
    for cause, spent in largest_first(dict(time.labels.totals(work.labels, work.lengths)))[:1]:
        if spent >= NOTABLE * makespan:
            yield (
                f"Before the first kernel or copy, the program spent {ns_text(spent)} "
                f"{KINDS[cause.kind][1]}, in {short(cause.name or '')}. That is not in the "
                "makespan. Profile several steps to see whether it recurs."
            )
