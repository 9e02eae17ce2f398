"""The rules that turn measurements into ranked findings."""

from dataclasses import replace

from starloom.trace.analysis.findings import data, pace, sharing, speed, structure
from starloom.trace.analysis.findings.base import Finding
from starloom.trace.analysis.study import Study

__all__ = ["Finding", "diagnose"]


def diagnose(study: Study) -> list[Finding]:
    """A cause is looked for before its symptoms, which get only the time that is left."""
    if not study.run.makespan:
        return []
    small = pace.small_tasks(study)
    thrash = data.eviction_thrash(study)
    slow_ranks = speed.straggling_rank(study)
    slow_workers = speed.straggling_worker(study, slow_ranks)
    misplaced = speed.slow_device(study)
    shared = sharing.shared_state(study)

    def taken(*causes: list[Finding]) -> float:
        return sum(finding.cost_s for found in causes for finding in found) * 1e9

    findings = [
        *small,
        *thrash,
        *slow_ranks,
        *slow_workers,
        *misplaced,
        *shared,
        *pace.gil(study, taken(small)),
        *pace.submitter(study, taken(small), taken(shared)),
        *pace.overhead(study, taken(small, thrash)),
        *data.transfer_bound(study, taken(thrash)),
        *structure.serial(study, taken(slow_ranks, slow_workers, misplaced, shared)),
        *structure.idle_workers(study, taken(small, slow_workers)),
        *speed.wrong_model(study),
    ]
    findings = [replace(finding, cost_s=float(finding.cost_s)) for finding in findings]
    return sorted(findings, key=lambda finding: -finding.cost_s)
