"""Helpers for the tasks that move data between ranks, which the program never sees."""

import sys
from collections.abc import Callable
from typing import Any

from starloom import _core
from starloom._core import Future, Session
from starloom.mpi._ranks import call_of
from starloom.mpi.errors import Report
from starloom.runtime.hooks import Cause
from starloom.tasks.decorator import task
from starloom.tasks.task import Task


def internal_task(
    name: str,
    body: Callable[..., Any],
    on_skip: Callable[..., None] | None = None,
    first: object = None,
) -> Task[Any]:
    """`first` is the mode of the first parameter, for a body that has no annotations."""
    made = task(body, name=name, modes={0: first} if first else None)
    _core.make_internal(made, on_skip)
    return made


def message_key(stamp: int, position: int, receiver: int) -> int:
    """Names one message of a call. `stamp` is the hash of all calls up to that one."""
    return (stamp + (position << 24) + receiver) % 2**62  # the next bit is for pruned calls


class RemoteCause(Cause):
    """A cause that came from another rank, and is passed on as it came."""

    call: int  # the origin of the one that failed, or 0
    report: Report | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _remote_cause, (self.site, self.report, self.call)


def _remote_cause(site: str, report: Report | None, call: int) -> RemoteCause:
    cause = RemoteCause(site, report.exception() if report else None)
    cause.report, cause.call = report, call
    return cause


def call_number(future: Future[Any]) -> int:
    return call_of(_core.origin_of(future))


def failed_call(cause: Cause, session: Session) -> int:
    """The origin of the call that failed; 0 if there is none, or this rank has seen its failure."""
    if isinstance(cause, RemoteCause):
        return cause.call
    future = session.failed_with(cause)
    return 0 if future is None else _core.origin_of(future)


def for_other_ranks(cause: Cause, rank: int, session: Session) -> RemoteCause:
    if isinstance(cause, RemoteCause):
        return cause
    report = None if cause.exception is None else Report.of(cause.exception, rank)
    return _remote_cause(f"{cause.site}, on rank {rank}", report, failed_call(cause, session))


def program_line() -> str:
    """The innermost line that is not Starloom's own."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("starloom.", "contextlib")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
