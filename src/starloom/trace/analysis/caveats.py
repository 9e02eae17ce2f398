"""What a reader should know before trusting an explanation."""

from collections.abc import Iterator

import numpy as np

from starloom.trace import disk
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.model import matching
from starloom.trace.text import counted, short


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
