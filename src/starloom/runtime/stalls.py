"""Notices when no task has finished for a while, and has the reasons logged."""

import time

from starloom import _core
from starloom.runtime.extension import Extension, Run
from starloom.threads import Periodic

_LOOKS_PER_PATIENCE = 8
_LONGEST_SLEEP_S = 3600.0
_REPEAT_AFTER = 4  # times as long as the stall has lasted
_SLACK = 2  # over a duration that is known to be normal


class StallWatch(Extension):
    """Polls from a thread of its own, so it costs tasks nothing and needs no one to be waiting."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._progress: int | None = None
        self._since = 0.0
        self._due_s = patience_s
        self._period_s = min(patience_s / _LOOKS_PER_PATIENCE, _LONGEST_SLEEP_S)

    def start(self, run: Run) -> None:
        self._session = run.session
        self._workers = [name for name, _, _ in run.setup.workers()]
        self._rank = run.resources.rank if run.is_distributed else None
        run.on_stop.callback(Periodic("stalls", self._period_s, self._look).stop)

    def _look(self) -> None:
        progress, now = _core.progress(self._session), time.monotonic()
        stalled_s = now - self._since
        if progress != self._progress:
            if self._progress is not None:  # a program of long tasks is told once, not for each
                self._patience_s = max(self._patience_s, _SLACK * (stalled_s - self._period_s))
            self._progress, self._since, self._due_s = progress, now, self._patience_s
        elif progress is not None and stalled_s >= self._due_s:
            self._due_s = self._report(stalled_s)

    def _report(self, stalled_s: float) -> float:
        """Returns how long the stall must have lasted for the next report."""
        import logging  # slow to import

        from starloom.runtime import stall_report

        entries = stall_report.read(_core.census(self._session))
        if (expected_s := _SLACK * stall_report.longest_prediction_s(entries)) > stalled_s:
            return expected_s
        if entries:
            text = stall_report.write(entries, stalled_s, self._workers, self._rank)
            logging.getLogger("starloom").warning("%s", text)
        return _REPEAT_AFTER * stalled_s
