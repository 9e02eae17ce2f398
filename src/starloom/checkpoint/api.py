"""`sl.Checkpoint`."""

import atexit
import concurrent.futures
import os
import sys
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from starloom import _core
from starloom._core import arrays as native
from starloom.checkpoint import folder, loading
from starloom.checkpoint.snapshot import Snapshot
from starloom.mpi.copying import simulating
from starloom.mpi.scattering import active_cluster
from starloom.signals import shielded
from starloom.termination import before_sigterm


class _Saving(concurrent.futures.Future[None]):
    is_seen = False

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def wait(self) -> None:
        super().exception()

    def raise_if_unseen(self) -> None:
        if not self.is_seen:
            self.result()


_latest: dict[Path, _Saving] = {}


class Checkpoint:
    """A folder of saved states. Under MPI, all ranks make each call, and share the folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"a checkpoint is a folder, and {self.path} is a file")

    def save(self, state: object) -> concurrent.futures.Future[None]:
        """Store the state as it is at this call, while the program and later tasks go on.

        It first waits for the save before, and raises that one's error if nobody has seen it.
        """
        self._begin("save")
        saving = _Saving()
        if simulating():  # no array has values
            saving.set_result(None)
            return saving
        snapshot = Snapshot(state)
        if native.splits_here():
            self._save_now(saving, snapshot)
        else:
            self._start(saving, snapshot, *self._new_save())
        return saving

    def load(self, default: Any = None) -> Any:
        """The newest whole state, or `default` if none was ever saved."""
        self._begin("load")
        return default if simulating() else loading.load(self.path, default)

    def __repr__(self) -> str:
        return f"<starloom.Checkpoint {self.path}>"

    def _begin(self, method: str) -> None:
        if _core.in_task():
            raise RuntimeError(f"Checkpoint.{method}() is for the program, and not for a task")
        if earlier := _latest.get(self.path):
            earlier.raise_if_unseen()
            _latest.pop(self.path, None)

    def _save_now(self, saving: _Saving, snapshot: Snapshot) -> None:
        """Only the program's own thread can reach arrays that are split among ranks."""
        from starloom.checkpoint import split

        _latest[self.path] = saving
        try:
            if split.shares(self.path, "save"):
                split.write(self.path, snapshot)
            else:
                _write(snapshot, *self._new_save())
        except BaseException as error:
            saving.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            saving.set_result(None)

    def _new_save(self) -> tuple[folder.Save, str]:
        if not (cluster := active_cluster()):
            return folder.new_save(self.path), uuid.uuid4().hex
        made: list[tuple[int, str]] = []

        def make() -> None:
            made.append((folder.new_save(self.path).number, uuid.uuid4().hex))

        cluster.barrier(None if cluster.rank else make)  # all raise if it does
        [(number, token)] = cluster.allgather(made)[0]
        return folder.Save(self.path, number), token

    @shielded
    def _start(self, saving: _Saving, snapshot: Snapshot, save: folder.Save, token: str) -> None:
        def write() -> None:
            with guard:
                try:
                    _write(snapshot, save, token)
                except BaseException as error:
                    saving.set_exception(error)
                else:
                    saving.set_result(None)

        guard = ExitStack()
        guard.callback(before_sigterm(saving.wait, is_slow=True))
        _latest[self.path] = saving
        if threading.main_thread().is_alive():
            threading.Thread(target=write, name="starloom-checkpoint", daemon=False).start()
        else:  # an exit handler has called, and nothing would wait for a thread
            write()


def _write(snapshot: Snapshot, save: folder.Save, token: str) -> None:
    try:
        if snapshot.rank == 0:
            folder.remove_unfinished(before=save)
        files = {name: save.write_array(name, array) for name, array in snapshot.arrays()}
        state = {} if snapshot.rank else {"state": snapshot.tree}
        save.commit(snapshot.rank, snapshot.ranks, {"id": token, "files": files, **state})
    except BaseException as error:
        if snapshot.ranks == 1:
            save.remove()
        if isinstance(error, OSError):
            error.filename = error.filename or str(save.path)
        error.add_note(f"{save.path} was not saved. Earlier saves are as they were.")
        raise
    folder.remove_old(newest=save)


@atexit.register
def _report_unseen_failures() -> None:
    for saving in _latest.values():
        try:
            saving.raise_if_unseen()
        except Exception:
            sys.excepthook(*sys.exc_info())
            native.fail_at_exit()


os.register_at_fork(after_in_child=_latest.clear)
