"""Keeps Ctrl-C, and any other signal that has a Python handler, out of bookkeeping."""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

def shielded(function: _F, /) -> _F:
    """No handler runs during a call, from before its first step. They run just after it.

    So a caller that must undo the call makes it inside its `try`. An `__enter__` is such a caller.
    """

def shielded_often(function: _F, /) -> _F:
    """Cheaper, but `signal.getsignal` gives wrappers until the next `shielded` call has ended."""

def interruptible(function: _F, /) -> _F:
    """For a wait, or for the user's code, within a shielded call. Handlers run again inside it."""

def watch_for_sigterm(action: Callable[[], object], /) -> None:
    """If SIGTERM has its default effect, a thread calls this first. Callers take turns."""

def stop_watching_for_sigterm() -> None: ...
