"""Arrays from the pool that serves all host memory that the runtime owns.

They are ordinary NumPy arrays that own their memory, and they stay valid after every runtime has
closed. `native/pool/host_pool.hpp` says how the pool bounds the memory that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from starloom import _core, keep_alive
from starloom.data import budget
from starloom.signals import shielded_contextmanager

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


class Usage(NamedTuple):
    """Of the blocks of 128 KiB or more. Reserved ones are in use, although they have no pages."""

    in_use_bytes: int
    idle_bytes: int


# NumPy's allocator is a context variable. Only one thread can be in a context, so calls use copies.
_IMMEDIATE, _RESERVING = Context(), Context()
_IMMEDIATE.run(_core.use_pool_for_numpy, False)
_RESERVING.run(_core.use_pool_for_numpy, True)


def call(function: Callable[..., T], *args: object) -> T:
    """Call a function whose arrays should come from the pool. It sees no context variables."""
    return _run(_IMMEDIATE, function, *args)


def empty_like(array: NDArray[Any]) -> NDArray[Any]:
    return _run(_IMMEDIATE, np.empty_like, array, None, "K", False)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return call(np.zeros, shape, dtype)


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array that a task will write, perhaps much later. A large one has no pages until then."""
    return _run(_RESERVING, np.empty, shape, dtype)


def _run(context: Context, function: Callable[..., T], *args: object) -> T:
    budget.ensure_default()
    try:
        return context.copy().run(function, *args)
    except MemoryError:
        _core.raise_if_disk_failed()
        raise


def usage() -> Usage:
    return Usage(*_core.pool_usage())


def keep_idle_blocks(workers: int, any_size: bool = False) -> Callable[[], None]:
    """Let the pool keep freed blocks for so many workers, until the result is called."""
    return partial(_core.remove_pool_user, _core.add_pool_user(workers, any_size))


@shielded_contextmanager
def as_numpy_allocator(workers: int) -> Iterator[None]:
    """Serve every array that this block makes, or the tasks that it submits.

    It does nothing if the program has set an allocator of its own, or inside another such block.
    """
    with ExitStack() as stack:
        if _core.use_pool_for_numpy(False):
            stack.callback(_core.restore_numpy_allocator)
            stack.callback(keep_idle_blocks(workers, any_size=True))
            stack.callback(_keep_for_next_call, workers)
        yield


def _keep_for_next_call(workers: int) -> None:
    if release_earlier := keep_alive.cache.take("pool"):
        release_earlier()
    if usage().idle_bytes:
        keep_alive.cache.keep("pool", keep_idle_blocks(workers), lambda release: release())
