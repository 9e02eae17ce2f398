"""What the extension calls for anything off the per-task path."""

import pickle
from typing import Any

from starloom import _core
from starloom._core import Future
from starloom._core import defer as defer
from starloom._core import running_id as running_id
from starloom.data.owned import Data
from starloom.mpi import _ranks
from starloom.mpi.errors import RemoteResultError
from starloom.mpi.forms import form_of_constant as form_of_constant
from starloom.mpi.forms import form_of_foreign as form_of_foreign
from starloom.mpi.forms import form_of_generator as form_of_generator
from starloom.mpi.forms import without_padding as without_padding
from starloom.mpi.results import may_return as may_return
from starloom.runtime.hooks import Cause
from starloom.runtime.hooks import deadlock as deadlock
from starloom.runtime.hooks import describe_site as describe_site
from starloom.runtime.hooks import never_written as never_written

unpickle = pickle.loads


def first_sight(data: Data, rank: int) -> tuple[int, bool, str]:
    """Its size, whether it was written before this run, and its shape and type."""
    written = data._array is not None
    if data.owner != rank:
        data._array = data._reserved = None
    return data.nbytes, written, f"{data.shape}{data.dtype.str}"


def holds_objects(label: str) -> TypeError:
    return TypeError(f"{label} has an owner and holds Python objects, which can't be sent")


def no_such_owner(label: str, owner: int, ranks: int) -> ValueError:
    return ValueError(f"{label} has owner {owner}, which is not a rank of this run: it has {ranks}")


def name_of_generator(name: str) -> str:
    return f"the state of the global random generator behind {name}"


def concurrent_calls() -> RuntimeError:
    return RuntimeError(
        "two threads are making calls at once. Under MPI, calls must come in one order, "
        "which is the same on every rank."
    )


def closed() -> RuntimeError:
    return RuntimeError("this runtime is closing, and the other ranks expect no more calls")


def not_here(future: Future[Any]) -> RemoteResultError:
    home = _ranks.home_of(_core.origin_of(future))
    return RemoteResultError(
        f"this future's task ran on rank {home}, and its result is only "
        "there. Pass the future to a task, or call rt.gather(future) or rt.acquire(future, sl.In) "
        "on every rank."
    )


ELSEWHERE = Cause("a task on another rank", RemoteResultError("its result is not on this rank"))
