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
    """As in native/exec/census.hpp."""

    RUNNING = 0
    IN_FLIGHT = 1
    DEFERRED = 2
    HOLDING = 3
    READY = 4
    WAITING = 5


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
    return [
        Entry(
            Subject(*subject),
            State(state),
            worker,
            predicted_s,
            alike,
            [Obstacle(Subject(*first), *rest) for first, *rest in obstacles],
        )
        for subject, state, worker, predicted_s, alike, obstacles in census
    ]


def longest_prediction_s(entries: list[Entry]) -> float:
    started = (entry for entry in entries if entry.state in (State.RUNNING, State.IN_FLIGHT))
    return max((entry.predicted_s for entry in started if entry.predicted_s > 0), default=0.0)


def write(entries: list[Entry], stalled_s: float, workers: list[str], rank: int | None) -> str:
    # What has started comes first: the cause is among those, and they must not be cut off.
    entries = sorted(entries, key=lambda entry: entry.state >= State.READY)
    threads = _Threads()
    lines = []
    for entry in entries[:_MOST_LINES]:
        lines.append(f"{_describe(entry.subject, threads)} {_predicate(entry, workers, threads)}")
        if entry.alike:
            lines.append(f"  and {entry.alike:,} later from that line {_STATES[entry.state]}")
    if rest := _task_count(entries[_MOST_LINES:]):
        lines.append(f"and {rest:,} more")
    count = _task_count(entries)
    heading = (
        f"Starloom{'' if rank is None else f', rank {rank}'}: no task has finished for "
        f"{stalled_s:.{3 if stalled_s < 100 else 7}g} s. "
        f"{count:,} {'is' if count == 1 else 'are'} pending:"
    )
    return "\n  ".join([heading, *map(printable, lines)])


_STATES = {
    State.IN_FLIGHT: "on a device too",
    State.DEFERRED: "waiting for other ranks",
    State.READY: "ready too",
    State.WAITING: "waiting too",
}


class _Threads:
    def __init__(self) -> None:
        self._names = {thread.ident: thread.name for thread in threading.enumerate()}
        # Without the GIL, another thread's frames may go while they are being read.
        is_safe = getattr(sys, "_is_gil_enabled", lambda: True)()
        frames = sys._current_frames() if is_safe else {}
        self._lines = {ident: _users_line(frame) for ident, frame in frames.items()}

    def name(self, ident: int) -> str:
        return self._names.get(ident, str(ident))

    def now_at(self, ident: int) -> str:
        return f", now at {line}" if (line := self._lines.get(ident)) else ""


def _users_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "starloom" and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def _task_count(entries: list[Entry]) -> int:
    return sum(1 + entry.alike for entry in entries if not entry.subject.is_program)


def _describe(subject: Subject, threads: _Threads) -> str:
    if subject.is_program:
        thread = subject.thread
        return f"{subject.brief()} (thread {threads.name(thread)}{threads.now_at(thread)})"
    if subject.code is None or subject.is_internal:
        return subject.brief()
    return f"{subject.brief()} from {source_line(subject.code, subject.instruction)}"


def _predicate(entry: Entry, workers: list[str], threads: _Threads) -> str:
    worker = f" on {workers[entry.worker]}" if entry.worker >= 0 else ""
    match entry.state:
        case State.RUNNING:
            return f"is running{worker}{threads.now_at(entry.subject.thread)}"
        case State.IN_FLIGHT:
            return f"was launched{worker}, and waits for that device"
        case State.DEFERRED:
            return "waits for another rank"
        case State.HOLDING:
            return "is inside acquire()"
        case State.READY:
            return "is ready, and waits for a worker"
        case State.WAITING:
            reasons = (_reason(entry.subject, obstacle) for obstacle in entry.obstacles)
            return f"waits for {'; and for '.join(reasons) or 'earlier tasks'}"


def _reason(waiting: Subject, obstacle: Obstacle) -> str:
    first, others = obstacle.first, obstacle.others
    subject = first.brief() + (f" and {others:,} more" if others else "")
    argument = obstacle.label and obstacle.label.removeprefix(f"{waiting.name}() ")
    if obstacle.mode == _AFTER:
        return f"{subject} to return its {argument}" if argument else f"{subject} to finish"
    verb = "release" if first.is_program else "read" if obstacle.mode == _IN else "write"
    return f"{subject} to {verb} its {argument or 'data'}"
