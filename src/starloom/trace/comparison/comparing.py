"""`sl.trace.compare` and its result."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from starloom.extras import naming_the_extra
from starloom.trace.comparison import noise, wording
from starloom.trace.comparison.effects import MORE, SLOWER, Effect, Key, Pair
from starloom.trace.comparison.figures import CAUSES, Change, Figures, signed
from starloom.trace.comparison.terminal import as_text
from starloom.trace.comparison.timeline import Timeline
from starloom.trace.errors import TraceError
from starloom.trace.loading import load
from starloom.trace.model import Trace
from starloom.trace.text import seconds

Run: TypeAlias = Trace | str | os.PathLike[str]

LEAST_REPEATS = 3
_NOTABLE = 0.01  # of the makespan
_POINTS = 400  # of a curve


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(Figures):
    """What changed between two runs. Print it, save it, or show it in a notebook."""

    _curves: list[list[tuple[float, int]]]

    def to_dict(self) -> dict[str, Any]:
        """What `starloom trace compare --json` prints."""
        public = {field.name: getattr(self, field.name) for field in fields(Figures)}
        return {**public, "changes": [asdict(change) for change in self.changes]}

    def html(self) -> str:
        """The report: one page that needs no other file and no network."""
        with naming_the_extra():
            from starloom.trace.comparison.page import render  # Jinja is slow to import

        return render(self, self._curves)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        frame = 'title="Starloom comparison" sandbox style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{escape(self.html())}"></iframe>'


def compare(
    a: Run | Sequence[Run], b: Run | Sequence[Run], threshold: float | None = None
) -> Comparison:
    """Say what changed from run `a` to run `b`. Each may also be a list of repeats of its run.

    With a `threshold`, such as 0.1, `passed` is false if `b` is slower by more than that share.
    """
    if threshold is not None and not 0 <= threshold < math.inf:
        raise ValueError(f"the threshold must be a share of 0 or more, not {threshold}")
    sides = [
        [runs] if isinstance(runs, Trace | str | os.PathLike) else list(runs) for runs in (a, b)
    ]
    counts = len(sides[0]), len(sides[1])
    if counts[0] != counts[1] or not (counts[0] == 1 or counts[0] >= LEAST_REPEATS):
        raise ValueError(
            f"give one run on each side, or the same number from {LEAST_REPEATS} up, "
            f"not {counts[0]} and {counts[1]}"
        )
    pairs = [_pair(one, other, threshold is not None) for one, other in zip(*sides, strict=True)]
    runs = [_summary([pair.runs[side] for pair in pairs]) for side in (0, 1)]
    makespan_s = runs[0]["makespan_s"]
    total = _mean([pair.total for pair in pairs])
    nothing = Effect(0.0, 0.0, 0.0, 0.0)
    keys = dict.fromkeys(key for pair in pairs for key in pair.effects)
    effects = {key: _mean([pair.effects.get(key, nothing) for pair in pairs]) for key in keys}
    changes = _changes(pairs, effects, makespan_s)

    # Noise in the rest of a run does not hide a change that is clear in one part of it.
    explained_s = sum(change.change_s for change in changes) * np.sign(total.seconds)
    drift_s = max(pair.drift for pair in pairs) * makespan_s
    is_real = total.is_real or min(explained_s, abs(total.seconds)) > drift_s
    outcome = "same" if not is_real else "slower" if total.seconds > 0 else "faster"
    share = total.seconds / makespan_s if makespan_s else 0.0
    passed = None if threshold is None else not (outcome == "slower" and share > threshold + 1e-9)
    causes_s = defaultdict[str, float](float)
    for (cause, _), effect in effects.items():
        causes_s[cause] += effect.seconds
    result = Comparison(
        verdict="",
        outcome=outcome,
        change_s=total.seconds,
        change=share,
        noise_s=total.noise_s if total.is_real == is_real else drift_s,
        threshold=threshold,
        passed=passed,
        causes_s={cause: round(causes_s[cause], 9) + 0.0 for cause in CAUSES},
        changes=changes,
        a=runs[0],
        b=runs[1],
        tasks=_tasks(pairs, effects),
        notes=_notes(pairs),
        _curves=[_curve(run) for run in pairs[-1].runs],
    )
    return replace(result, verdict=_verdict(result))


def _pair(a: Run, b: Run, must_be_whole: bool) -> Pair:
    """A run that died early would pass for a fast one. Both may be the same part of a job."""
    traces = [run if isinstance(run, Trace) else load(run) for run in (a, b)]
    most = max(len(trace.metadata.ranks) for trace in traces)
    for label, trace in zip("AB", traces, strict=True) if must_be_whole else ():
        lacks = ["truncated", *["missing_rank"] * (len(trace.metadata.ranks) < most)]
        if why := next((note.message for note in trace.notes if note.kind in lacks), None):
            raise TraceError(f"Run {label} is not whole, so no threshold can judge it. {why}")
    return Pair(*map(Timeline, traces, "AB"))


def _mean(effects: Sequence[Effect]) -> Effect:
    if len(effects) == 1:
        return effects[0]
    amounts, size_s = [e.amount_s for e in effects], fmean(e.size_s for e in effects)
    is_exact = not any(e.noise_s for e in effects)
    unsure = noise.between_repeats(amounts, 0 if is_exact else size_s)
    return Effect(fmean(e.seconds for e in effects), fmean(amounts), size_s, unsure)


def _changes(pairs: Sequence[Pair], effects: dict[Key, Effect], makespan_s: float) -> list[Change]:
    """A task that got slower is a change even if the run has hidden that."""
    changes = []
    for key, effect in effects.items():
        if effect.is_real and abs(effect.amount_s) >= _NOTABLE * makespan_s:
            having = [pair for pair in pairs if key in pair.effects]
            usual = min(having, key=lambda pair: abs(pair.effects[key].amount_s - effect.amount_s))
            words = wording.describe(usual, key, effect.amount_s > 0)
            changes.append(Change(key[0], key[1] or None, *words, round(effect.seconds, 9) + 0.0))
    return sorted(changes, key=lambda change: -abs(change.change_s))


def _tasks(pairs: Sequence[Pair], effects: dict[Key, Effect]) -> list[dict[str, Any]]:
    rows = []
    for name in (name for cause, name in effects if cause == SLOWER):
        speed, count = effects[SLOWER, name], effects[MORE, name]
        row: dict[str, Any] = {"name": name}
        having = [pair for pair in pairs if name in pair.matching.names]
        for side, letter in enumerate("ab"):
            counts = [len(pair.matching.names[name].rows[side]) for pair in having]
            means = [m for pair in having if (m := wording.mean_s(pair, name)[side]) is not None]
            row[f"count_{letter}"] = round(sum(counts) / len(pairs))
            row[f"mean_{letter}_s"] = fmean(means) if means else None
        word = "same" if not speed.is_real else "slower" if speed.amount_s > 0 else "faster"
        row["speed"] = None if None in (row["mean_a_s"], row["mean_b_s"]) else word
        rows.append(row | {"by_speed_s": speed.seconds, "by_count_s": count.seconds})
    return sorted(rows, key=lambda row: -abs(row["by_speed_s"]) - abs(row["by_count_s"]))


def _summary(runs: Sequence[Timeline]) -> dict[str, Any]:
    last = runs[-1]
    return {
        "makespan_s": fmean(run.makespan for run in runs),
        "tasks": len(last.tasks),
        "transfers": last.transfers,
        "bytes": last.bytes,
        "workers": last.workers,
        "ranks": len(last.trace.metadata.ranks),
        "runs": len(runs),
        "files": [file for run in runs for file in run.trace.metadata.files],
    }


def _notes(pairs: Sequence[Pair]) -> list[str]:
    own = [
        f"Run {label}: {note.message}"
        for pair in pairs
        for label, run in zip("AB", pair.runs, strict=True)
        for note in run.trace.notes
    ]
    return list(dict.fromkeys([*(note for pair in pairs for note in wording.notes(pair)), *own]))


def _curve(run: Timeline) -> list[tuple[float, int]]:
    times = np.linspace(0, run.makespan, _POINTS)
    return list(zip(times.tolist(), run.end.searchsorted(times, "right").tolist(), strict=True))


def _verdict(result: Comparison) -> str:
    times = f"{seconds(result.b['makespan_s'])} against {seconds(result.a['makespan_s'])}"
    if result.outcome == "same":
        words = (
            f"B can't be told from A: {times}, or {result.change:+.1%}, is within the noise of "
            f"{seconds(result.noise_s)}."
        )
    else:
        words = f"B is {result.outcome} than A: {times}, or {result.change:+.1%}."
        causes = [c for c in result.changes if c.change_s * result.change_s > 0]
        if causes:
            words += f" The largest cause: {causes[0].title} ({signed(causes[0].change_s)})."
    if result.threshold is None:
        return words
    limit = f"the threshold of {100 * result.threshold:.4g}%"
    if not result.passed:
        return f"{words} That is beyond {limit}."
    if result.change > result.threshold + 1e-9:
        return f"{words} That noise is larger than {limit}; compare repeated runs to narrow it."
    return f"{words} That is within {limit}."
