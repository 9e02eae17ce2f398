"""Knows which runs are open."""

from starloom import _core
from starloom.runtime.extension import Run

open_runs: dict[_core.Session, Run] = {}


def active_run() -> Run | None:
    """Where this thread's calls go; None inside a task."""
    session = _core.active_session()
    return None if session is None else open_runs.get(session)
