"""Splits the difference between two makespans into effects that add up to it.

While no task runs, a run waits or moves data, and those times are simply subtracted. While tasks
run, they share each instant equally, so a task's extra time costs little in a crowd and all of it
alone. That leaves a remainder, which is a change in how many tasks ran at once. Extra time beside
an idle worker may be what kept it idle, or may have been hidden, so it takes up as much of the
remainder as it can. The rest is waiting.
"""

from dataclasses import dataclass

import numpy as np

from starloom.trace.arrays import Ints, Reals, load_curve
from starloom.trace.comparison import noise
from starloom.trace.comparison.matching import Matching
from starloom.trace.comparison.timeline import Timeline

SLOWER, MORE, TRANSFERS, WAITING = "slower_tasks", "more_tasks", "transfers", "waiting"
PROGRAM, QUEUED, PARALLELISM = "program", "queued", "parallelism"  # the kinds of waiting

Key = tuple[str, str]  # the cause, and the name of a task or the kind of waiting


@dataclass
class Effect:
    """`seconds` is what it adds to the makespan.

    `amount_s` is the difference that is tested, such as the sum over all workers. It is part of
    `size_s`, and noise could make `noise_s` of it.
    """

    seconds: float
    amount_s: float
    size_s: float
    noise_s: float
    certain_s: float = 0.0  # the part of `seconds` that fell while every worker was busy
    possible_s: float = 0.0  # the extra time that fell beside idle workers

    @property
    def is_real(self) -> bool:
        return abs(self.amount_s) > self.noise_s + 1e-9


class Pair:
    def __init__(self, a: Timeline, b: Timeline) -> None:
        self.runs = a, b
        self.matching = Matching(a, b)
        self._is_exact = a.trace.metadata.simulated and b.trace.metadata.simulated
        # With another number of workers, a run may have taken the cores from itself.
        self.drift = noise.drift(a.stolen, b.stolen) if a.workers == b.workers else noise.DRIFT
        self.total = self._of_blocks(b.block_lengths - a.block_lengths)
        self.effects: dict[Key, Effect] = {}
        self._add_tasks()
        for kind in (TRANSFERS, PROGRAM, QUEUED):
            key = (TRANSFERS, "") if kind == TRANSFERS else (WAITING, kind)
            self.effects[key] = self._of_blocks(b.by_block(b.idle[kind]) - a.by_block(a.idle[kind]))
        self._add_overlapped_transfers()
        self._take_up_remainder()
        left = self._remainder()
        self.effects[WAITING, PARALLELISM] = Effect(left, left, a.makespan, self.total.noise_s)

    def _noise(self, differences: Reals, tasks: int, size_s: float) -> float:
        return (
            0.0 if self._is_exact else noise.within_a_pair(differences, tasks, size_s, self.drift)
        )

    def _of_blocks(self, differences: Reals) -> Effect:
        seconds, size_s = float(differences.sum()), self.runs[0].makespan
        unsure = self._noise(differences, min(len(run.tasks) for run in self.runs), size_s)
        return Effect(seconds, seconds, size_s, unsure, seconds)

    def _remainder(self) -> float:
        return self.total.seconds - sum(effect.seconds for effect in self.effects.values())

    def _intervals(self, cause: str, side: int) -> tuple[Reals, Reals]:
        """A task's extra time is at its end, which is when others wait for it."""
        end = self.runs[side].end - self.matching.slower[side]
        if cause == SLOWER:
            return end, self.runs[side].end
        return end - self.matching.surplus[side], end

    def _add_tasks(self) -> None:
        for cause in (SLOWER, MORE):
            columns = []
            for side, run in enumerate(self.runs):
                start, end = self._intervals(cause, side)
                share = 1 / np.maximum(run.running, 1)
                rates = share, share * run.is_full, ~run.is_full
                columns.append(
                    np.stack([end - start, *(run.integral(r, start, end) for r in rates)])
                )
            for text, name in self.matching.names.items():
                a, b = (each[:, rows].sum(1) for each, rows in zip(columns, name.rows, strict=True))
                amount, seconds, certain, possible = map(float, b - a)
                unsure = 0.0  # tasks are counted exactly
                if cause == SLOWER:
                    unsure = self._noise(name.differences, name.common, name.common_s)
                self.effects[cause, text] = Effect(
                    seconds, amount, name.common_s, unsure, certain, possible
                )

    def _add_overlapped_transfers(self) -> None:
        a, b = (run.by_block(run.is_moving & (run.running > 0) & ~run.is_full) for run in self.runs)
        beside_tasks, effect = self._of_blocks(b - a), self.effects[TRANSFERS, ""]
        if beside_tasks.is_real:
            effect.possible_s = beside_tasks.seconds

    def _take_up_remainder(self) -> None:
        sign = np.sign(self._remainder())
        real = {key: e for key, e in self.effects.items() if e.is_real or key[0] == TRANSFERS}
        tasks = {key: effect for key, effect in real.items() if key[0] in (SLOWER, MORE)}
        # First, extra time that the run has hidden gives back its share.
        self._spread([(e, e.certain_s - e.seconds) for e in tasks.values()], sign, np.inf)
        rooms = [(e, e.certain_s + e.possible_s - e.seconds) for e in tasks.values()]
        growing = [key for key, effect in tasks.items() if effect.amount_s * sign > 0]
        counted = sum(abs(tasks[key].seconds - tasks[key].certain_s) for key in growing)
        rooms = [(effect, room) for effect, room in rooms if effect.amount_s * sign > 0]
        self._spread(rooms, sign, self._beside_idle(growing, int(sign > 0)) - counted)
        moved = real[TRANSFERS, ""]
        self._spread([(moved, moved.possible_s)], sign, np.inf)
        moved.amount_s = moved.seconds

    def _spread(self, rooms: list[tuple[Effect, float]], sign: float, most: float) -> None:
        rooms = [(effect, room) for effect, room in rooms if room * sign > 0]
        total = sum(abs(room) for _, room in rooms)
        taken = max(min(total, sign * self._remainder(), most), 0)
        for effect, room in rooms:
            effect.seconds += room * taken / total

    def _beside_idle(self, keys: list[Key], side: int) -> float:
        """How long, in one run, any of this extra time fell beside an idle worker."""
        starts, ends = [np.zeros(0)], [np.zeros(0)]
        for cause in (SLOWER, MORE):
            names = [self.matching.names[text] for each, text in keys if each == cause]
            rows: Ints = np.concatenate([np.zeros(0, np.int64), *(n.rows[side] for n in names)])
            start, end = self._intervals(cause, side)
            starts.append(start[rows])
            ends.append(end[rows])
        start, end = np.concatenate(starts), np.concatenate(ends)
        times, count = load_curve(start, end, np.ones(len(start), np.int64))
        run, is_open = self.runs[side], count[:-1] > 0
        return float(run.integral(~run.is_full, times[:-1][is_open], times[1:][is_open]).sum())
