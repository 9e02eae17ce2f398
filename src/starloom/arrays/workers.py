"""The runtime that array operations use while the program has none open."""

import atexit
import os
import threading
from dataclasses import dataclass
from types import CodeType

from starloom import _core
from starloom._core import arrays as native
from starloom.api.private_runs import background_run
from starloom.devices.cpu import usable_cores
from starloom.runtime.extension import Run
from starloom.runtime.hooks import line_of
from starloom.runtime.lifecycle import close_run
from starloom.runtime.registry import active_run, open_runs


@dataclass
class _Default:
    cpus: int | None = None
    trace: str | None = None
    run: Run | None = None
    may_open: bool = True  # a forked child is one of many, and at exit no thread can start


_default = _Default()
_opening = threading.RLock()


def wait(*arrays: object) -> None:
    """Finish the pending work on these arrays, or all of it. Only timing needs this."""
    for array in arrays:
        if isinstance(array, native.Array):
            native.settle(array)
    if not arrays:
        native.settle_everything()
    if run := active_run():
        run.operations.wait(arrays)


def configure(cpus: int | None, trace: str | None) -> None:
    """Call it before the first operation. A trace starts now, so that a bad folder fails now."""
    _default.cpus, _default.trace = cpus, trace
    if trace:
        native.start_workers()


def default_session() -> _core.Session | None:
    """None if the calling thread should do the work itself."""
    is_traced = _default.trace or os.environ.get("STARLOOM_TRACE")
    if not _default.may_open or ((_default.cpus or usable_cores()) == 1 and not is_traced):
        return None
    with _opening:
        if _default.run is None or _default.run.session.closed:
            _default.run = background_run(_default.cpus, _default.trace)
        return _default.run.session


def describe_kernel(
    session: _core.Session, structure: int, elements: int, code: CodeType | None, instruction: int
) -> int | None:
    """The profile for one tile of a fused kernel, which is named for the line that it ends on."""
    from starloom.models import Footprint

    run = open_runs.get(session)
    name = f"{os.path.basename(code.co_filename)}:{line_of(code, instruction)}" if code else "array"
    footprint = Footprint((((elements,), "|u1"),))
    return run.costs.describe_native(name, f"{structure:016x}", footprint) if run else None


def wait_for_tasks(session: _core.Session, view: object) -> None:
    if (run := open_runs.get(session)) and not session.closed:
        run.operations.wait((view,))


def release() -> None:
    """Give back the threads and the idle memory. They return when they are next needed."""
    native.wait_for_started()
    if _default.run:
        close_run(_default.run, None, at_exit=not _default.may_open)
    native.stop_keeping_memory()


def _stop() -> None:
    _default.may_open = False
    release()


def _stop_in_child() -> None:
    _default.may_open, _default.run = False, None


atexit.register(_stop)
os.register_at_fork(before=native.wait_for_started, after_in_child=_stop_in_child)
