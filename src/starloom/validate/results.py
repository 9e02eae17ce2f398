"""What was measured, and the report of a whole run."""

import math
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from starloom.energy import Health
from starloom.validate.plan import Action

FORMAT_VERSION = 1


@dataclass
class Part:
    """A kernel of babel, a block size of pebb or pbqt, or a test of mem. Rates are in GB/s."""

    name: str
    calls: int = 0  # for mem, rounds
    moved: int = 0
    seconds: float = 0.0
    best: float | None = None
    worst: float | None = None
    wrong_checks: int = 0

    @property
    def rate(self) -> float | None:
        return self.moved / self.seconds / 1e9 if self.moved and self.seconds > 0 else None

    def add(self, calls: int, nbytes: int, seconds: float) -> None:
        self.calls, self.moved = self.calls + calls, self.moved + calls * nbytes
        self.seconds += seconds
        rate = calls * nbytes / max(seconds, 1e-9) / 1e9
        self.best, self.worst = max(rate, self.best or rate), min(rate, self.worst or rate)

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "correct": not self.wrong_checks,
            "gbytes_per_s": self.rate,
            "best_gbytes_per_s": self.best,
            "worst_gbytes_per_s": self.worst,
            "calls": self.calls,
            "seconds": self.seconds,
        }


class Peer(NamedTuple):
    """The device at the other end of a copy."""

    device: str
    hardware: str
    number: int  # its index
    gpu_id: int
    address: str | None


@dataclass
class Result:
    """One action on one device, once. Rates are in GFLOP/s or GB/s."""

    device: str
    name: str = ""
    hardware: str = ""
    threads: int | None = None
    index: int = 0
    gpu_id: int = 0
    host: str = ""
    rank: int | None = None  # None outside MPI
    repeat: int = 0
    address: str | None = None  # on the PCI bus
    company: int = 0  # other loads on this rank at the same time
    peer: Peer | None = None
    direct: bool | None = None  # whether copies to the peer go without a stop in host memory

    status: str = "running"  # until it is "passed", "failed", "skipped" or "interrupted"
    absent: bool = False  # the action names a device that is not there
    completed: bool = False  # the load ran to its end
    reasons: list[str] = field(default_factory=list)
    progress: float = 0.0

    calls: int = 0
    seconds: float = 0.0  # that those calls took
    work: int = 0  # of each call
    moved: int = 0  # bytes, by calls that differ in their work
    parts: list[Part] = field(default_factory=list)
    typical: float | None = None  # the rate if each call had taken its part's median time
    tested_bytes: int | None = None
    intervals: list[float] = field(default_factory=list)
    power: list[float] = field(default_factory=list)
    latency_s: float | None = None
    health: Health = field(default_factory=Health)
    run_s: float = 0.0
    verify_s: float = 0.0

    checks: int = 0
    wrong_checks: int = 0
    wrong: str | None = None  # the first
    max_error: float = 0.0

    history: float | None = None  # this device's usual figure
    siblings: float | None = None
    judged_by: str | None = None  # "target", "siblings" or "history"
    threshold: float | None = None
    violations: int = 0
    speed: str = "unrated"  # or "met", or "missed"
    straggler: bool = False

    @property
    def rate(self) -> float | None:
        work = self.moved or self.calls * self.work
        return work / self.seconds / 1e9 if self.seconds > 0 else None

    @property
    def watts(self) -> float | None:
        return statistics.fmean(self.power) if self.power else None

    @property
    def correct(self) -> bool | None:
        return self.wrong_checks == 0 if self.checks else None

    @property
    def place(self) -> str:
        ends = f"{self.device} to {self.peer.device}" if self.peer else self.device
        return ends if self.rank is None else f"{self.host} rank {self.rank} {ends}"

    def figure(self, action: Action) -> float | None:
        """What is judged, over the whole run."""
        return self.watts if action.module == "iet" else self.rate

    def of_siblings(self, action: Action) -> float:
        return (self.figure(action) or 0) / (self.siblings or 1)

    def samples(self, action: Action) -> list[float]:
        """The same for each interval."""
        return self.power if action.module == "iet" else self.intervals

    def as_dict(self, action: Action) -> dict[str, Any]:
        return {
            "device": self.device,
            "gflops": self.rate if action.gemm else None,
            "passed": self.status == "passed",
            "status": self.status,
            "reason": "; ".join(self.reasons) or None,
            "gbytes_per_s": None if action.gemm else self.rate,
            "watts": self.watts,
            "correct": self.correct,
            "max_error": self.max_error if self.checks and math.isfinite(self.max_error) else None,
            "intervals": self.samples(action),
            "health": asdict(self.health),
            "peer": self.peer and self.peer.device,
            "parts": [part.as_dict() for part in self.parts],
            **{name: getattr(self, name) for name in _AS_THEY_ARE},
        }


