"""The runtime that sl.Arrays use while the program has none open."""

import atexit
import os
import sys
import threading
from dataclasses import dataclass
from functools import cache

from starloom import _core
from starloom._core import arrays as native
from starloom.api.private_runs import background_run
from starloom.devices.cpu import affinity, usable_cores
from starloom.runtime.extension import Run
from starloom.runtime.lifecycle import close_run


@dataclass
class _Default:
    cpus: int | None = None
    share: int | None = None  # of the node's cores, while arrays are split among ranks
    trace: str | None = None
    run: Run | None = None
    may_open: bool = True  # a forked child is one of many, and at exit no thread can start


_default = _Default()
_opening = threading.RLock()


def configure(cpus: int | None, trace: str | None) -> None:
    _default.cpus, _default.trace = cpus, trace


def share_node(cores: int) -> None:
    _default.share = cores


def may_start_threads() -> bool:
    return _default.may_open


def cpus() -> int:
    if not _default.may_open:
        return 1
    return _default.cpus or _default.share or _usable_among(len(affinity() or ()))


@cache
def _usable_among(_allowed: int) -> int:
    """Reading the quotas takes longer than a small product does."""
    return usable_cores()


def default_session() -> _core.Session | None:
    """None if the calling thread should do the work itself."""
    is_traced = _default.trace or os.environ.get("STARLOOM_TRACE")
    # Even one worker goes on with the interior while a halo is on its way.
    if not _default.may_open or (cpus() == 1 and not (is_traced or _default.share)):
        return None
    with _opening:
        if _default.run is None or _default.run.session.closed:
            _default.run = background_run(_default.cpus or _default.share, _default.trace)
        return _default.run.session


def release() -> None:
    """Give back the threads and the idle memory. They return when they are next needed."""
    native.wait_for_started()
    if _default.run:
        close_run(_default.run, None, at_exit=not _default.may_open)
    native.stop_keeping_memory()


def _stop() -> None:
    _default.may_open = False
    try:
        native.check_groups()
    except Exception as error:
        if error is not getattr(sys, "last_value", None):
            sys.excepthook(type(error), error, None)
            native.fail_at_exit()
    finally:
        release()


def _stop_in_child() -> None:
    _default.may_open, _default.run = False, None


atexit.register(_stop)
os.register_at_fork(before=native.wait_for_started, after_in_child=_stop_in_child)
