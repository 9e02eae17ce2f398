"""`sl.trace.explain` and its result."""

import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from starloom.trace.analysis.caveats import caveats
from starloom.trace.analysis.findings import Finding, diagnose
from starloom.trace.analysis.split import PARTS
from starloom.trace.analysis.statistics import task_statistics
from starloom.trace.analysis.study import Study
from starloom.trace.analysis.text import as_text
from starloom.trace.analysis.tracks import joules_of_run, read_tracks
from starloom.trace.analysis.wording import figure, lasting
from starloom.trace.loading import load
from starloom.trace.model import Trace
from starloom.trace.traffic import communication_matrix


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation:
    """Why a run took as long as it did. Print it, save it, or show it in a notebook."""

    verdict: str
    makespan_s: float
    critical_path_s: float | None  # `None` if the trace holds no dependencies
    work_bound_s: float
    lower_bound_s: float
    worker_time_s: dict[str, float]  # by part; it adds up to the makespan times the workers
    findings: list[Finding]  # the costliest first
    notes: list[str]
    critical_path: dict[str, Any] | None
    gflops: float | None
    joules: float | None
    gflop_per_joule: float | None
    tasks: list[dict[str, Any]]
    workers: list[dict[str, Any]]
    messages: list[dict[str, Any]]
    _study: Study = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """What `starloom explain --json` prints."""
        public = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "_study"}
        return {**public, "findings": [asdict(finding) for finding in self.findings]}

    def html(self) -> str:
        """The report: one page that needs no other file and no network."""
        from starloom.trace.report import render

        return render(self, self._study)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        from starloom.trace.report import framed

        return framed(self.html())


def explain(*source: Trace | str | os.PathLike[str]) -> Explanation:
    """Explain a loaded trace, or the files or folder of one run."""
    paths = [path for path in source if not isinstance(path, Trace)]
    if len(paths) < len(source) and len(source) > 1:
        raise TypeError("explain() takes one Trace, or paths")
    study = Study(source[0] if source and isinstance(source[0], Trace) else load(*paths))
    run, findings = study.run, diagnose(study)
    tracks = read_tracks(run, run.trace.tracks)
    joules = joules_of_run(run, tracks)
    gflop = float(np.nansum(run.reals("flops"))) / 1e9
    return Explanation(
        verdict=_verdict(study, findings),
        makespan_s=run.makespan / 1e9,
        critical_path_s=None if study.critical_path is None else study.critical_path / 1e9,
        work_bound_s=study.work_bound / 1e9,
        lower_bound_s=study.lower_bound / 1e9,
        worker_time_s={part: float(study.parts[part].sum()) / 1e9 for part in PARTS},
        findings=findings,
        notes=list(caveats(study)),
        critical_path=_path_summary(study),
        gflops=gflop / run.makespan * 1e9 if gflop and run.makespan else None,
        joules=joules,
        gflop_per_joule=gflop / joules if gflop and joules else None,
        tasks=task_statistics(study, tracks),
        workers=[
            {
                "name": worker.name,
                "rank": worker.rank,
                "device": worker.kind,
                "tasks": len(run.rows_of_worker[index]),
                "time_s": {part: float(study.parts[part][index]) / 1e9 for part in PARTS},
            }
            for index, worker in enumerate(run.workers)
        ],
        messages=communication_matrix(run.trace).to_pylist(),
        _study=study,
    )


def _path_summary(study: Study) -> dict[str, Any] | None:
    if not study.order:
        return None
    ranks = study.run.rank[study.path]
    return {
        "tasks": len(ranks),
        "ranks": np.unique(ranks).tolist(),
        "rank_crossings": int(np.count_nonzero(np.diff(ranks))),
    }


def _verdict(study: Study, findings: list[Finding]) -> str:
    makespan = study.run.makespan
    if findings:
        first = findings[0]
        if first.cost_s * 1e9 < 0.02 * makespan:
            return f"{first.title}, though that cost little of this run's {lasting(makespan)}."
        return (
            f"{first.title}. That cost about {lasting(first.cost_s * 1e9)} of {lasting(makespan)}."
        )
    if study.parts["unexplained"].mean() > 0.15 * makespan:
        return "This trace holds too little to say why workers were idle."
    excess = makespan / study.lower_bound - 1 if study.lower_bound else 0
    if excess > 0.25:
        largest = max((part for part in PARTS if part != "computing"), key=study.cost)
        return (
            f"No single cause stands out. The run took {figure(1 + excess)} times its lower bound. "
            f"Its largest loss, of about {lasting(study.cost(largest))}: {PARTS[largest]}."
        )
    return (
        f"Nothing stands out. The run is within {max(excess, 0.01):.0%} of its lower bound, "
        "so only faster tasks or more workers would shorten it much."
    )
