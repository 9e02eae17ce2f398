"""Puts every rank on one clock: first from the barriers, then from the messages."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from starloom.trace.arrays import Array, groups
from starloom.trace.errors import TraceError
from starloom.trace.model import Note, Trace
from starloom.trace.plausibility import MAX_SHIFT_NS

HOUR_NS = 3600 * 10**9


@dataclass
class Clock:
    """Maps a rank's own times to common ones."""

    offset: int
    # The offset changes linearly between barriers, and holds outside them.
    barriers: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    drifts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # The repair adds `delays[i]` from the aligned time `steps[i - 1]` on.
    steps: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    delays: Array = field(default_factory=lambda: np.zeros(1, np.int64))

    def align(self, times: Array) -> Array:
        aligned = times + self.offset
        if self.drifts.any():
            since = self.barriers[0]  # a float can't hold a whole clock reading
            drift = np.interp(times - since, self.barriers - since, self.drifts)
            aligned += np.rint(drift).astype(np.int64)
        return aligned

    def delay(self, aligned: Array) -> Array:
        if not len(self.steps):
            return self.delays
        return self.delays[np.searchsorted(self.steps, aligned, side="right")]

    def at(self, time: int) -> int:
        return int(self.align(np.array([time]))[0])


def align(traces: Sequence[Trace], notes: list[Note]) -> list[Clock]:
    """A clock for each trace, on which the first of them starts at zero."""
    if len(traces) == 1:
        return [Clock(-traces[0].metadata.start_ns)]
    clocks = _from_barriers(traces)
    if not clocks:
        for at, trace in enumerate(traces):
            if trace.metadata.unix_ns is not None and not trace.metadata.simulated:
                clocks[at] = Clock(trace.metadata.unix_ns)
    guessed = [at for at in range(len(traces)) if at not in clocks]
    known = next(iter(clocks), 0)
    start = traces[known].metadata.start_ns
    offset = clocks[known].offset if clocks else 0
    for at in guessed:
        # Readings within an hour of each other most likely come from the same clock.
        apart = start - traces[at].metadata.start_ns
        clocks[at] = Clock(offset if abs(apart) < HOUR_NS else offset + apart)
    if guessed and not traces[0].metadata.simulated:
        ranks = describe_ranks([rank for at in guessed for rank in traces[at].metadata.ranks])
        message = f"No clock synchronisation was recorded for {ranks}, so times may be offset."
        notes.append(Note("unaligned", message))
    trusted = clocks.keys() - guessed or guessed
    origin = min(clocks[at].at(traces[at].metadata.start_ns) for at in trusted)
    for at, clock in clocks.items():
        clock.offset -= origin
        facts = traces[at].metadata
        require_plausible(facts.ranks, facts.start_ns + clock.offset, *clock.drifts.tolist())
    return [clocks[at] for at in range(len(traces))]


def require_plausible(ranks: Sequence[int], *shifts: int) -> None:
    if max(map(abs, shifts)) >= MAX_SHIFT_NS:
        raise TraceError(
            f"The clock of {describe_ranks(ranks)} is over a year from the others, so a file is "
            "damaged or from another run."
        )


def _from_barriers(traces: Sequence[Trace]) -> dict[int, Clock]:
    own: dict[int, dict[int, int]] = {}  # by barrier, then by trace
    measured: dict[tuple[int, int], int] = {}
    for at, trace in enumerate(traces):
        for row in trace.clock_syncs.to_pylist():
            own.setdefault(row["barrier"], {})[at] = row["time"]
            if row["reference"] is not None:
                measured[row["barrier"], at] = row["reference"]

    points: dict[int, list[tuple[int, int]]] = {}
    common: dict[int, int] = {}

    def longest_run(barrier: int, among: Mapping[int, int]) -> int:
        return max(own[barrier][at] - traces[at].metadata.start_ns for at in among)

    first = min(own, default=0)
    for barrier, times in sorted(own.items()):
        references = [measured[barrier, at] for at in times if (barrier, at) in measured]
        common[barrier] = min(references) if references else longest_run(barrier, times)
        if not references and times.keys() <= own[first].keys():
            # If the rank that started first has lost this barrier, its lead still counts.
            common[barrier] += common[first] - longest_run(first, times)
        for at, time in times.items():
            point = time, measured.get((barrier, at), common[barrier])
            so_far = points.setdefault(at, [])
            if not so_far or (point[0] > so_far[-1][0] and point[1] > so_far[-1][1]):
                so_far.append(point)
    return {at: _through(each, traces[at].metadata.max_drift) for at, each in points.items()}


