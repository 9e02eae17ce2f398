"""RVS's log lines, summary rows and JSON layout, for the scripts that read them."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from starloom.text import printable
from starloom.validate.plan import Action
from starloom.validate.results import Report, Result
from starloom.validate.session import Listener
from starloom.validate.traffic import rvs_forms

RESULT, ERROR, INFO, DEBUG, TRACE = range(1, 6)
DEFAULT_LEVEL = ERROR

_LEVELS = ("", "RESULT", "ERROR", "INFO", "DEBUG", "TRACE")
_WORDS = {"passed": "PASS", "skipped": "SKIP"}  # anything else is FAIL


def _has_verdict(action: Action, result: Result) -> bool:
    """A device that failed before any figure gets one, with 0, for scripts that look for FALSE."""
    return result.status in ("passed", "failed") or result.figure(action) is not None


def _judged_figure(action: Action, result: Result, best: bool) -> float:
    samples = result.samples(action)
    return max(samples) if best and samples else result.figure(action) or 0


class Log(Listener):
    def __init__(self, level: int, outputs: Sequence[Callable[[str], None]], best: bool) -> None:
        self._level, self._outputs, self._best = level, outputs, best
        self._lock = threading.Lock()

    def line(self, level: int, message: str) -> None:
        if level <= self._level:
            seconds, micros = divmod(time.monotonic_ns() // 1000, 10**6)
            self._write(f"[{_LEVELS[level]:<6}] [{seconds:6}.{micros:06}] {printable(message)}")

    def _write(self, text: str) -> None:
        with self._lock:
            for write in self._outputs:
                write(text + "\n")

    def started(self, action: Action, results: Sequence[Result]) -> None:
        self.line(RESULT, f"Action name :{action.name}")
        self.line(RESULT, f"Module name :{action.module}")
        for result in results:
            self.line(INFO, f"{_prefix(action, result)} {result.device} is {result.name}")
        self.line(DEBUG, f"[{action.name}] {action.as_dict()}")

    def event(self, action: Action, result: Result, kind: str, value: Any) -> None:
        prefix = _prefix(action, result)
        if kind == "wrong":
            self.line(RESULT, f"{prefix} accu-check error {value}")
        elif kind == "interval":
            self.line(INFO if action.traffic else RESULT, f"{prefix} {_figure(action, value)}")
            self.line(TRACE, f"{prefix} {result.calls} calls so far in {result.seconds:.6f} s")
        elif action.module == "gst":
            self.line(RESULT, f"{prefix} {'Start' if kind == 'ramp' else 'End'} of GPU ramp up")

    def judged(self, action: Action, results: Sequence[Result]) -> None:
        for line in rvs_forms.lines(action, results):
            self.line(RESULT, line)
        for result in results:
            prefix = _prefix(action, result)
            rank = "" if result.rank is None else f" ({result.host} rank {result.rank})"
            if _has_verdict(action, result):
                self.line(RESULT, f"{prefix} {self._verdict(action, result)}{rank}")
                self.line(INFO, f"{prefix} {result.checks} checks; {result.health}{rank}")
            for reason in result.reasons:
                self.line(ERROR, f"{prefix} {result.status}: {reason}{rank}")
            if result.status == "failed" and result.rate is None and not result.completed:
                text = f"RVS-ERROR [{action.module.upper()}] [{action.name}] {result.reasons[0]}"
                print(printable(text + rank), file=sys.stderr, flush=True)

    def _verdict(self, action: Action, result: Result) -> str:
        word = "TRUE" if result.status == "passed" else "FALSE"
        figure = _figure(action, _judged_figure(action, result, self._best))
        if action.module == "gst":
            return f"{figure} Target GFLOPS: {int(action.target)} met: {word}"
        if action.module == "perf":
            return f"{figure} Target stress : {action.target:f} met :{word}"
        is_bare = action.module == "iet" or not action.is_timed
        return f"pass: {word}" if is_bare else f"{figure} pass: {word}"

    def summary(self, report: Report) -> None:
        if self._level < RESULT:
            return
        rows = [
            (printable(o.action.name), printable(o.action.module).upper(), _WORDS.get(o.status))
            for o in report.outcomes
        ]
        head, *body = (
            f"| {name:<32} | {module:<14} | {word or 'FAIL':<15} |"
            for name, module, word in [("Action Name", "Module", "Result"), *rows]
        )
        double, single = (f"+{rule * 69}+" for rule in "=-")
        self._write("\n".join([double, head, double, *body, single]))


def _prefix(action: Action, result: Result) -> str:
    if action.module == "perf":
        return f"[{action.name}] perf {result.gpu_id}"
    peer = f" [GPU:: {result.peer.gpu_id:5}]" if result.peer else ""
    return f"[{action.name}] [GPU:: {result.gpu_id:5}]{peer}"


def _figure(action: Action, value: float) -> str:
    forms = {
        "gst": f"GFLOPS {int(value)}",
        "perf": f"Gflops {value:f}",
        "iet": f"Power(W) {value:f}",
    }
    return forms.get(action.module, f"GBps {value:f}")


def as_json(report: Report, best: bool) -> dict[str, Any]:
    layout: dict[str, Any] = {"version": "1.0"}
    for outcome in report.outcomes:
        action = outcome.action
        for result in outcome.results:
            if _has_verdict(action, result):
                record = _record(action, result, _judged_figure(action, result, best))
                records = layout.setdefault(action.module, {}).setdefault(action.name, [])
                records += [record | own for own in rvs_forms.records(action, result)]
    return layout


def _record(action: Action, result: Result, figure: float) -> dict[str, str]:
    if action.module == "iet":
        figures = {"target_power": f"{action.target:f}", "average power": f"{figure:f}"}
    elif action.gemm:
        figures = {"target": str(int(action.target)), "gflops": str(int(figure))}
    else:
        figures = {} if action.traffic else {"gbps": f"{figure:f}"}
    record = {
        "gpu_id": str(result.gpu_id),
        "gpu_index": str(result.index),
        **({} if action.traffic else {"dtype": action.type or ""}),
        **figures,
        "pass": "true" if result.status == "passed" else "false",
    }
    if result.rank is not None:
        record |= {"host": result.host, "rank": str(result.rank)}
    return record | ({"err": "; ".join(result.reasons)} if result.reasons else {})
