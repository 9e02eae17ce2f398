"""Applies a run's memory budget, and reports what the run has spilled."""

from dataclasses import replace
from typing import TYPE_CHECKING

from starloom.data import budget
from starloom.runtime.extension import Extension, Run
from starloom.runtime.records import Records

if TYPE_CHECKING:  # `import starloom` need not wait for it
    from starloom.runtime.stats import Stats


class Spilling(Extension):
    def __init__(self, size: int | None, folder: str | None, applies: bool) -> None:
        self._budget = budget.Budget(size, folder, applies=applies)
        self._at_end: budget.Traffic | None = None

    def configure(self, run: Run) -> None:
        self._run, own = run, self._budget._replace(sharers=run.resources.ranks_on_node)
        budget.ensure_default()
        if own != budget.Budget():
            run.on_close.callback(budget.impose(own))
        self._at_start = self._recorded = budget.traffic()
        run.on_close.callback(self._stop)

    def record(self, records: Records) -> None:
        trace, now = self._run.trace, budget.traffic()
        if trace and now != self._recorded:
            self._recorded, time = now, self._run.session.now_ns()
            written, read, seconds = self._so_far()
            trace.note("spill", {"written_bytes": written, "read_bytes": read, "seconds": seconds})
            trace.track("written to disk", "B", time, written)
            trace.track("read from disk", "B", time, read)

    def amend(self, stats: "Stats") -> "Stats":
        written, read, seconds = self._so_far()
        return replace(stats, disk_bytes_written=written, disk_bytes_read=read, disk_s=seconds)

    def _stop(self) -> None:
        self._at_end = budget.traffic()

    def _so_far(self) -> tuple[int, int, float]:
        now, start = self._at_end or budget.traffic(), self._at_start
        return (
            now.written_bytes - start.written_bytes,
            now.read_bytes - start.read_bytes,
            now.seconds - start.seconds,
        )
