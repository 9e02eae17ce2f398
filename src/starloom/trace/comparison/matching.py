"""Matches the tasks of two runs, and finds which part of each task's time the other run lacks."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from starloom.trace.arrays import Ints, Reals, groups
from starloom.trace.comparison.timeline import BLOCKS, Timeline
from starloom.trace.model import numbers

_NO_ROWS = np.zeros(0, np.int64)

Size = tuple[int, ...]


@dataclass
class Name:
    """The tasks of one name. Each pair of figures is A's and B's."""

    rows: tuple[Ints, Ints]
    new_sizes: bool = False  # some of B's work on data of a size that A's did not
    # B's time less A's, for the tasks that both have, in blocks from the first to the last.
    differences: Reals = field(default_factory=lambda: np.zeros(BLOCKS))
    common: int = 0  # the number of those tasks
    common_s: float = 0.0  # and A's time in them


class Matching:
    """For each run, `slower` and `surplus` have the seconds of each task that the other run lacks.

    A task is slower by what it takes beyond the other run's task at the same quantile. Where one
    run has more of a kind, each of them is surplus by the same share.
    """

    def __init__(self, a: Timeline, b: Timeline) -> None:
        self._durations = a.end - a.start, b.end - b.start
        self.slower = np.zeros(len(a.start)), np.zeros(len(b.start))
        self.surplus = np.zeros(len(a.start)), np.zeros(len(b.start))
        in_a, in_b = _by_name_and_size(a), _by_name_and_size(b)
        self.names = {text: self._match(in_a[text], in_b[text]) for text in in_a | in_b}

    def _match(self, in_a: dict[Size, Ints], in_b: dict[Size, Ints]) -> Name:
        """Sizes that only one run has are taken together, as one size that changed."""
        name = Name((_joined(in_a), _joined(in_b)))
        left = _joined(in_a, without=in_b), _joined(in_b, without=in_a)
        name.new_sizes = all(map(len, left))
        for rows in [*((in_a[size], in_b[size]) for size in in_a if size in in_b), left]:
            self._match_alike(name, rows)
        return name

    def _match_alike(self, name: Name, rows: tuple[Ints, Ints]) -> None:
        times = [durations[own] for durations, own in zip(self._durations, rows, strict=True)]
        common = min(map(len, rows))
        for side, (own, other) in enumerate((times, times[::-1])):
            share = common / max(len(own), 1)
            self.surplus[side][rows[side]] = own * (1 - share)
            if common:
                order = own.argsort(kind="stable")
                theirs = np.diff(_sums_at(np.sort(other), len(own))) * len(own) / len(other)
                self.slower[side][rows[side][order]] = share * (own[order] - theirs).clip(0)
        if common:
            a, b = (np.diff(_sums_at(each, BLOCKS)) * common / len(each) for each in times)
            name.differences += b - a
            name.common, name.common_s = name.common + common, name.common_s + float(a.sum())


def _sums_at(values: Reals, parts: int) -> Reals:
    """The running sum, at the ends of so many equal parts."""
    sums = np.r_[0, np.cumsum(values)]
    return np.interp(np.linspace(0, len(values), parts + 1), np.arange(len(sums)), sums)


def _by_name_and_size(run: Timeline) -> defaultdict[str, dict[Size, Ints]]:
    sizes = (numbers(run.tasks[column]).astype(np.int64) for column in ("footprint", "bytes"))
    found = defaultdict[str, dict[Size, Ints]](dict)
    for (code, *size), rows in groups(run.name, *sizes):
        found[run.names[code]][tuple(size)] = rows
    return found


def _joined(sizes: dict[Size, Ints], without: dict[Size, Ints] | None = None) -> Ints:
    parts = [rows for size, rows in sizes.items() if size not in (without or ())]
    return np.sort(np.concatenate([_NO_ROWS, *parts]))
