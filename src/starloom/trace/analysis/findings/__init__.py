"""The rules that turn measurements into ranked findings."""

from dataclasses import replace

from starloom.trace.analysis.findings import data, dispatch, speed, structure
from starloom.trace.analysis.findings.base import Finding
from starloom.trace.analysis.measurements import Analysis

__all__ = ["Finding", "diagnose"]


def diagnose(analysis: Analysis) -> list[Finding]:
    """A cause is looked for before its symptoms, which get only the time that is left."""
    if not analysis.run.makespan:
        return []
    small = dispatch.small_tasks(analysis)
    thrash = data.eviction_thrash(analysis)
    slow_ranks = speed.straggling_rank(analysis)
    slow_workers = speed.straggling_worker(analysis, slow_ranks)
    misplaced = speed.slow_device(analysis)
    shared = structure.shared_state(analysis)

    def taken(*causes: list[Finding]) -> float:
        return sum(finding.cost_s for found in causes for finding in found) * 1e9

    findings = [
        *small,
        *thrash,
        *slow_ranks,
        *slow_workers,
        *misplaced,
        *shared,
        *dispatch.gil(analysis, taken(small)),
        *dispatch.submitter(analysis, taken(small), taken(shared)),
        *dispatch.overhead(analysis, taken(small, thrash)),
        *data.transfer_bound(analysis, taken(thrash)),
        *structure.serial(analysis, taken(slow_ranks, slow_workers, misplaced, shared)),
        *structure.idle_workers(analysis, taken(small, slow_workers)),
        *speed.wrong_model(analysis),
    ]
    findings = [replace(finding, cost_s=float(finding.cost_s)) for finding in findings]
    return sorted(findings, key=lambda finding: -finding.cost_s)
