"""The progress bar of `Runtime(progress=True)`."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from starloom.runtime.extension import Extension, Run
from starloom.threads import Periodic

_REFRESH_S = 0.1


class ProgressBar(Extension):
    """Shows finished against submitted tasks on standard error. Polling costs tasks nothing."""

    def start(self, run: Run) -> None:
        self._session = run.session
        self._display = Progress(
            TextColumn("tasks"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,  # it would be sent to standard error
        )
        self._bar = self._display.add_task("tasks", total=None)
        self._display.start()
        run.on_stop.callback(self._display.stop)
        run.on_stop.callback(self._refresh)
        run.on_stop.callback(Periodic("progress", _REFRESH_S, self._refresh).stop)

    def _refresh(self) -> None:
        submitted, finished, _, _ = self._session.counts()
        self._display.update(self._bar, total=submitted, completed=finished, refresh=True)
