"""Knows which runtimes are open, and closes those that the program forgot."""

import atexit
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import starloom.forks  # noqa: F401  (for its hooks)
from starloom.runtime import _core

if TYPE_CHECKING:
    from starloom.runtime.runtime import Runtime

open_runtimes: dict[_core.Session, "Runtime"] = {}


def opened_by_this_thread() -> "Runtime | None":
    """The innermost one. A task's body has none, whatever its thread opened."""
    mine = [
        runtime
        for session, runtime in open_runtimes.copy().items()
        if session.opened_by_this_thread
    ]
    return mine[-1] if mine and not _core.in_task() else None


@atexit.register
def _close_forgotten_runtimes() -> None:
    ended_by = getattr(sys, "last_value", None)
    interrupt = ended_by if isinstance(ended_by, KeyboardInterrupt) else None
    with ExitStack() as stack:
        for runtime in open_runtimes.copy().values():
            stack.callback(runtime._finish, interrupt, at_exit=True)
