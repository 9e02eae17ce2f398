"""`sl.region`."""

from collections.abc import Iterator
from contextlib import contextmanager

from starloom import _core
from starloom.runtime.registry import open_runs


@contextmanager
def region(name: str) -> Iterator[None]:
    """Mark a stretch of the program, or of a task's body, in the trace. With none, do nothing.

    Use it in a `with` block, or as a decorator.
    """
    if not isinstance(name, str):
        raise TypeError(f"a region's name must be a string, not {name!r}")
    session, worker = _core.running_worker() or (_core.active_session(), None)
    run = open_runs.get(session) if session else None
    trace = run.trace if run else None
    if session is None or trace is None:
        yield
        return
    start = session.now_ns()
    try:
        yield
    finally:
        if not session.inherited:
            trace.region(name, start, session.now_ns(), worker)
