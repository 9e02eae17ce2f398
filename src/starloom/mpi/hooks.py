"""What the C++ in native/mpi calls, by name, for errors and other rare cases."""

import pickle
from typing import Any

from starloom import _core
from starloom._core import Future
from starloom._core import defer as defer
from starloom._core import running_id as running_id
from starloom.mpi._ranks import home_of
from starloom.mpi.canonical import canonical_constant as canonical_constant
from starloom.mpi.canonical import canonical_foreign as canonical_foreign
from starloom.mpi.canonical import canonical_generator as canonical_generator
from starloom.mpi.canonical import without_padding as without_padding
from starloom.mpi.divergence import VERSIONS as VERSIONS
from starloom.mpi.errors import RemoteResultError
from starloom.mpi.results import may_return as may_return
from starloom.runtime.hooks import Cause
from starloom.runtime.hooks import deadlock as deadlock
from starloom.runtime.hooks import describe_site as describe_site
from starloom.runtime.hooks import never_written as never_written

unpickle = pickle.loads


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
    home = home_of(_core.origin_of(future))
    return RemoteResultError(
        f"this future's task ran on rank {home}, and its result is only "
        "there. Pass the future to a task, or call rt.gather(future) or rt.acquire(future, sl.In) "
        "on every rank."
    )


ELSEWHERE = Cause("a task on another rank", RemoteResultError("its result is not on this rank"))
