"""What the session has recorded since it was last asked."""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from starloom import _core

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TABLES = (
    *("regions", "overlaps", "accesses", "tasks", "waits", "transfers", "evictions", "requests"),
    "undeclared",
)


class Records(NamedTuple):
    """Without `setup.traces`, only `tasks` has any rows."""

    tasks: NDArray[np.void]  # those that have finished; `entry` is a key of `costs.entries`
    tables: dict[str, bytes]  # in the trace's own layout
    memory_uses: list[list[int]]  # a memory, a time and a number of bytes
    sites: list[tuple[int, CodeType, int]]  # a number, and the instruction that called a task
    regions: list[Any]  # a name, a type and a number, for what is written without a mode

    @classmethod
    def take(cls, session: _core.Session, task_record: np.dtype[np.void]) -> Records:
        (*buffers, uses), sites, regions = session.take_records()
        tables = dict(zip(_TABLES, buffers, strict=True))
        tasks = np.frombuffer(tables["tasks"], task_record)
        memory_uses = np.frombuffer(uses, "<i8").reshape(-1, 3).tolist()
        return cls(tasks, tables, memory_uses, sites, regions)
