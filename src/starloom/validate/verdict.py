"""Judges the results of one repetition of an action, on all devices together."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from starloom.validate.plan import Action
from starloom.validate.results import Result

# How far below the others a device may be. History gets more room, since the machine's other work
# differs between runs, while siblings share it.
SIBLING_MARGIN = 0.2
HISTORY_MARGIN = 0.3
_RATED_S = 0.02  # a few copies or kernels that took less than this say little about a device


@dataclass(frozen=True)
class Rules:
    rvs: bool = False
    margin: float | None = None

    @property
    def of_siblings(self) -> float:
        return 1 - (SIBLING_MARGIN if self.margin is None else self.margin)

    @property
    def of_history(self) -> float:
        return 1 - (HISTORY_MARGIN if self.margin is None else self.margin)


def judge(action: Action, results: Sequence[Result], rules: Rules) -> None:
    measured = [result for result in results if result.status == "running"]
    _compare_siblings(action, measured, rules)
    for result in measured:
        if result.wrong:
            share = f"{result.wrong_checks} of {result.checks} checks"
            result.reasons.append(f"wrong result in {share}: {result.wrong}")
        if (figure := result.figure(action)) is not None:
            _judge_speed(action, result, figure, rules)
        if unread := figure is None and action.is_timed:
            result.reasons.append("the power meter gave no reading")
        is_wrong = bool(result.wrong) and not rules.rvs
        failed = is_wrong or unread or result.speed == "missed"
        result.status = "failed" if failed else "passed"


def is_comparable(action: Action, result: Result) -> bool:
    """Whether its figure may be held against other figures, and they against it."""
    return not action.traffic or result.seconds >= _RATED_S


def _family(action: Action, result: Result) -> Hashable:
    """Results that should be alike. Links are not: some pairs are closer, some share a switch."""
    place: Hashable = None
    if result.peer:
        ends = result.index, result.peer.number
        place = result.peer.hardware, result.direct, ends if action.parallel else frozenset(ends)
    elif action.module == "pebb" and action.parallel:
        place = result.index
    return result.hardware, result.threads, place


def _at_best(figure: float, result: Result) -> float:
    """A few calls that the host held up do not make a device slower than others."""
    return max(figure, result.typical or 0)


def _compare_siblings(action: Action, results: Sequence[Result], rules: Rules) -> None:
    families = defaultdict[Hashable, list[tuple[Result, float]]](list)
    for result in results:
        if result.correct and is_comparable(action, result) and (figure := result.figure(action)):
            families[_family(action, result)].append((result, figure))
    for family in families.values():
        if len(family) > 1:
            usual = statistics.median_high(figure for _, figure in family)  # of two, the faster
            for result, figure in family:
                result.siblings = usual
                result.straggler = _at_best(figure, result) < rules.of_siblings * usual


def _judge_speed(action: Action, result: Result, figure: float, rules: Rules) -> None:
    bars = []  # the threshold, who set it, and the figure that it comes from
    if action.target or rules.rvs:
        bars.append((action.threshold, "target", action.target))
    elif is_comparable(action, result):
        figure = _at_best(figure, result)
        if result.siblings:
            bars.append((rules.of_siblings * result.siblings, "siblings", result.siblings))
        if result.history:
            bars.append((rules.of_history * result.history, "history", result.history))
    if not bars:
        return
    threshold, source, full = max(bars)
    samples, unit = result.samples(action), action.unit
    result.threshold, result.judged_by = threshold, source
    result.violations = sum(sample < threshold for sample in samples)
    bar = f"{amount(threshold)} {unit} ({source}: {amount(full)})"
    why = None
    if rules.rvs:
        if max(samples) < threshold:
            why = f"the best interval, {amount(max(samples))}, is below {bar}"
    elif figure < threshold:
        why = f"{amount(result.figure(action) or 0)} is below {bar}"
    elif result.violations > action.max_violations and not action.traffic:
        why = (
            f"{result.violations} of {len(samples)} intervals were below {bar}, "
            f"the worst at {amount(min(samples))}; max_violations is {action.max_violations}"
        )
    result.speed = "missed" if why else "met"
    if why:
        result.reasons.append(why)


def amount(value: float) -> str:
    return f"{value:.0f}" if 1000 <= value < 1e15 else f"{value:.4g}"
