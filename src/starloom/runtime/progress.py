"""The progress bar of `Runtime(progress=True)`."""

import threading
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_REFRESH_S = 0.1


class ProgressBar:
    """Shows finished against submitted tasks on standard error. Polling costs tasks nothing."""

    def __init__(self, counts: Callable[[], tuple[int, int]]) -> None:
        self._counts = counts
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
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="starloom-progress", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        with self._display:
            while True:
                last = self._stopping.wait(_REFRESH_S)
                submitted, finished = self._counts()
                self._display.update(self._bar, total=submitted, completed=finished, refresh=True)
                if last:
                    return
