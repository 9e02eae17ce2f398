"""`sl.trace.explain` and its result."""

import os
from dataclasses import asdict, dataclass, fields
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from starloom.extras import naming_the_extra
from starloom.trace import disk
from starloom.trace.analysis.causes import KINDS, PARTS, largest_first
from starloom.trace.analysis.caveats import caveats
from starloom.trace.analysis.findings import Finding, diagnose
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.statistics import task_statistics
from starloom.trace.analysis.tracks import joules_of_run, read_tracks
from starloom.trace.loading import load
from starloom.trace.model import Trace
from starloom.trace.report.figures import Figures
from starloom.trace.report.terminal import as_text
from starloom.trace.text import figure, ns_text, short
from starloom.trace.traffic import communication_matrix


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation(Figures):
    """Why a run took as long as it did. Print it, save it, or show it in a notebook."""

    _analysis: Analysis

    def to_dict(self) -> dict[str, Any]:
        """What `starloom explain --json` prints."""
        public = {f.name: getattr(self, f.name) for f in fields(Figures)}
        return {**public, "findings": [asdict(finding) for finding in self.findings]}

    def html(self) -> str:
        """The report: one page that needs no other file and no network."""
        with naming_the_extra():
            from starloom.trace.report.page import render  # Jinja is slow to import

        return render(self, self._analysis)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self, self._analysis.breakdown.part_names)

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles and scripts out of the notebook."""
        return (
            '<iframe title="Starloom report" sandbox="allow-scripts" '
            f'srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'
        )


def explain(*source: Trace | str | os.PathLike[str]) -> Explanation:
    """Explain a loaded trace, or the files or folder of one run."""
    paths = [path for path in source if not isinstance(path, Trace)]
    if len(paths) < len(source) and len(source) > 1:
        raise TypeError("explain() takes one Trace, or paths")
    analysis = Analysis(source[0] if source and isinstance(source[0], Trace) else load(*paths))
    run, findings = analysis.run, diagnose(analysis)
    tracks = read_tracks(run, run.trace.tracks)
    joules = joules_of_run(run, tracks)
    gflop = float(np.nansum(run.reals("flops"))) / 1e9
    return Explanation(
        verdict=_verdict(analysis, findings),
        makespan_s=run.makespan / 1e9,
        critical_path_s=None if analysis.critical_path is None else analysis.critical_path / 1e9,
        work_bound_s=analysis.work_bound / 1e9,
        lower_bound_s=analysis.lower_bound / 1e9,
        worker_time_s={part: float(analysis.parts[part].sum()) / 1e9 for part in PARTS},
        causes=analysis.breakdown.listed(),
        findings=findings,
        notes=list(caveats(analysis)),
        critical_path=_path_summary(analysis),
        gflops=gflop / run.makespan * 1e9 if gflop and run.makespan else None,
        joules=joules,
        gflop_per_joule=gflop / joules if gflop and joules else None,
        disk=disk.traffic(run.trace),
        tasks=task_statistics(analysis, tracks),
        workers=[
            {
                "name": worker.name,
                "rank": worker.rank,
                "device": worker.kind,
                "tasks": len(run.rows_of_worker[index]),
                "time_s": {part: float(analysis.parts[part][index]) / 1e9 for part in PARTS},
            }
            for index, worker in enumerate(run.workers)
        ],
        messages=communication_matrix(run.trace).to_pylist(),
        _analysis=analysis,
    )


def _path_summary(analysis: Analysis) -> dict[str, Any] | None:
    if not analysis.order:
        return None
    ranks = analysis.run.rank[analysis.path]
    return {
        "tasks": len(ranks),
        "ranks": np.unique(ranks).tolist(),
        "rank_crossings": int(np.count_nonzero(np.diff(ranks))),
    }


def _largest_loss(analysis: Analysis) -> str:
    if not analysis.run.profiled:
        largest = max((part for part in PARTS if part != "computing"), key=analysis.cost)
        return f"of about {ns_text(analysis.cost(largest))}: {PARTS[largest]}"
    cause, time = largest_first(analysis.breakdown.idle)[0]
    where = f", in {short(cause.name)}" if cause.name else ""
    return f"of about {ns_text(time / len(analysis.run.workers))}: {KINDS[cause.kind][1]}{where}"


def _verdict(analysis: Analysis, findings: list[Finding]) -> str:
    makespan = analysis.run.makespan
    unknown = analysis.cost("unexplained")
    doubt = f"The cause of {ns_text(unknown)} of {ns_text(makespan)} is unknown."
    if findings:
        first = findings[0]
        if first.cost_s * 1e9 < 0.02 * makespan:
            return f"{first.title}, though that cost little of this run's {ns_text(makespan)}."
        verdict = (
            f"{first.title}. That cost about {ns_text(first.cost_s * 1e9)} of {ns_text(makespan)}."
        )
        return (
            f"{doubt} Of the known causes: {verdict}" if unknown > first.cost_s * 1e9 else verdict
        )
    if unknown > 0.15 * makespan:
        return f"This trace holds too little to say why workers were idle. {doubt}"
    excess = makespan / analysis.lower_bound - 1 if analysis.lower_bound else 0
    if excess > 0.25 or (analysis.run.profiled and not analysis.lower_bound and makespan):
        ratio = f" The run took {figure(1 + excess)} times its lower bound." if excess else ""
        return f"No single cause stands out.{ratio} Its largest loss, {_largest_loss(analysis)}."
    return (
        f"Nothing stands out. The run is within {max(excess, 0.01):.0%} of its lower bound, "
        "so only faster tasks or more workers would shorten it much."
    )
