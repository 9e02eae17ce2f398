"""Splits a meter's total among the tasks that ran, by regression on their running time."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starloom.energy.busy_times import BusyTimes
from starloom.energy.fit import fit
from starloom.energy.updates import UpdateDetector

_WIDEST_IDLE = 1.3  # the most that the idle power's upper bound may be over its lower


@dataclass(frozen=True)
class TaskEnergy:
    """One kind of task. Its energy is what it adds to the idle power.

    Attributes:
        count: How many ran.
        seconds: The time of all of them together.
        joules: The energy of one. `total_j` is that of all.
        interval_j: Its 95% interval.
        why: The reason, if there are no joules.
    """

    count: int
    seconds: float
    joules: float | None = None
    interval_j: tuple[float, float] | None = None
    why: str | None = None

    @property
    def total_j(self) -> float | None:
        return None if self.joules is None else self.joules * self.count


@dataclass(frozen=True)
class Shared:
    """Kinds that always ran in the same proportions, so that only their sum is known.

    Attributes:
        kinds: The kinds of task.
        with_idle: Whether idle power is among them.
        joules: Their sum.
    """

    kinds: list[Hashable]
    with_idle: bool
    joules: float


@dataclass(frozen=True)
class Attribution:
    """A meter's joules, split among kinds of task.

    The tasks' totals, `shared`, `idle_j` and `unexplained_j` add up to `total_j`.

    Attributes:
        seconds: How long the meter was read.
        total_j: What it saw.
        tasks: By kind. In a runtime, a kind has `task`, `implementation`, `device` and `footprint`.
        unexplained_j: The rest, which may be negative.
        windows: The increments that were fitted. It takes four more than there are kinds.
        idle_w: The idle power, whose energy is `idle_j`.
        idle_interval_w: Its interval. It is `None` also if `idle_w` was given.
        shared: Groups of kinds that can't be told apart.
    """

    seconds: float
    total_j: float
    tasks: dict[Hashable, TaskEnergy]
    unexplained_j: float
    windows: int
    idle_w: float | None = None
    idle_interval_w: tuple[float, float] | None = None
    shared: list[Shared] = field(default_factory=list)

    @property
    def idle_j(self) -> float | None:
        return None if self.idle_w is None else self.idle_w * self.seconds


def solve(busy: BusyTimes, seconds: float, total_j: float, idle_w: float | None) -> Attribution:
    """`idle_w` is used only if the device was never idle enough to show it."""
    busy.settle(np.inf)
    found = _solve(busy, seconds, total_j, None)
    low, high = found.idle_interval_w or (0.0, np.inf)
    if idle_w is not None and high > _WIDEST_IDLE * low:
        return _solve(busy, seconds, total_j, idle_w)
    return found


def _solve(busy: BusyTimes, seconds: float, total_j: float, idle_w: float | None) -> Attribution:
    kinds, windows = list(busy.kinds), max(len(busy.edges) - 1, 0)
    idle = len(kinds)  # its column
    times, uncertainties, joules = np.reshape(busy.edges, (-1, 3)).T
    lengths = np.diff(times)
    x = np.column_stack([busy.busy_s[1 : windows + 1, :idle], lengths])
    y = np.diff(joules) - lengths * (idle_w or 0)
    spent_s = np.append(busy.busy_s[:, :idle].sum(0), seconds)
    seen = [int(c) for c in np.flatnonzero(x.any(0)) if c != idle or idle_w is None]
    result = fit(x[:, seen], y, lengths, uncertainties) if seen else None

    watts: dict[int, tuple[float, float]] = {}  # by column: an estimate and its margin
    why = dict.fromkeys(range(idle), "the run was too short for the meter")
    shared = []
    if result is not None:
        # A misdated edge moves energy between neighbouring windows, which pulls the estimates
        # towards each other. The residuals don't show that.
        blur = uncertainties.mean() / lengths.mean() / 2
        margins = result.margins + blur * np.abs(result.values)
        watts = {c: (float(result.values[i]), float(margins[i])) for i, c in enumerate(seen)}
        for group in ([seen[i] for i in members] for members in result.groups):
            # Outside the windows the proportions may differ, so that time stays unexplained.
            joint_j = sum(watts.pop(column)[0] * float(x[:, column].sum()) for column in group)
            shared.append(Shared([kinds[c] for c in group if c != idle], idle in group, joint_j))
            for column in group:
                others = [
                    "idle power" if c == idle else f"{kinds[c]}" for c in group if c != column
                ]
                why[column] = f"it can't be told apart from {', '.join(others)}"

    tasks = {}
    for column, kind in enumerate(kinds):
        count, spent = int(busy.counts[column]), float(spent_s[column])
        if column not in watts:
            tasks[kind] = TaskEnergy(count, spent, why=why[column])
            continue
        mean, margin = (value * spent / count for value in watts[column])
        interval = max(mean - margin, 0.0), max(mean + margin, margin)
        if mean > 0:
            tasks[kind] = TaskEnergy(count, spent, mean, interval)
        else:
            tasks[kind] = TaskEnergy(count, spent, None, interval, "it is lost in the noise")

    idle_interval = None
    if idle in watts and watts[idle][0] > 0:
        idle_w, margin = watts[idle]
        idle_interval = max(idle_w - margin, 0.0), idle_w + margin
    explained_j = sum(task.total_j or 0 for task in tasks.values()) + (idle_w or 0) * seconds
    rest_j = total_j - explained_j - sum(group.joules for group in shared)
    return Attribution(seconds, total_j, tasks, rest_j, windows, idle_w, idle_interval, shared)


def attribute(
    readings: ArrayLike,
    tasks: Iterable[tuple[Hashable, float, float]],
    *,
    period_s: float = 0.0,
    idle_w: float | None = None,
) -> Attribution:
    """Joules for each kind of task, even where a task is far shorter than the meter's period.

    `readings` are rows of a time in seconds and the meter's joules so far. `tasks` are a kind, a
    start and an end on the same clock. The meter's period is found from repeated values; give
    `period_s` if it was read less often than it updates.
    """
    table = np.asarray(readings, float)
    if table.ndim != 2 or table.shape[1] != 2 or len(table) < 2 or not np.isfinite(table).all():
        raise ValueError("readings must be two or more rows of (seconds, joules), all finite")
    if (backwards := np.flatnonzero((np.diff(table, axis=0) < 0).any(1))).size:
        raise ValueError(f"reading {backwards[0] + 1} goes back in time or in joules")
    busy, updates = BusyTimes(), UpdateDetector(period_s)
    for time_s, joules in table.tolist():
        if update := updates.see(time_s, time_s, joules):
            busy.add_update(update)
    numbers: dict[Any, int] = {}
    rows = [(numbers.setdefault(kind, len(numbers)), start, end) for kind, start, end in tasks]
    which, start, end = np.reshape(np.array(rows, float), (-1, 3)).T
    fits = (table[0, 0] <= start) & (start <= end) & (end <= table[-1, 0])
    if (wrong := np.flatnonzero(~fits)).size:
        raise ValueError(f"task {wrong[0]} ends before it starts, or lies outside the readings")
    busy.add_tasks(list(numbers), which.astype(np.intp), start, end)
    seconds, total_j = map(float, table[-1] - table[0])
    return solve(busy, seconds, total_j, idle_w)
