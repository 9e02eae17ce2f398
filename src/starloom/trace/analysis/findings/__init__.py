"""The rules that turn measurements into ranked findings."""

from dataclasses import replace

from starloom.trace.analysis.findings import data, dispatch, speed, structure
from starloom.trace.analysis.findings.base import Finding
from starloom.trace.analysis.findings.profiled import ProfiledFindings
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.profiled import ProfiledTime

__all__ = ["Finding", "diagnose"]


def diagnose(analysis: Analysis) -> list[Finding]:
    if not analysis.run.makespan:
        return []
    time = analysis.breakdown
    findings = (
        ProfiledFindings(analysis, time) if isinstance(time, ProfiledTime) else _of_tasks(analysis)
    )
    found = [replace(finding, cost_s=float(finding.cost_s)) for finding in findings if finding]
    return sorted(found, key=lambda finding: -finding.cost_s)


def _of_tasks(analysis: Analysis) -> list[Finding | None]:
    """A cause is looked for before its symptoms, which get only the time that is left."""
    turns = dispatch.gil_contention(analysis)
    small = dispatch.small_tasks(analysis, turns.cost_s * 1e9 if turns else 0)
    first = dispatch.first_calls(analysis)
    thrash = data.eviction_thrash(analysis)
    slow_rank = speed.straggling_rank(analysis)
    slow_worker = speed.straggling_worker(analysis, slow_rank)
    misplaced = speed.slow_device(analysis)
    shared = structure.shared_state(analysis)

    def taken(*causes: Finding | None) -> float:
        return sum(cause.cost_s for cause in causes if cause) * 1e9

    return [
        small,
        first,
        thrash,
        data.spilling(analysis),
        slow_rank,
        slow_worker,
        misplaced,
        shared,
        turns or dispatch.gil(analysis, taken(small, first)),
        *dispatch.submitter(analysis, taken(small, turns), taken(shared, turns)),
        dispatch.overhead(analysis, taken(small, turns, thrash)),
        data.transfer_bound(analysis, taken(thrash)),
        structure.serial(analysis, taken(slow_rank, slow_worker, misplaced, shared, turns)),
        structure.idle_workers(analysis, taken(small, turns, slow_worker)),
        speed.wrong_model(analysis),
    ]