_AS_THEY_ARE = (
    *("speed", "judged_by", "threshold", "violations", "siblings", "history", "straggler"),
    *("calls", "seconds", "latency_s", "checks", "wrong_checks", "run_s", "verify_s"),
    *("name", "index", "gpu_id", "threads", "host", "rank", "repeat"),
    *("direct", "tested_bytes"),
)


@dataclass(eq=False)
class Outcome:
    action: Action
    results: list[Result] = field(default_factory=list)
    skipped: str | None = None  # why no device was tried
    last_repeat_decides: bool = False

    @property
    def deciding(self) -> list[Result]:
        last = self.results[-1].repeat if self.results else 0
        return [r for r in self.results if r.repeat == last or not self.last_repeat_decides]

    @property
    def status(self) -> str:
        found = {result.status for result in self.deciding} or {"skipped" if self.skipped else ""}
        order = ("failed", "interrupted", "passed", "skipped")
        return next((status for status in order if status in found), "not run")

    @property
    def reason(self) -> str | None:
        reasons = {f"{r.place}: {why}": None for r in self.deciding for why in r.reasons}
        return self.skipped or "; ".join(reasons) or None

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.action.name,
            "module": self.action.module,
            "supported": self.status != "skipped",
            "status": self.status,
            "reason": self.reason,
            **self.action.as_dict(),
            "results": [result.as_dict(self.action) for result in self.results],
        }


@dataclass
class Report:
    outcomes: list[Outcome]
    warnings: list[str]
    ranks: int = 1
    dry_run: bool = False
    strict: bool = False  # a skip fails the run
    interrupted: bool = False
    seconds: float = 0.0
    left_out: list[str] = field(default_factory=list)

    def drop_what_devices_lack(self) -> None:
        """The default suite promises only the types that there are, so it has no skips."""
        for outcome in [o for o in self.outcomes if o.action.family]:
            skipped = [result for result in outcome.results if result.status == "skipped"]
            reasons = [outcome.skipped] if outcome.skipped else [r.reasons[0] for r in skipped]
            self.left_out += [f"{outcome.action.name}: {why}" for why in dict.fromkeys(reasons)]
            if outcome.status == "skipped":
                self.outcomes.remove(outcome)
            outcome.results = [result for result in outcome.results if result.status != "skipped"]

    @property
    def counts(self) -> Counter[str]:
        """How many results have each status. An action that no device was given counts once."""
        counts = Counter(r.status for outcome in self.outcomes for r in outcome.deciding)
        counts.update(outcome.status for outcome in self.outcomes if not outcome.results)
        return counts

    @property
    def passed(self) -> bool:
        """A dry run passes unless it is strict and would skip something."""
        counts = self.counts
        if self.strict and counts["skipped"]:
            return False
        return self.dry_run or bool(counts["passed"] and not (counts["failed"] or self.interrupted))

    @property
    def stragglers(self) -> list[tuple[Action, Result]]:
        return [(o.action, r) for o in self.outcomes for r in o.results if r.straggler]

    @property
    def verdict(self) -> str:
        counts = self.counts
        no_skips = "; --strict allows no skips" if self.strict and counts["skipped"] else ""
        if self.dry_run:
            return f"DRY RUN: {counts['not run']} to run, {counts['skipped']} skipped{no_skips}"
        order = ("passed", "failed", "skipped", "interrupted", "not run")
        details = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
        results = [result for outcome in self.outcomes for result in outcome.deciding]
        timed = [
            r for outcome in self.outcomes if outcome.action.is_timed for r in outcome.deciding
        ]
        if unrated := sum(r.status == "passed" and r.speed == "unrated" for r in timed):
            details += f"; speed is unrated for {unrated}"
        if wrong := sum(r.status == "passed" and r.correct is False for r in results):
            details += f"; {wrong} passed by RVS's rule with WRONG results"
        if self.interrupted:
            return f"INTERRUPTED: {details}"
        if self.passed:
            return f"{'PASSED WITH SKIPS' if counts['skipped'] else 'PASSED'}: {details}"
        nothing = "" if counts["failed"] or counts["passed"] else "nothing was verified; "
        return f"FAILED: {nothing}{details}{no_skips}"

    def as_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "passed": None if self.dry_run else self.passed,
            "verdict": self.verdict,
            "skipped": self.counts["skipped"],
            "interrupted": self.interrupted,
            "seconds": self.seconds,
            "ranks": self.ranks,
            "stragglers": [
                {
                    "action": action.name,
                    **{name: getattr(result, name) for name in ("host", "rank", "device")},
                    "peer": result.peer and result.peer.device,
                    "of_siblings": result.of_siblings(action),
                }
                for action, result in self.stragglers
            ],
            "warnings": self.warnings,
            "left_out": self.left_out,
            "actions": [outcome.as_dict() for outcome in self.outcomes],
        }
