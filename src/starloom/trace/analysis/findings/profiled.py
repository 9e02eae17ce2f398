"""Findings on a profiled program: each reports one kind of cause of its workers' idle time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from starloom.trace.analysis.causes import KINDS, Cause, largest_first
from starloom.trace.analysis.findings import speed
from starloom.trace.analysis.findings.base import NOTABLE, Finding, heaviest_names
from starloom.trace.analysis.findings.lateness import Lateness
from starloom.trace.analysis.findings.remedies import remedy
from starloom.trace.analysis.gil import MANY_TASKS, SMALL_NS
from starloom.trace.analysis.measurements import Analysis
from starloom.trace.analysis.profiled import ProfiledTime
from starloom.trace.analysis.spans import NEVER, Spans
from starloom.trace.model import known, numbers
from starloom.trace.text import counted, ns_text, short, size

_Times = dict[Cause, float]

# For causes that a span's own name shows: the finding's kind and title. Less is asked of them.
_PLAIN = {
    "data_loader": ("data_loader", "The data loader is too slow"),
    "synchronisation": ("early_wait", "The host waits for the device before it goes on"),
    "allocation": ("allocation", "Allocating memory stalls the run"),
    "driver": ("slow_driver", "Calls to the device's driver are slow"),
    "compilation": ("compilation", "Compiling stalls the run"),
    "io": ("io", "Reading and writing files stalls the run"),
    "garbage_collection": ("garbage_collection", "Garbage collection stalls the run"),
    "sleep": ("sleep", "The program sleeps"),
}
_PLAINLY_NOTABLE = 0.1
_PYTORCHS_OWN = r"\bbackward\b|Backward|Optimizer\.|^aten::(cudnn|miopen|_foreach)"  # not movable
_MOVING = ("copy", "network", "communication")


class ProfiledFindings:
    """`lost` is all workers' time by cause, with waits for late ranks charged to theirs."""

    def __init__(self, analysis: Analysis, time: ProfiledTime) -> None:
        self._analysis, self._run, self._time = analysis, analysis.run, time
        self._workers = len(self._run.workers)
        self._least = NOTABLE * self._run.makespan * self._workers
        self._behind = 0.0
        self._lost = defaultdict[Cause, float](float)
        self._lost.update({c: lost for c, lost in time.idle.items() if c.late is None})

    def __iter__(self) -> Iterator[Finding | None]:
        yield self._late_rank()
        # An unknown tool's "ranks" may be any containers, which need not share work.
        if self._run.tool and self._same_cycles() and not self._time.evidence.meetings.split.any():
            yield speed.straggling_rank(self._analysis)
        yield self._moving()
        yield from map(self._plain, _PLAIN)
        yield from self._host()
        yield self._other_device()
        yield self._blocked()

    def _same_cycles(self) -> bool:
        """A rank whose files lack a cycle only seems to have less work."""
        counts = Counter(numbers(self._run.trace.windows["rank"]).tolist())
        return len({max(counts[rank], 1) for rank in self._run.ranks}) == 1

    def _of(self, *kinds: str) -> _Times:
        return {cause: lost for cause, lost in self._lost.items() if cause.kind in kinds}

    def _finding(
        self, kind: str, title: str, times: _Times, evidence: str, advice: str, **facts: Any
    ) -> Finding:
        names = [name for name, _ in _heaviest(times) if name]
        cost = sum(times.values()) / self._workers / 1e9
        return Finding(kind, title, evidence, advice, cost, {"names": names, **facts})

    def _stood(self, times: _Times) -> str:
        who = "device" if self._run.streams else "process"
        lost = ns_text(sum(times.values()) / self._workers)
        if self._workers == 1:
            return f"The {who} computed nothing for {lost}"
        return f"Each {who} computed nothing for {lost} on average"

    def _late_rank(self) -> Finding | None:
        """It also settles `_lost`, so it runs first."""
        run, lateness = self._run, Lateness(self._time)
        for cause, lost in lateness.behind.items():
            self._lost[cause._replace(late=None)] += lost
        self._behind = sum(lateness.behind.values())
        culprits = lateness.culprits()
        take_turns = len(culprits) > self._workers / 2
        mine = {
            (late, cause): lost
            for (late, cause), lost in lateness.held_up.items()
            if (
                KINDS[cause.kind][0] in ("computing", "unexplained")
                if take_turns
                else late in culprits
            )
        }
        waiters = self._workers - (1 if take_turns else len(culprits))
        cost = min(sum(mine.values()) / max(waiters, 1), lateness.anyone_waiting)
        reported = cost >= NOTABLE * run.makespan
        doing = defaultdict[Cause, float](float)
        for (late, cause), lost in lateness.held_up.items():
            if not (reported and (late, cause) in mine):
                self._lost[cause] += lost
            else:
                doing[cause] += lost
                self._lost[cause] -= lateness.own[late, cause]
        if not reported:
            return None
        kinds = defaultdict[str, float](float)
        for cause, lost in doing.items():
            kinds[cause.kind] += lost
        kind, most = largest_first(kinds)[0]
        spans = {cause: lost for cause, lost in doing.items() if cause.kind == kind}
        calls = {c: lost for c, lost in self._time.idle.items() if c.late in culprits}
        who, share = self._who(culprits), f"{most / sum(doing.values()):.0%}"
        evidence = f"The others waited {ns_text(cost)} for {who}, {_listed(calls)}. "
        facts: dict[str, Any] = {
            "rank": run.workers[culprits[0]].rank,
            "ranks": [run.workers[late].rank for late in culprits],
            "doing": kind,
            "names": [name for name, _ in _heaviest(spans) if name],
        }
        if kind == "host" and not facts["names"]:
            kind = "unknown"
        if kind == "unknown":
            evidence += f"The cause of {share} of its delay is unknown."
        else:
            inside = f", {_listed(spans)}" if facts["names"] else ""
            evidence += f"{share} of its delay went to {KINDS[kind][1]}{inside}."
        if kind == "computing" and (slowdown := speed.slowdown_of(self._analysis, culprits[0])):
            evidence += f" It took {slowdown:.1f} times as long as others for the same tasks."
            facts["slowdown"] = slowdown
        verb = "comes" if len(culprits) == 1 else "come"
        title = "Ranks take turns to come late" if take_turns else f"{who} {verb} late"
        topic = {"computing": "uneven_steps" if take_turns else "late_rank"}.get(kind, kind)
        title = title[0].upper() + title[1:]
        return Finding("straggling_rank", title, evidence, remedy(run, topic), cost / 1e9, facts)

    def _who(self, culprits: list[int]) -> str:
        workers = [self._run.workers[late] for late in culprits[:4]]
        more = f" and {len(culprits) - 4} more" if len(culprits) > 4 else ""
        if self._workers > len(self._run.ranks):
            return ", ".join(short(worker.name) for worker in workers) + more
        return f"rank{'s' * (len(culprits) > 1)} {', '.join(str(w.rank) for w in workers)}{more}"

    def _moving(self) -> Finding | None:
        run, times = self._run, self._of(*_MOVING, "late_rank")
        if sum(times.values()) < self._least:
            return None
        copying, moving, unsplit = (
            sum(self._of(*kinds).values()) / self._workers
            for kinds in (["copy"], ["network"], ["communication", "late_rank"])
        )
        evidence = f"{self._stood(times)}, {_listed(times)}."
        facts = {"waited_s": sum(times.values()) / 1e9}
        if copying >= moving + unsplit:
            copies = known(run.trace.transfers, "start", "end")
            moved, took = int(numbers(copies["bytes"]).sum()), Spans.of(*run.spans(copies)).total
            if moved and took:
                evidence += (
                    f" {counted(len(copies), 'transfer')} moved {size(moved)} in {ns_text(took)}, "
                    f"at {size(moved / took * 1e9)}/s."
                )
            is_pageable = any("Pageable" in (name or "") for name, _ in _heaviest(times))
            advice = f"{remedy(run, 'pageable')} " * is_pageable + remedy(run, "copy")
            title = "The run is bound by copies"
            return self._finding(
                "transfer_bound", title, times, evidence, advice, **facts, bytes=moved or None
            )
        advice = remedy(run, "network")
        if unsplit > 0.1 * moving:
            evidence += (
                f" For {ns_text(unsplit)} of that, it is unknown whether data moved or another "
                "rank came late, since the trace lacks the partners' calls."
            )
        elif self._behind <= 0.1 * moving * self._workers:
            evidence += " No rank was late for that time: it went to moving data."
        else:
            evidence += " That time went to moving data, or to waiting for ranks that were."
        if unsplit > moving:
            advice = (
                f"{remedy(run, 'communication')} If none is late: {advice[0].lower()}{advice[1:]}"
            )
        title = (
            "Ranks are blocked in communication"
            if unsplit > moving
            else "The run is bound by moving data between ranks"
        )
        facts |= {"moving_s": moving / 1e9, "unsplit_s": unsplit / 1e9}
        return self._finding("transfer_bound", title, times, evidence, advice, **facts)

    def _plain(self, cause: str) -> Finding | None:
        times = self._of(cause)
        if sum(times.values()) < self._least * _PLAINLY_NOTABLE / NOTABLE:
            return None
        evidence = f"{self._stood(times)}, while the program was {_listed(times)}."
        if cause == "synchronisation" and self._run.streams:
            evidence = (
                f"{self._stood(times)}, {_listed(times)}. The host waited until the device had "
                "run out of work, and only then prepared more."
            )
        elif cause == "synchronisation":
            cause = "unseen_device"
        kind, title = _PLAIN.get(cause, _PLAIN["synchronisation"])
        return self._finding(kind, title, times, evidence, remedy(self._run, cause))

    def _host(self) -> Iterator[Finding]:
        """Short gaps are the price of each call. It matters if calls are tiny, or the host slow."""
        run, times, gaps = self._run, self._of("host"), self._of("launch", "overhead")
        small = (run.duration < SMALL_NS) & ~run.collective
        if small.sum() >= MANY_TASKS and self._mostly_before(small):
            if sum(gaps.values()) >= self._least:
                names, phrase = heaviest_names(run, small, np.ones(small.sum()))
                median = float(np.median(run.duration[small]))
                noun = "kernel" if run.streams else "operator"
                evidence = (
                    f"{small.sum():,} of {counted(len(run), noun)} are tiny, with a median of "
                    f"{ns_text(median)}: mostly {phrase}. {self._stood(gaps)} in the short gaps "
                    f"between {noun}s."
                )
                facts = {"tasks": names, "count": int(small.sum()), "median_s": median / 1e9}
                title, advice = f"{noun.capitalize()}s are too small", remedy(run, "launch")
                yield self._finding("small_tasks", title, gaps, evidence, advice, **facts)
            gaps = {}
        pauses, short_gaps = sum(times.values()), sum(gaps.values())
        if pauses + short_gaps < self._least:
            return
        evidence = f"{self._stood(times | gaps)}."
        if short_gaps > 0.2 * pauses:
            noun = "kernel" if run.streams else "operator"
            evidence += (
                f" {ns_text(short_gaps / self._workers)} of that is gaps of under 1 ms, in which "
                f"the program was still preparing the next {noun}."
            )
        named = {cause: lost for cause, lost in times.items() if cause.name}
        unnamed = pauses - sum(named.values())
        if sum(named.values()) > 0.2 * (short_gaps + unnamed):
            lost = ns_text(sum(named.values()) / self._workers)
            evidence += f" For {lost} of it the program was {_listed(named)}."
        if unnamed > 0.2 * (pauses + short_gaps):
            evidence += (
                f" For {ns_text(unnamed / self._workers)} of it the program was slow to call, and "
                "what it did instead is unknown."
            )
        topic = "launch" if short_gaps > pauses else "unknown" if 2 * unnamed > pauses else "host"
        title = "The host is too slow" if run.streams else "The program is slow between operators"
        region = _heaviest(named)[0][0] if topic == "host" else None
        if region and run.tool == "pytorch" and re.search(_PYTORCHS_OWN, region):
            topic = "framework"
        advice = remedy(run, topic)
        yield self._finding("slow_submitter", title, times | gaps, evidence, advice, region=region)

    def _mostly_before(self, small: Any) -> bool:
        """Whether most time in short gaps is gaps that are tiny themselves, before these tasks."""
        run, near, total = self._run, 0.0, 0.0
        for timeline, rows in zip(self._time.timelines, run.rows_of_worker, strict=True):
            gaps = self._time.evidence.only(timeline, "launch", "overhead").spans
            starts = run.start[rows[small[rows]]]
            tiny = gaps - gaps.longer_than(2 * SMALL_NS)
            near += (tiny & Spans.of(starts - 2 * SMALL_NS, starts)).total
            total += gaps.total
        return 2 * near > total

    def _other_device(self) -> Finding | None:
        if sum((times := self._of("other_device")).values()) < 1.5 * self._least:
            return None
        evidence = f"{self._stood(times)}, while another device of the same process computed."
        advice = remedy(self._run, "other_device")
        return self._finding("serial_chain", "Devices take turns", times, evidence, advice)

    def _blocked(self) -> Finding | None:
        """Waiting for a worker that computes is no loss."""
        time, working = self._time, NEVER
        if sum(self._of("blocked").values()) < self._least:
            return None
        for timeline in time.timelines:
            working |= timeline.where(~time.labels.are(timeline.labels, "blocked", "unknown")).spans
        times = defaultdict[Cause, float](float)
        for timeline in time.timelines:
            pieces = time.evidence.only(timeline, "blocked") & ~working
            for cause, lost in time.labels.totals(pieces.labels, pieces.lengths):
                times[cause] += lost
        if sum(times.values()) < self._least:
            return None
        evidence = f"{self._stood(times)}, {_listed(times)}, and nothing else in the trace ran."
        title = "The program waits for something outside the trace"
        return self._finding("blocked", title, times, evidence, remedy(self._run, "blocked"))


def _heaviest(times: _Times) -> list[tuple[str | None, float]]:
    totals = defaultdict[str | None, float](float)
    for cause, lost in times.items():
        totals[cause.name] += lost
    ranked = largest_first(totals)
    return [(name, lost) for name, lost in ranked[:3] if lost >= 0.2 * ranked[0][1]]


def _listed(times: _Times) -> str:
    total, heaviest = sum(times.values()), _heaviest(times)
    if len(heaviest) == 1 and heaviest[0][1] > 0.95 * total:
        return f"in {short(heaviest[0][0] or 'unnamed calls', 90)}"
    shares = (f"{short(name or 'unnamed calls', 90)} ({t / total:.0%})" for name, t in heaviest)
    return f"in {', '.join(shares)}"
