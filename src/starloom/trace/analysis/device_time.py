"""Why a device was idle, from its copies, its collectives and the threads that launch kernels."""

from typing import NamedTuple

import numpy as np

from starloom.trace.analysis.causes import Cause
from starloom.trace.analysis.evidence import OWN_WORK, Evidence, Ledger
from starloom.trace.analysis.host import LONG_NS
from starloom.trace.analysis.spans import Spans
from starloom.trace.analysis.stretches import Stretches
from starloom.trace.arrays import NOWHERE, Flags, Ints, find, groups, pick
from starloom.trace.schemas import SUBMITTER

_LATENCY_NS = 50_000  # the most that a launched kernel needs to start on a free device
_OVERLAP_NS = 5_000  # a kernel may seem to start this long before what it follows has ended


class _Thread(NamedTuple):
    number: int
    activities: Stretches
    long_calls: Stretches


class _Gaps(NamedTuple):
    """For each kernel, the idle time before it until its launch. The last is after all kernels."""

    since: Ints
    until: Ints
    launch_is_known: Flags
    prompt: Flags  # it started once it was launched, so nothing else held it up
    thread: Ints

    def spans(self, chosen: Flags | slice = slice(None)) -> Spans:
        return Spans.of(self.since[chosen], self.until[chosen])


class Devices:
    """Those of one rank, which share its host."""

    def __init__(self, evidence: Evidence, rank: int, members: list[int]) -> None:
        self._evidence = evidence
        run, host = evidence.run, evidence.host
        self._host_rows = rows = evidence.lane(rank, SUBMITTER)
        self._threads = [
            _Thread(number, host.activities(rows[some]), host.long_calls(rows[some]))
            for (number,), some in groups(host.thread[rows])
        ]
        kernels = run.rows_of(members)
        self._any_computing = run.occupied(kernels[~run.collective[kernels]])

    def attribute(self, index: int, ledger: Ledger) -> None:
        """The strongest evidence goes first."""
        evidence, run = self._evidence, self._evidence.run
        rows = run.rows_of_worker[index]
        rows = rows[run.start[rows].argsort(kind="stable")]
        computing = rows[~run.collective[rows]]
        busy = run.occupied(computing)
        ledger.claim_as("computing", busy)

        gaps = self._gaps(rows, busy)
        late, maybe_late = gaps.spans(gaps.launch_is_known), gaps.spans()
        launchers = set(np.unique(gaps.thread).tolist())
        drivers = [each for each in self._threads if each.number in launchers] or self._threads
        own = [gaps.spans(np.isin(gaps.thread, (each.number, NOWHERE))) for each in drivers]
        activity = Stretches.joined(t.activities & s for t, s in zip(drivers, own, strict=True))
        named = Stretches.joined(t.long_calls & s for t, s in zip(drivers, own, strict=True))
        ledger.claim(evidence.only(activity, *OWN_WORK), gaps.spans(gaps.prompt))

        def holding_up(starts: Ints, ends: Ints) -> Ints:
            """A kernel that starts during a copy or a collective was not waiting for it."""
            kernel = np.asarray(run.start[computing].searchsorted(ends - _OVERLAP_NS) - 1)
            return np.maximum(starts, pick(run.start[computing], kernel, 0))

        copies, calls, mine = (
            evidence.copies(index),
            evidence.calls,
            evidence.calls_of_worker[index],
        )
        ledger.claim(Stretches.outermost(holding_up(*copies[:2]), *copies[1:]))
        for some, within in ((~calls.on_host[mine], None), (calls.on_host[mine], maybe_late)):
            starts = holding_up(calls.start[mine[some]], calls.end[mine[some]])
            ledger.claim(evidence.communicating(mine[some], starts), within)

        ledger.claim(evidence.only(activity, *OWN_WORK, "sleep", "allocation"))
        ledger.claim_as("other_device", ledger.free.longer_than(LONG_NS) & self._any_computing)
        ledger.claim(activity)

        # Where the launching thread shows nothing, it may be waiting for another.
        long = (ledger.free & maybe_late).longer_than(LONG_NS)
        unnamed = long - named.spans
        for thread in self._threads:
            ledger.claim(evidence.only(thread.activities, *OWN_WORK), unnamed)
        named = Stretches.joined([named & long, *(each.long_calls & unnamed for each in drivers)])
        self._after_synchronising(ledger, drivers, busy, late | named.spans, named)
        ledger.claim(named)
        ledger.claim_as("launch", late - long)
        ledger.claim(Stretches.outermost(*copies))
        ledger.claim(evidence.communicating(mine, calls.start[mine]))
        ledger.claim_as("host", late)
        ledger.claim_as("overhead", ledger.free - ledger.free.longer_than(_LATENCY_NS))

    def _gaps(self, rows: Ints, busy: Spans) -> _Gaps:
        run, host = self._evidence.run, self._evidence.host
        start, submitted = run.start[rows], run.submitted[rows]
        is_known = run.submission_is_known[rows]
        launches = self._host_rows[host.is_launch[self._host_rows]]
        call = np.where(is_known, pick(launches, find(host.start[launches], submitted)), NOWHERE)
        launched = np.minimum(np.maximum(pick(host.end, call, 0), submitted), start)
        until = np.r_[np.where(is_known, launched, start), run.makespan]
        start = np.r_[start, run.makespan]
        # Before its first event, a rank may not have been recording yet.
        recording = max(int(host.start[self._host_rows].min(initial=start[0])), 0)
        computed = pick(busy.ends, np.asarray(busy.starts.searchsorted(start) - 1), 0)
        since = np.maximum(computed, np.r_[recording, start[:-1]])
        prompt = np.r_[(start - until)[:-1] <= 2 * _LATENCY_NS, False]
        thread = np.r_[pick(host.thread, call), NOWHERE]
        return _Gaps(since, until, np.r_[is_known, False], prompt, thread)

    def _after_synchronising(
        self, ledger: Ledger, threads: list[_Thread], busy: Spans, late: Spans, named: Stretches
    ) -> None:
        """A host that waited for the device would otherwise have been that far ahead of it.

        So the wait is to blame for as much of the idle time that follows, up to the next wait.
        """
        evidence, labels = self._evidence, self._evidence.labels
        waits = Stretches.joined(
            evidence.only(thread.activities, "synchronisation", "copy") for thread in threads
        )
        late &= ledger.free
        lead = busy.within(waits.starts, waits.ends)
        waits, lead = waits.where(lead > _LATENCY_NS), lead[lead > _LATENCY_NS]
        if not (len(waits) and late):
            return
        passed = np.cumsum(late.ends - late.starts)
        used_up = (late.within(waits.ends * 0, waits.ends) + lead).round().astype(np.int64)
        at = np.minimum(passed.searchsorted(used_up), len(late) - 1)
        until = np.minimum(late.ends[at] - (passed[at] - used_up), np.r_[waits.starts[1:], 2**62])
        after = Stretches.outermost(waits.ends, until, waits.labels) & late
        both, which = named.cut(after.starts, after.ends)

        def cause(wait: int, then: int = NOWHERE) -> Cause:
            more = "" if then == NOWHERE else f", then {labels.causes[then].name}"
            return Cause("synchronisation", f"{labels.causes[wait].name}{more}")

        ledger.claim(both.labelled(labels.each(cause, after.labels[which], both.labels)))
        ledger.claim(after.labelled(labels.each(cause, after.labels)))
