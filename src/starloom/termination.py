"""What must be done before SIGTERM ends the process, unless the program handles that itself."""

import os
import sys
from collections.abc import Callable
from functools import partial

from starloom.signals import RLock, shielded, stop_watching_for_sigterm, watch_for_sigterm

Action = Callable[[], object]

_actions: dict[object, tuple[Action, bool]] = {}
_lock = RLock()


@shielded
def before_sigterm(action: Action, is_slow: bool = False) -> Callable[[], None]:
    """Another thread will call the action, while the program goes on. The result withdraws it."""
    with _lock:
        _actions[key := object()] = action, is_slow
        watch_for_sigterm(_act)
    return partial(_withdraw, key)


@shielded
def _withdraw(key: object) -> None:
    with _lock:
        if _actions.pop(key, None) and not _actions:
            stop_watching_for_sigterm()


def _act() -> None:
    """The quick ones come first, in case SIGKILL follows, and again for what happened meanwhile."""
    actions = _actions.copy().values()
    quick, slow = ([a for a, is_slow in actions if is_slow == wanted] for wanted in (False, True))
    for action in quick + slow + (quick if slow else []):
        try:
            action()
        except Exception:
            sys.excepthook(*sys.exc_info())


def _forget() -> None:
    global _lock
    _lock = RLock()
    _actions.clear()


os.register_at_fork(after_in_child=_forget)
