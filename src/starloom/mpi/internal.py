"""What the layer's own tasks share."""

import sys
from collections.abc import Callable
from typing import Any

from starloom import _core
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
    return (stamp + (position << 24) + receiver) % 2**63


class ForeignCause(Cause):
    """A cause that came from another rank, and is passed on as it came."""

    call: int  # the number of the one that failed, or 0
    report: Report | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _foreign_cause, (self.site, self.report, self.call)


def _foreign_cause(site: str, report: Report | None, call: int) -> ForeignCause:
    cause = ForeignCause(site, report.exception() if report else None)
    cause.report, cause.call = report, call
    return cause


def for_other_ranks(cause: Cause, rank: int, call: int) -> ForeignCause:
    if isinstance(cause, ForeignCause):
        return cause
    report = None if cause.exception is None else Report.of(cause.exception, rank)
    return _foreign_cause(f"{cause.site}, on rank {rank}", report, call)


def program_line() -> str:
    """The innermost line that is not Starloom's own."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("starloom.", "contextlib")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
