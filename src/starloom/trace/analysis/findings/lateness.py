"""Follows each wait for a late rank back to what delayed that rank."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from starloom.trace.analysis.causes import Cause, largest_first
from starloom.trace.analysis.profiled import ProfiledTime
from starloom.trace.analysis.spans import Rate, Spans
from starloom.trace.analysis.stretches import Stretches
from starloom.trace.arrays import NOWHERE, Ints, groups, pick
from starloom.trace.model import known, numbers

_LONGEST_CHAIN = 16  # of ranks that each wait for the next
_COMMUNICATING = ("network", "communication", "late_rank")


class Lateness:
    """`held_up` is the others' time that each worker cost with each thing that it did.

    `own` is the late workers' own time in that. `behind` is waiting for workers that were
    themselves communicating, so that nobody was slow.
    """

    def __init__(self, time: ProfiledTime) -> None:
        self.held_up: dict[tuple[int, Cause], float] = {}
        self.own: dict[tuple[int, Cause], float] = {}
        self.behind = defaultdict[Cause, float](float)
        self._labels = labels = time.labels
        self._timelines = [
            replace(each, starts=each.starts - skew, ends=each.ends - skew) if skew else each
            for each, skew in zip(time.timelines, time.evidence.meetings.skew, strict=True)
        ]
        self._late_of = np.array([NOWHERE if c.late is None else c.late for c in labels.causes])
        waits = [each.where(self._late_of[each.labels] >= 0) for each in self._timelines]
        waits = [self._while_recorded(time, each) for each in waits]
        waiter = np.repeat(np.arange(len(waits)), list(map(len, waits)))
        starts, ends, late = np.hstack([[w.starts, w.ends, self._late_of[w.labels]] for w in waits])
        self.anyone_waiting = Spans.of(starts, ends).total
        blocking = self._follow(np.stack([starts, ends, late, np.ones(len(late), np.int64)]))
        for (who,), rows in groups(late):
            peer = int(np.bincount(waiter[rows], ends[rows] - starts[rows]).argmax())
            self._apportion(who, peer, np.hstack(blocking[who]))

    def _while_recorded(self, time: ProfiledTime, waits: Stretches) -> Stretches:
        """Ranks wait for one whose profiler is slow to start, which is no fault of the program."""
        run, parts = time.run, []
        windows = known(run.trace.windows, "start", "end")
        ranks, (starts, ends) = numbers(windows["rank"]), run.spans(windows)
        for (late,), rows in groups(self._late_of[waits.labels]):
            part, skew = waits.where(rows), time.evidence.meetings.skew[late]
            if (own := ranks == run.workers[late].rank).any():
                part &= Spans.of(starts[own] - skew, ends[own] - skew)
            parts.append(part)
        return Stretches.joined(parts)

    def _follow(self, pending: Ints) -> dict[int, list[Ints]]:
        """From starts, ends, late workers and counts of waiters, to those at the chains' heads."""
        blocking = defaultdict[int, list[Ints]](list)
        for hop in range(_LONGEST_CHAIN):
            passed_on = [pending[:, :0]]
            for (late,), rows in groups(pending[2]):
                waiting = Rate.summing(pending[0, rows], pending[1, rows], pending[3, rows])
                some = waiting.values > 0
                pieces, step = self._timelines[late].cut(
                    waiting.edges[:-1][some], waiting.edges[1:][some]
                )
                waiters, further = waiting.values[some][step], self._late_of[pieces.labels]
                columns = np.stack([pieces.starts, pieces.ends, further, waiters])
                goes_on = (further >= 0) & (hop + 1 < _LONGEST_CHAIN)
                communicates = self._labels.are(pieces.labels, *_COMMUNICATING)
                passed_on.append(columns[:, goes_on])
                blocking[late].append(columns[:, ~communicates])
                lost = pieces.lengths * waiters * (communicates & ~goes_on)
                for cause, time in self._labels.totals(pieces.labels, lost):
                    self.behind[cause] += time
            pending = np.hstack(passed_on)
        return blocking

    def _apportion(self, late: int, peer: int, blocking: Ints) -> None:
        """The delay may come long before the wait. It is whatever the late worker spent more time
        on than one that waited for it, since it last communicated."""
        starts, ends, _, waiters = blocking
        timeline = self._timelines[late]
        met = timeline.ends[self._labels.are(timeline.labels, *_COMMUNICATING)]
        since = pick(met, met.searchsorted(starts, "right") - 1, int(timeline.starts[0]))
        mine, theirs = (
            dict(self._labels.totals(pieces.labels, pieces.lengths))
            for each in (timeline, self._timelines[peer])
            for pieces in [each & Spans.of(since, ends)]
        )
        spent, excess = defaultdict[str, float](float), defaultdict[str, float](float)
        for cause, time in mine.items():
            spent[cause.kind] += time
        for cause, time in theirs.items():
            excess[cause.kind] -= time
        shares = {
            cause: time / spent[cause.kind] * max(spent[cause.kind] + excess[cause.kind], 1)
            for cause, time in mine.items()
        }
        lost, own = float((ends - starts) @ waiters), Spans.of(starts, ends).total
        total = sum(shares.values())
        for cause, share in shares.items():
            self.held_up[late, cause] = lost * share / total
            self.own[late, cause] = own * share / total

    def culprits(self) -> list[int]:
        """The workers that stand out as late, the worst first."""
        totals = defaultdict[int, float](float)
        for (late, _), lost in self.held_up.items():
            totals[late] += lost
        ranked = largest_first(totals)
        return [late for late, lost in ranked if lost >= 0.4 * ranked[0][1]]
