"""The sentences of a comparison."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from starloom.trace import disk
from starloom.trace.comparison.effects import (
    MORE,
    PARALLELISM,
    PROGRAM,
    QUEUED,
    SLOWER,
    TRANSFERS,
    Key,
    Pair,
)
from starloom.trace.comparison.noise import DRIFT
from starloom.trace.comparison.timeline import Timeline
from starloom.trace.model import matching, texts
from starloom.trace.span_names import activity
from starloom.trace.text import counted, figure, seconds, short, size

_MOSTLY = 0.75
_WAITING_TITLES = {  # for more, and for less
    PROGRAM: ("More waiting for the program", "Less waiting for the program"),
    QUEUED: ("More waiting with no task running", "Less waiting with no task running"),
    PARALLELISM: ("More waiting: fewer tasks ran at once", "Less waiting: more tasks ran at once"),
}


def describe(pair: Pair, key: Key, grew: bool) -> tuple[str, str]:
    """The title of a change, and its evidence in this pair of runs."""
    cause, name = key
    if cause == SLOWER:
        return f"{short(name)} is {'slower' if grew else 'faster'}", _of_speed(pair, name, grew)
    if cause == MORE:
        return f"{'More' if grew else 'Fewer'} {short(name)} tasks", _of_count(pair, name)
    if cause == TRANSFERS:
        return f"{'More' if grew else 'Less'} time in transfers", _of_transfers(*pair.runs)
    return _WAITING_TITLES[name][not grew], _of_waiting(name, *pair.runs)


def _from_to(before: object, after: object) -> str:
    return f"from {before} to {after}"


def _went(before: object, after: object) -> str:
    return f"stayed at {before}" if before == after else f"went {_from_to(before, after)}"


def mean_s(pair: Pair, name: str) -> list[float | None]:
    rows = pair.matching.names[name].rows
    return [
        float((run.end[own] - run.start[own]).mean()) if len(own) else None
        for run, own in zip(pair.runs, rows, strict=True)
    ]


def _of_speed(pair: Pair, name: str, grew: bool) -> str:
    own, effect = pair.matching.names[name], pair.effects[SLOWER, name]
    totals = own.common_s, own.common_s + effect.amount_s
    means = _from_to(*(seconds(total / max(own.common, 1)) for total in totals))
    words = [f"Its mean time went {means}, over {counted(own.common, 'task')}."]
    if own.new_sizes:
        words.append("Its arguments have other sizes.")
    kinds = [run.kinds(rows) for run, rows in zip(pair.runs, own.rows, strict=True)]
    if all(kinds) and kinds[0][0] != kinds[1][0]:
        words.append(f"Most of them moved {_from_to(short(kinds[0][0]), short(kinds[1][0]))}.")
    bodies = [_usual_body(run, rows) for run, rows in zip(pair.runs, own.rows, strict=True)]
    if all(bodies) and bodies[0] != bodies[1]:
        words.append(f"Its usual implementation went {_from_to(*map(short, bodies))}.")
    rows = own.rows[grew]
    extra, ranks = pair.matching.slower[grew][rows], pair.runs[grew].rank[rows]
    if len(rows) > 3 and extra.max() > _MOSTLY * extra.sum():
        words.append("Most of the difference is in one task.")
    elif len(rows) and ranks.min() < ranks.max():
        ranks, at = np.unique(ranks, return_inverse=True)
        by_rank = np.bincount(at, extra)
        if by_rank.max() > _MOSTLY * by_rank.sum() > 0 and (at == by_rank.argmax()).mean() < 0.6:
            words.append(f"Most of the difference is on rank {ranks[by_rank.argmax()]}.")
    return " ".join(words)


def _usual_body(run: Timeline, rows: np.ndarray) -> str:
    codes, labels = texts(run.tasks, "implementation")
    return labels[np.bincount(codes[rows]).argmax()] if len(rows) else ""


def _of_count(pair: Pair, name: str) -> str:
    before, after = map(len, pair.matching.names[name].rows)
    if before == after:
        return f"There are {before:,} in both runs, but with another mix of sizes."
    each = mean_s(pair, name)[after > before] or 0
    return f"Their number went from {before:,} to {after:,}, at {seconds(each)} each."


def _total(run: Timeline, flags: np.ndarray) -> str:
    return seconds(float(run.by_block(flags).sum()))


def _of_transfers(a: Timeline, b: Timeline) -> str:
    volume = f", and their size {_went(size(a.bytes), size(b.bytes))}"
    words = [
        f"Run {label} spilled to the disk, with {disk.volume(run.disk)}."
        for label, run in zip("AB", (a, b), strict=True)
        if run.disk
    ]
    if a.transfers or b.transfers:
        count = _went(*(f"{run.transfers:,}" for run in (a, b)))
        words.insert(0, f"Their number {count}{volume * (None not in (a.bytes, b.bytes))}.")
    times = _from_to(*(_total(run, run.is_moving) for run in (a, b)))
    return " ".join([*words, f"The time with data on its way went {times}."])


def _of_waiting(kind: str, a: Timeline, b: Timeline) -> str:
    if kind == PARALLELISM:
        means = (
            figure(run.by_block(run.running).sum() / (run.by_block(run.running > 0).sum() or 1))
            for run in (a, b)
        )
        workers = f", and the workers {_from_to(a.workers, b.workers)}" * (a.workers != b.workers)
        return f"While any task ran, their mean number went {_from_to(*means)}{workers}."
    times = _from_to(*(_total(run, run.idle[kind]) for run in (a, b)))
    what = "submitted tasks did not run, and no data moved,"
    if kind == PROGRAM:
        what = "every task had ended and no other was submitted"
    elif not (a.knows_submissions and b.knows_submissions):
        what = "no task ran and no data moved"
    return f"The time in which {what} went {times}.{_span_to_blame(kind, a, b)}"


def _span_to_blame(kind: str, a: Timeline, b: Timeline) -> str:
    """Of the spans that hold most of the difference, the shortest, since the others wrap it."""
    before, after = (run.spans_during(run.idle[kind]) for run in (a, b))
    change = float((b.by_block(b.idle[kind]) - a.by_block(a.idle[kind])).sum())
    lengths = {}
    for name in before | after:
        (inside_a, whole_a), (inside_b, whole_b) = (x.get(name, (0, 0)) for x in (before, after))
        if change and (inside_b - inside_a) / change > _MOSTLY:
            lengths[name] = activity(name) is None, whole_a + whole_b
    if not lengths:
        return ""
    return f" Most of the difference is inside {short(min(lengths, key=lengths.__getitem__))}."


def notes(pair: Pair) -> Iterator[str]:
    """What differs besides the times, and what to know before trusting either trace."""
    facts = [_facts(run) for run in pair.runs]
    for what, before in facts[0].items():
        if None not in (before, after := facts[1][what]) and before != after:
            both = f"{short(str(before))} in A, and {short(str(after))} in B"
            yield f"The runs differ in their {what}: {both}."
    if not any(all(map(len, name.rows)) for name in pair.matching.names.values()):
        yield "The runs have no name of a task in common. Are they of the same program?"
    for label, run in zip("AB", pair.runs, strict=True):
        if run.stolen > DRIFT:
            yield (
                f"In run {label}, tasks were kept off their cores for {run.stolen:.0%} of their "
                "time, by other processes or by too many workers. That hides smaller changes."
            )
        tasks = run.trace.tasks
        if unfinished := int(matching(tasks, "outcome", "failed|skipped|cancelled").sum()):
            yield f"Run {label} has {counted(unfinished, 'task')} that failed or never ran."


def _facts(run: Timeline) -> dict[str, object]:
    metadata = run.trace.metadata
    kinds = Counter(kind or "unknown" for kind in run.trace.workers["kind"].to_pylist())
    return {
        "format": metadata.format,
        "clock": "simulated" if metadata.simulated else "real",
        "ranks": len(metadata.ranks),
        "workers": ", ".join(f"{n} {kind}" for kind, n in sorted(kinds.items())) or None,
        "scheduler": metadata.scheduler,
        "host": None if metadata.simulated else metadata.extra.get("host"),
    }
