"""Makes this process one rank of a job that splits its arrays, and ends that."""

import atexit
import ctypes
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType, TracebackType
from typing import Any

from threadpoolctl import ThreadpoolController

from starloom._core import arrays as native
from starloom.api import default_run
from starloom.arrays.ranks import children, files, forms, seeds
from starloom.arrays.ranks.job import describe, hide_mpi4py, job, leave, make_all_whole, meet
from starloom.data import budget
from starloom.mpi import launch, resources

PATIENCE_S = 20.0  # on a large cluster, ranks can take minutes to import Python's modules
_FUNCTIONS = ("Isend", "Issend", "Irecv", "Iprobe", "Iallreduce", "Ibcast", "Test", "Abort")
_HANDLES = ("BYTE", "INT64_T", "MAX", "BOR")


def join(program: CodeType | None = None, mutes_others: bool = False) -> None:
    """Only the first call counts. A program that uses MPI itself is left to do so."""
    was_tried, job.was_tried = job.was_tried, True
    if was_tried or not (_uses_mpi(program) or _start(_find_world())):
        return
    os.environ["STARLOOM_SPLIT"] = "0"  # child processes inherit the launcher's variables too
    if mutes_others and job.rank:
        _mute()


def _uses_mpi(program: CodeType | None) -> bool:
    """MPI can be started only once, so it is best to see that coming."""
    running = [frame.f_code for frame, _ in traceback.walk_stack(None) if _is_main(frame.f_globals)]
    names = (name for code in (program, *running) if code for name in code.co_names)
    return "mpi4py" in sys.modules or any(name.partition(".")[0] == "mpi4py" for name in names)


def _is_main(names: dict[str, Any]) -> bool:
    return names.get("__name__") == "__main__"


def _find_world() -> Any:
    processes = sys.modules.get("multiprocessing.process")
    is_child = processes and processes.current_process().name != "MainProcess"
    if is_child or threading.current_thread() is not threading.main_thread():
        return None
    try:
        with _saying_why_it_waits(), files.leaving_new_libraries_alone():
            world = launch.world()
        if world and (mpi := launch.load_mpi()).Query_thread() < mpi.THREAD_MULTIPLE:
            raise RuntimeError("this MPI library does not offer MPI_THREAD_MULTIPLE")
    except (ImportError, RuntimeError) as error:
        warnings.warn(f"each rank holds all the arrays, since {error}", stacklevel=1)
        return None
    return world


@contextmanager
def _saying_why_it_waits() -> Iterator[None]:
    """MPI starts only once all ranks have asked, and it keeps the GIL meanwhile."""
    cause = (
        "for the other ranks to start MPI. Every rank must import starloom.numpy. To run each as a "
        "program of its own, set STARLOOM_SPLIT=0.\n"
    )
    alarms = [
        native.set_alarm(PATIENCE_S, f"Starloom: this rank is still waiting {cause}", False),
        native.set_alarm(30 * PATIENCE_S, f"Starloom: this rank has stopped waiting {cause}", True),
    ]
    try:
        yield
    finally:
        for cancel in alarms:
            cancel()


def _start(world: Any) -> bool:
    if not world:
        return False
    mpi = launch.load_mpi()
    job.comm, job.rank, job.size = world.Dup(), world.rank, world.size
    os.environ["STARLOOM_ARRAY_DEVICE"] = "none"  # a device would copy the whole of each array
    room = _share_node(mpi)
    library = ctypes.CDLL(mpi.__file__)  # it finds the names of the library that this is linked to
    given = {
        f"MPI_{name}": ctypes.cast(library[f"MPI_{name}"], ctypes.c_void_p).value or 0
        for name in _FUNCTIONS
    }
    given |= {name: getattr(mpi, name).handle for name in _HANDLES}
    given |= {"comm": world.Dup().handle, "ANY_SOURCE": mpi.ANY_SOURCE}
    seeds.share()
    native.join_ranks(given | {"rank": job.rank, "ranks": job.size}, room, describe)
    forms.install()
    files.install()
    children.install()
    job.on_parting += [files.uninstall, children.finish]
    hide_mpi4py()
    sys.meta_path.insert(0, _MpiWatcher())
    sys.excepthook = partial(_report, sys.excepthook)
    with suppress(AttributeError, ValueError):  # an aborted job flushes nothing
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.register_at_fork(before=_prepare_for_child)
    atexit.register(_finish)
    return True


def _share_node(mpi: Any) -> int:
    """All ranks take the smallest share, so that their libraries round alike. Returns its bytes."""
    node = job.comm.Split_type(mpi.COMM_TYPE_SHARED)
    claims, me = node.allgather(resources.claim([], {})), node.rank
    node.Free()
    cores = job.comm.allreduce(resources.share_cores(claims, me), mpi.MIN)
    default_run.share_node(cores)
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, cores))
    job.on_leaving.append(budget.impose(budget.Budget(sharers=len(claims))))
    room: int = job.comm.allreduce(budget.limit_bytes(), mpi.MIN)
    return room


def _mute() -> None:
    def restore() -> None:
        with suppress(AttributeError, ValueError):
            sys.stdout.flush()
        os.dup2(usual, 1)

    usual, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.close(nowhere)
    job.on_leaving.append(restore)


class _MpiWatcher:
    """Ends the splitting if the program imports mpi4py.

    Such a program may act on its rank, and may wait in MPI while its halos are still unsent.
    """

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "mpi4py":
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if native.splits_here() and meet("importing mpi4py") is not None:
            make_all_whole("a program that uses mpi4py has whole arrays on each rank", True)
            leave()
        sys.modules.update(job.mpi4py)


def _prepare_for_child() -> None:
    if native.splits_here() and meet("forking") is not None:
        make_all_whole("a child process may read it", False)


def _report(
    usual: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if not native.splits_here():
        return usual(kind, error, trace)  # type: ignore[no-any-return]
    text = "".join(traceback.format_exception(kind, error, trace))
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    text = f"Starloom: rank {job.rank} of {job.size} has failed.\n{text}"
    native.report_failure(text.encode(errors="backslashreplace").decode())


def _finish() -> None:
    files.uninstall()
    if not native.splits_here():
        return
    job.on_leaving.clear()
    try:
        if meet("the end", place="the end of the program") is not None:
            leave()
    except BaseException as error:  # MPI can't be finalised, so this waits for the abort
        _report(sys.__excepthook__, type(error), error, error.__traceback__)
        while True:
            time.sleep(1)
