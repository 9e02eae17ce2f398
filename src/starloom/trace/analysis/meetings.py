"""Matches the calls in which ranks communicate, to tell waiting for a rank from moving data.

A rank waits from when it enters a call until the last of its partners does. The rest moves data.
"""

import re
from dataclasses import dataclass

import numpy as np

from starloom.trace.analysis.run import Run
from starloom.trace.arrays import NOWHERE, Flags, Ints, groups, pick, quantiles
from starloom.trace.model import known, numbers
from starloom.trace.span_names import is_exchange, is_point_to_point, is_rooted

_SLACK_NS = 50_000
_USUAL_SKEW_NS = 10_000_000
_MOSTLY = 0.8


@dataclass(frozen=True)
class Calls:
    worker: Ints
    start: Ints
    end: Ints
    what: Ints  # in `names`. Only calls with the same one can be partners
    names: list[str]
    on_host: Flags


class Meetings:
    """For each call, when its last partner came and who that was, or its start and NOWHERE.

    `split` is whether all its partners are known, so that the time after that is moving data.
    `skew` is how far each worker's clock is ahead.
    """

    def __init__(self, run: Run, calls: Calls) -> None:
        self._run, self._calls = run, calls
        self._one_clock = len(run.trace.metadata.by_rank) <= 1
        self.arrival = calls.start.copy()
        self.late = np.full(len(calls.start), NOWHERE)
        self.split = np.zeros(len(calls.start), bool)
        self.skew = np.zeros(len(run.workers), np.int64)
        if len(run.workers) < 2 or not len(calls.start):
            return
        paired = np.array(list(map(is_point_to_point, calls.names)), bool)[calls.what]
        messages = known(run.trace.messages, "sent", "received", "from_rank", "to_rank")
        meeting = np.full(len(paired), NOWHERE)
        if len(messages):
            sender, receiver = (
                run.first_worker(numbers(messages[end])) for end in ("from_rank", "to_rank")
            )
            times = run.times(messages, "sent"), run.times(messages, "received")
            self._by_messages(np.flatnonzero(paired), sender, receiver, *times)
        count = 0
        unlike = paired & ~np.array(list(map(is_exchange, calls.names)), bool)[calls.what]
        for (what,), rows in groups(np.where(unlike, NOWHERE, calls.what)):
            if not (len(messages) and paired[rows[0]]):
                meeting[rows] = count + self._match(rows, in_step=what != NOWHERE)
                count = int(meeting[rows].max()) + 1
        self._by_meetings(meeting, paired)

    def _match(self, rows: Ints, in_step: bool) -> Ints:
        """A number for each call, which its partners share."""
        calls = self._calls
        counts = np.unique(calls.worker[rows], return_counts=True)[1]
        if not (in_step and counts.min() == counts.max()):
            return self._ending_together(rows)
        # Ranks make the same calls in the same order, whatever their clocks say.
        by_worker = np.lexsort((calls.end[rows], calls.worker[rows])).reshape(len(counts), -1)
        in_order = np.empty(len(rows), np.int64)
        in_order[by_worker] = np.arange(counts[0])
        name = calls.names[calls.what[rows[0]]]
        if is_rooted(name) if self._one_clock else self._in_lock_step(rows[by_worker]):
            return in_order
        # But they may be in subgroups, or their profiles may begin at different calls.
        by_time = self._ending_together(rows)
        sizes = np.bincount(by_time)[by_time]
        is_regular = ((sizes == np.median(sizes)) & (sizes > 1)).mean() >= _MOSTLY
        return by_time if is_regular else in_order

    def _in_lock_step(self, rows: Ints) -> bool:
        """Whether the calls in each column end together, but for an offset in each row's clock."""
        start, end = self._calls.start[rows], self._calls.end[rows]
        offsets = end - end[0]
        skew = np.median(offsets, axis=1, keepdims=True)
        agree = np.abs(offsets - skew) <= (end - start).min(axis=0) + _SLACK_NS
        return bool(np.abs(skew).max() <= _USUAL_SKEW_NS and agree.mean() >= _MOSTLY)

    def _ending_together(self, rows: Ints) -> Ints:
        """Partners overlap, and their ends differ by no more than the data takes to move."""
        calls = self._calls
        order = calls.end[rows].argsort(kind="stable")
        columns = (
            column[rows[order]].tolist() for column in (calls.worker, calls.start, calls.end)
        )
        members: set[int] = set()
        number, first_end, shortest, numbers_ = -1, 0, 0, []
        for worker, start, end in zip(*columns, strict=True):
            shortest = min(shortest, end - start)
            near = max(start, end - shortest) <= first_end + _SLACK_NS
            if not (members and near) or worker in members:
                number, first_end, shortest, members = number + 1, end, end - start, set()
            members.add(worker)
            numbers_.append(number)
        found = np.empty(len(rows), np.int64)
        found[order] = numbers_
        return found

    def _by_meetings(self, meeting: Ints, paired: Flags) -> None:
        calls, facts = self._calls, self._run.trace.metadata
        size = pick(np.bincount(meeting[meeting >= 0]), meeting, 0)
        if not len(rows := np.flatnonzero(size > 1)):
            return
        meeting, worker, size = meeting[rows], calls.worker[rows], size[rows]
        self.skew = self._skew(rows, meeting, paired[rows])
        skew = self.skew[worker]
        start, end = calls.start[rows] - skew, calls.end[rows] - skew
        # Whoever enters after a rank has left is not whom it waited for.
        times = np.unique(np.r_[start, end], return_inverse=True)[1]
        entered, left = np.split(np.tile(meeting, 2) * len(times) + times, 2)
        order = entered.argsort(kind="stable")
        last = order[entered[order].searchsorted(left, "right") - 1]
        self._note(rows, start[last] + skew, worker[last])
        everyone = (facts.world_size or 0) <= len(facts.ranks)
        listed = np.array([_group_size(name) for name in calls.names])[calls.what[rows]]
        self.split[rows] = np.where(listed > 0, size >= listed, everyone)

    def _skew(self, rows: Ints, meeting: Ints, paired: Flags) -> Ints:
        """The clocks of nodes differ by milliseconds, but partners finish at the same instant."""
        calls, workers = self._calls, len(self._run.workers)
        together = ~np.array(list(map(is_rooted, calls.names)), bool)[calls.what[rows]]
        if self._one_clock or not together.any():
            return np.zeros(workers, np.int64)
        if (together & ~paired).any():
            together &= ~paired
        rows, meeting = rows[together], meeting[together]
        (usual,) = quantiles(meeting, calls.end[rows], int(meeting.max()) + 1, 0.5)
        (skew,) = quantiles(calls.worker[rows], calls.end[rows] - usual[meeting], workers, 0.5)
        return np.asarray(np.nan_to_num(skew).astype(np.int64))

    def _by_messages(
        self, rows: Ints, sender: Ints, receiver: Ints, sent: Ints, received: Ints
    ) -> None:
        """A receiver waits for the send. A blocked sender waits for the receiver to turn up."""
        calls = self._calls
        rows = rows[calls.end[rows] > calls.start[rows]]
        receiving = self._call_at(rows, receiver, received)
        self._note(receiving, sent, sender)
        turned_up = np.where(receiving >= 0, calls.start[receiving], sent)
        for time in (sent + 1, received):
            self._note(self._call_at(rows, sender, time), turned_up, receiver)

    def _call_at(self, rows: Ints, worker: Ints, time: Ints) -> Ints:
        """Which of these calls each worker was in just before each time."""
        calls, found = self._calls, np.full(len(time), NOWHERE)
        of_worker = {who: rows[some] for (who,), some in groups(calls.worker[rows])}
        for (who,), asked in groups(worker):
            mine = of_worker.get(who, rows[:0])
            mine = mine[calls.start[mine].argsort(kind="stable")]
            call = pick(mine, calls.start[mine].searchsorted(time[asked]) - 1)
            found[asked] = np.where(time[asked] <= calls.end[call] + _SLACK_NS, call, NOWHERE)
        return found

    def _note(self, rows: Ints, arrival: Ints, partner: Ints) -> None:
        rows, arrival, partner = (each[rows >= 0] for each in (rows, arrival, partner))
        self.split[rows] = True
        waited = (arrival > self.arrival[rows]) & (arrival <= self._calls.end[rows])
        order = np.flatnonzero(waited & (partner >= 0))
        order = order[arrival[order].argsort(kind="stable")]  # the latest is written last
        self.arrival[rows[order]], self.late[rows[order]] = arrival[order], partner[order]


def _group_size(name: str) -> int:
    """Of a collective such as `allreduce [0, 1]`, or else 0."""
    ranks = re.search(r"\[[\d, ]+\]$", name)
    return ranks[0].count(",") + 1 if ranks else 0
