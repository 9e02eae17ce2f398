"""Steps that all ranks take together."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar
from weakref import WeakSet

from starloom._core import arrays as native
from starloom.data.arguments.origins import is_own_frame
from starloom.mpi.errors import Report
from starloom.runtime.hooks import line_of

_T = TypeVar("_T")


@dataclass
class _Job:
    was_tried: bool = False
    comm: Any = None
    rank: int = 0
    size: int = 1
    mpi4py: dict[str, ModuleType] = field(default_factory=dict)  # hidden from `sys.modules`
    readers: WeakSet[Any] = field(default_factory=WeakSet)  # futures of threads that read parts
    # The first are called whenever the ranks part, and the others only if the program goes on.
    on_parting: list[Callable[[], object]] = field(default_factory=list)
    on_leaving: list[Callable[[], object]] = field(default_factory=list)


job = _Job()


def hide_mpi4py() -> None:
    """So that the program's import of it can be seen."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "mpi4py"]:
        job.mpi4py[name] = sys.modules.pop(name)


@contextmanager
def showing_mpi4py() -> Iterator[None]:
    sys.modules.update(job.mpi4py)
    try:
        yield
    finally:
        hide_mpi4py()


def describe(code: CodeType | None, instruction: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line_of(code, instruction)}" if code else "?"


def meet(what: str, vote: int = 0, place: str | None = None) -> int | None:
    """The largest vote. None if the ranks turn out to be programs of their own, and have parted."""
    if place is None:
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_own_frame(frame):
            frame = frame.f_back
        place = f"{describe(frame.f_code, frame.f_lasti)} ({what})" if frame else what
    native.compare_later(what.encode())
    if (largest := native.meet(place, vote)) is None:
        leave()
    return largest


def make_all_whole(cause: str, must: bool) -> None:
    """Gathering overwrites a rank's own part for a moment, so no thread may be reading that."""
    if job.readers:
        import concurrent.futures

        concurrent.futures.wait([*job.readers])
    native.make_all_whole(cause, must)


def leave() -> None:
    """Call it straight after a meeting. Each rank then goes on as a process of its own."""
    for action in job.on_parting:
        action()
    native.leave_ranks()
    while job.on_leaving:
        job.on_leaving.pop()()


def is_same_on_all(what: str, value: object) -> bool:
    own = int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())
    largest = meet(what, own)
    return largest is not None and meet(what, int(own != largest)) == 0


def on_each(what: str, action: Callable[[], _T]) -> _T:
    """Waits until all ranks have done it. If it fails on any, all raise that error."""
    try:
        result = action()
    except Exception as error:
        _share_failure(what, error)
        raise
    _share_failure(what, None)
    return result


def _share_failure(what: str, error: Exception | None) -> None:
    if not (vote := meet(what, job.size - job.rank if error else 0)):
        return
    first = job.size - vote
    report = job.comm.bcast(error and Report.of(error, job.rank), root=first)
    if first != job.rank:
        raise pickle.loads(report.pickled) if report.pickled else report.exception()


def on_first(what: str, action: Callable[[], _T]) -> _T:
    """Rank 0 does it, and all get its result or its error."""
    result: Any = on_each(what, lambda: None if job.rank else action())
    shared: _T = job.comm.bcast(result) if native.splits_here() else result
    return shared
