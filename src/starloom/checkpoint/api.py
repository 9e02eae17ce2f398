"""`sl.Checkpoint`."""

import atexit
import concurrent.futures
import os
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from starloom import _core
from starloom._core import arrays as native
from starloom.checkpoint import folder, loading
from starloom.checkpoint.snapshot import Snapshot
from starloom.mpi.copying import simulating
from starloom.mpi.scattering import active_cluster, without_pruning
from starloom.signals import shielded
from starloom.termination import before_sigterm


class _Saving(concurrent.futures.Future[None]):
    is_seen = False

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.guard = ExitStack()  # against SIGTERM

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


class _Share(NamedTuple):
    """What one process writes of a save."""

    snapshot: Snapshot
    parts: dict[str, Any]  # of split arrays
    rank: int
    ranks: int


_OTHERS_PATIENCE_S = 30.0  # by default, Slurm's SIGKILL comes so long after its SIGTERM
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
        is_split = self._begin("save")
        saving = _Saving()
        if simulating():  # no array has values
            saving.set_result(None)
            return saving
        with without_pruning():
            snapshot = Snapshot(state)
        if not is_split:
            snapshot.gather()
            save, token = self._new_save()
            self._start(saving, _Share(snapshot, {}, snapshot.rank, snapshot.ranks), save, token)
            return saving
        from starloom.checkpoint import split

        share = _Share(snapshot, split.own_parts(snapshot.split), *split.place())
        self._start(saving, share, *split.new_save(self.path))
        split.read_until(saving)
        return saving

    def load(self, default: Any = None) -> Any:
        """The newest whole state, or `default` if none was ever saved."""
        is_split = self._begin("load")
        with without_pruning():
            return default if simulating() else loading.load(self.path, default, is_split)

    def __repr__(self) -> str:
        return f"<starloom.Checkpoint {self.path}>"

    def _begin(self, method: str) -> bool:
        """Returns whether the ranks of a job that splits its arrays share this folder."""
        if _core.in_task():
            raise RuntimeError(f"Checkpoint.{method}() is for the program, and not for a task")
        if native.splits_here():
            from starloom.checkpoint import split

            if split.shares(self.path, method, self._finish_earlier):
                return True
        self._finish_earlier()
        return False

    def _finish_earlier(self) -> None:
        if earlier := _latest.get(self.path):
            earlier.raise_if_unseen()
            earlier.guard.close()
            _latest.pop(self.path, None)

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
    def _start(self, saving: _Saving, share: _Share, save: folder.Save, token: str) -> None:
        def write() -> None:
            try:
                _write(share, save, token)
            except BaseException as error:
                saving.set_exception(error)
                saving.guard.close()
            else:
                saving.set_result(None)
                if share.ranks == 1:
                    saving.guard.close()

        # Once one rank has ended, the launcher kills the others, so each waits for all shares.
        saving.guard.callback(
            before_sigterm(partial(_wait_until_whole, saving, save), is_slow=True)
        )
        _latest[self.path] = saving
        if threading.main_thread().is_alive():
            threading.Thread(target=write, name="starloom-checkpoint", daemon=False).start()
        else:  # an exit handler has called, and nothing would wait for a thread
            write()


def _wait_until_whole(saving: _Saving, save: folder.Save) -> None:
    if concurrent.futures.Future.exception(saving):
        return
    deadline = time.monotonic() + _OTHERS_PATIENCE_S
    while save.path.exists() and not save.manifest_paths() and time.monotonic() < deadline:
        time.sleep(0.05)


def _write(share: _Share, save: folder.Save, token: str) -> None:
    snapshot, parts, rank, ranks = share
    try:
        if rank == 0:
            folder.remove_unfinished(before=save)
        # In a job that splits its arrays, every rank's snapshot has all the others.
        arrays = snapshot.arrays() if rank == snapshot.rank else ()
        files = {name: save.write_array(name, array) for name, array in arrays}
        content: folder.Manifest = {"id": token, "files": files}
        for name in [*parts]:
            own = parts.pop(name)
            written = save.write_parts(name, own.header() + own.elements())
            content.setdefault("parts", {})[name] = written
        save.commit(rank, ranks, content if rank else content | {"state": snapshot.tree})
    except BaseException as error:
        parts.clear()
        if ranks == 1:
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