def _through(points: Sequence[tuple[int, int]], max_drift: float | None) -> Clock:
    times, common = np.array(points, np.int64).T
    changes = np.diff(common - times)
    if max_drift is not None:
        # In a short run, the noise of synchronising would pass for drift, and stretch the tasks.
        limits = (np.diff(times) * max_drift).astype(np.int64)
        changes = np.clip(changes, -limits, limits)
    return Clock(int(common[0] - times[0]), times, np.append(0, np.cumsum(changes)))


def repair(
    clocks: Mapping[int, Clock], sender: Array, receiver: Array, sent: Array, received: Array
) -> None:
    """Delays ranks, as little as will do, until no message arrives before it was sent."""
    # A message keeps at least 1 ns, unless it was recorded with none.
    lack = sent - received + (sent != received)
    ranks = np.array(sorted(clocks))
    delays = _whole_rank_delays(
        len(ranks), np.searchsorted(ranks, sender), np.searchsorted(ranks, receiver), lack
    )
    if delays is None:
        _delay_from_each_receive(clocks, sender, receiver, sent, received, lack)
    else:
        for rank, delay in zip(ranks.tolist(), delays, strict=True):
            clocks[rank].delays = np.array([delay])


def _whole_rank_delays(count: int, sender: Array, receiver: Array, lack: Array) -> Array | None:
    """One delay per rank, which distorts nothing within it. None if no such delays exist.

    Each message asks that delay[receiver] >= delay[sender] + lack: longest paths, by Bellman-Ford.
    """
    pairs, pair = np.unique(sender * count + receiver, return_inverse=True)
    worst = np.full(len(pairs), np.iinfo(np.int64).min)
    np.maximum.at(worst, pair, lack)
    sender, receiver = np.divmod(pairs, count)
    delays = np.zeros(count, np.int64)
    for _ in range(count):
        needed = delays[sender] + worst
        if (needed <= delays[receiver]).all():
            return delays
        np.maximum.at(delays, receiver, needed)
        if delays.min() > 0:  # the least solution leaves some rank where it is
            break
    return None


def _delay_from_each_receive(
    clocks: Mapping[int, Clock],
    sender: Array,
    receiver: Array,
    sent: Array,
    received: Array,
    lack: Array,
) -> None:
    """Replays the messages on logical clocks: an early receive delays the rest of its rank."""
    count = len(sent)
    time = np.concatenate([received, sent])  # so event i is a receive, and count + i its send
    pending = {
        rank: deque(events[np.argsort(time[events], kind="stable")].tolist())
        for (rank,), events in groups(np.concatenate([receiver, sender]))
    }
    steps: dict[int, dict[int, int]] = {rank: {} for rank in pending}
    delay = dict.fromkeys(pending, 0)
    needs: dict[int, int] = {}  # the delay that each message in flight asks of its receiver
    waiting: dict[int, int] = {}  # the rank that has stopped at each message not yet sent
    runnable = list(pending)
    while runnable or waiting:
        if not runnable:
            # Ranks wait for each other in a circle. No clock explains that, so give up on one.
            message = next(iter(waiting))
            seen = set()
            while message not in seen:
                seen.add(message)
                message = pending[int(sender[message])][0]
            needs[message] = 0
            runnable.append(waiting.pop(message))
        rank = runnable.pop()
        events = pending[rank]
        while events:
            event = events[0]
            if event >= count:
                needs[event - count] = delay[rank] + int(lack[event - count])
                if event - count in waiting:
                    runnable.append(waiting.pop(event - count))
            elif event not in needs:
                waiting[event] = rank
                break
            elif (needed := needs.pop(event)) > delay[rank]:
                delay[rank] = steps[rank][int(time[event])] = needed
            events.popleft()
    for rank, each in steps.items():
        clocks[rank].steps = np.array(list(each), np.int64)
        clocks[rank].delays = np.array([0, *each.values()], np.int64)


def describe_ranks(ranks: Sequence[int]) -> str:
    """For example, 'ranks 1, 4-127'."""
    ordered = np.array(sorted(ranks))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
    return describe_runs([(int(run[0]), int(run[-1])) for run in runs])


def describe_runs(runs: Sequence[tuple[int, int]]) -> str:
    parts = [f"{first}" if first == last else f"{first}-{last}" for first, last in runs[:20]]
    several = runs[0][0] < runs[-1][1]
    return f"rank{'s' * several} {', '.join(parts)}{'...' * (len(runs) > 20)}"
