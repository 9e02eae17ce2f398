"""Says what each pending task is doing or waiting for."""

import sys
import threading
from enum import IntEnum
from types import CodeType, FrameType
from typing import Any, NamedTuple

from starloom.runtime.hooks import source_line
from starloom.text import printable

_MOST_LINES = 60
_AFTER, _IN = -1, 0  # an obstacle's mode; all others write


class State(IntEnum):
    """As in native/engine/task_state.hpp."""

    WAITING = 0
    READY = 1
    RUNNING = 2
    IN_FLIGHT = 3
    DEFERRED = 4


class Subject(NamedTuple):
    number: int
    is_program: bool
    is_internal: bool
    name: str | None
    code: CodeType | None
    instruction: int
    thread: int

    def brief(self) -> str:
        if self.is_program:
            return f"#{self.number} the program"
        if self.is_internal:
            return f"#{self.number} the runtime's {self.name or 'hand-over of a result'}"
        return f"#{self.number} {self.name}()"


class Obstacle(NamedTuple):
    first: Subject
    others: int
    mode: int
    label: str | None  # of the waiting task's argument


class Entry(NamedTuple):
    subject: Subject
    state: State
    worker: int
    predicted_s: float
    alike: int
    obstacles: list[Obstacle]


def read(census: list[tuple[Any, ...]]) -> list[Entry]:
    entries = []
    for subject, state, worker, predicted_s, alike, blockers in census:
        obstacles = [Obstacle(Subject(*first), *rest) for first, *rest in blockers]
        entries.append(Entry(Subject(*subject), state, worker, predicted_s, alike, obstacles))
    return entries


def longest_prediction_s(entries: list[Entry]) -> float:
    started = (entry for entry in entries if entry.state in (State.RUNNING, State.IN_FLIGHT))
    return max((entry.predicted_s for entry in started if entry.predicted_s > 0), default=0.0)


def write(entries: list[Entry], stalled_s: float, workers: list[str], rank: int | None) -> str:
    # What has started comes first: the cause is among those, and they must not be cut off.
    entries = sorted(entries, key=lambda entry: entry.state <= State.READY)
    now_at = _lines_by_thread()
    lines = []
    for entry in entries[:_MOST_LINES]:
        line = now_at.get(entry.subject.thread, "")
        lines.append(f"{_describe(entry.subject, line)} {_predicate(entry, workers, line)}")
        if entry.alike:
            lines.append(f"  and {entry.alike:,} later from that line {_PHRASES[entry.state][1]}")
    if rest := _task_count(entries[_MOST_LINES:]):
        lines.append(f"and {rest:,} more")
    count = _task_count(entries)
    heading = (
        f"Starloom{'' if rank is None else f', rank {rank}'}: no task has finished for "
        f"{stalled_s:.{3 if stalled_s < 100 else 7}g} s. "
        f"{count:,} {'is' if count == 1 else 'are'} pending:"
    )
    return "\n  ".join([heading, *map(printable, lines)])


# What to say of a task in each state, and of later ones like it.
_PHRASES = {
    State.WAITING: ("waits for {reasons}", "waiting too"),
    State.READY: ("is ready, and waits for a worker", "ready too"),
    State.RUNNING: ("is running{worker}{line}", "running too"),
    State.IN_FLIGHT: ("was launched{worker}, and waits for that device", "on a device too"),
    State.DEFERRED: ("waits for another rank", "waiting for other ranks"),
}


def _lines_by_thread() -> dict[int, str]:
    # Without the GIL, another thread's frames may go while they are being read.
    frames = sys._current_frames() if getattr(sys, "_is_gil_enabled", lambda: True)() else {}
    return {ident: _users_line(frame) for ident, frame in frames.items()}


def _users_line(frame: FrameType | None) -> str:
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "starloom" and package not in sys.stdlib_module_names:
            return f", now at {frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _task_count(entries: list[Entry]) -> int:
    return sum(1 + entry.alike for entry in entries if not entry.subject.is_program)


def _describe(subject: Subject, line: str) -> str:
    if subject.is_program:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        return f"{subject.brief()} (thread {names.get(subject.thread, subject.thread)}{line})"
    if subject.code is None or subject.is_internal:
        return subject.brief()
    return f"{subject.brief()} from {source_line(subject.code, subject.instruction)}"


def _predicate(entry: Entry, workers: list[str], line: str) -> str:
    if entry.subject.is_program and entry.state == State.RUNNING:
        return "is inside acquire()"
    worker = f" on {workers[entry.worker]}" if entry.worker >= 0 else ""
    reasons = "; and for ".join(_reason(entry.subject, each) for each in entry.obstacles)
    phrase, _ = _PHRASES[entry.state]
    return phrase.format(worker=worker, line=line, reasons=reasons or "earlier tasks")


def _reason(waiting: Subject, obstacle: Obstacle) -> str:
    first, others = obstacle.first, obstacle.others
    subject = first.brief() + (f" and {others:,} more" if others else "")
    argument = obstacle.label and obstacle.label.removeprefix(f"{waiting.name}() ")
    if obstacle.mode == _AFTER:
        return f"{subject} to return its {argument}" if argument else f"{subject} to finish"
    verb = "release" if first.is_program else "read" if obstacle.mode == _IN else "write"
    return f"{subject} to {verb} its {argument or 'data'}"
