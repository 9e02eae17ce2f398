"""What a finding is, and the helpers that the rules share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from starloom.trace.analysis.run import Run
from starloom.trace.arrays import Flags, Ints
from starloom.trace.text import short

NOTABLE = 0.15  # of the makespan


@dataclass(frozen=True)
class Finding:
    """One reason why a run was slow."""

    kind: str
    title: str
    evidence: str
    remedy: str
    cost_s: float  # an estimate of how much it added to the makespan
    facts: Mapping[str, Any] = field(default_factory=dict)  # the figures behind `evidence`


def heaviest_names(run: Run, rows: Ints | Flags, weights: NDArray[Any]) -> tuple[list[str], str]:
    """The names with the most weight among these tasks, and a phrase with their source lines."""
    names = run.name[rows]
    totals = np.bincount(names, weights, len(run.names))
    top = [int(code) for code in np.argsort(-totals)[:3] if totals[code] >= 0.2 * totals.max() > 0]
    codes, sources = run.sources
    phrases = []
    for code in top:
        mine = names == code
        source = sources[np.bincount(codes[rows][mine], weights[mine]).argmax()]
        line = source.rpartition("/")[2]
        where = f" ({short(line)})" if line not in ("", run.names[code]) else ""
        phrases.append(short(run.names[code]) + where)
    return [run.names[code] for code in top], ", ".join(phrases) or "several tasks"
