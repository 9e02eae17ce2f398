"""Knows which runs are open."""

from starloom import _core
from starloom.runtime.extension import Run

open_runs: dict[_core.Session, Run] = {}


def active_run() -> Run | None:
    """Where this thread's calls go; None inside a task."""
    session = _core.active_session()
    return None if session is None else open_runs.get(session)


def opened_by_this_thread() -> Run | None:
    """The innermost one. A task's body has none, whatever its thread opened."""
    mine = [run for session, run in open_runs.copy().items() if session.opened_by_this_thread]
    return mine[-1] if mine and not _core.in_task() else None
