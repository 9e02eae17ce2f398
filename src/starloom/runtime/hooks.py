"""What the extension calls for anything off the per-task path, error messages above all."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from starloom import _core
from starloom._core.setup import DeviceSetup
from starloom.data.foreign import adopt as adopt
from starloom.data.foreign import adopt_part as adopt_part
from starloom.devices.registry import kinds_in
from starloom.errors import (
    AccessError,
    DataLostError,
    DeadlockError,
    DependencyError,
    TimedDeadlockError,
)
from starloom.runtime.body_threads import mark_of_this_thread as mark_of_this_thread
from starloom.runtime.body_threads import running_threads as running_threads
from starloom.runtime.body_threads import watch_thread_starts as watch_thread_starts
from starloom.signals import shielded_often as shielded_often

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Modes such as `torch.no_grad()` belong to a thread, and a body would get the caller's.
_WITH_THREAD_MODES = ("torch", "jax", "tensorflow", "cupy")


def __getattr__(name: str) -> object:
    """A program that has only array operations never needs these."""
    if name.startswith("_"):
        raise AttributeError(name)
    from starloom.runtime import call_hooks

    globals()[name] = found = getattr(call_hooks, name)
    return found


def has_thread_modes() -> bool:
    return not sys.modules.keys().isdisjoint(_WITH_THREAD_MODES)


class Cause(NamedTuple):
    """Why a result or some data is missing: the failure or cancellation at the root."""

    site: str
    exception: BaseException | None


def describe_site(name: str, code: CodeType | None, instruction: int) -> str:
    if code is None:
        return f"task {name}()"
    return f"task {name}(), submitted at {source_line(code, instruction)}"


def line_of(code: CodeType, instruction: int) -> int:
    """0 if it is unknown."""
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return next(lines, None) or 0


def source_line(code: CodeType, instruction: int) -> str:
    return f"{code.co_filename}:{line_of(code, instruction) or '?'}"


def failure(site: str, exception: BaseException) -> Cause:
    exception.add_note(f"Raised by {site}")
    return Cause(site, exception)


def cancellation(site: str) -> Cause:
    return Cause(site, None)


def cancelled(cause: Cause) -> BaseException:
    from concurrent.futures import CancelledError  # slow to import

    return CancelledError(f"{cause.site}, was cancelled")


def dependency_error(who: str, cause: Cause | None) -> DependencyError:
    site, exception = cause or Cause("an earlier task", RuntimeError())
    fate = "was cancelled" if exception is None else f"raised {type(exception).__name__}"
    error = DependencyError(f"{who} needs what another task did not produce: {site}, {fate}")
    error.__cause__ = exception
    return error


def native_error(error_for: Callable[[int], object], status: int) -> BaseException:
    error = error_for(status)
    if isinstance(error, BaseException):
        return error
    return TypeError(f"error= must return an exception, but gave {error!r} for status {status}")


def read_only(label: str) -> AccessError:
    return AccessError(
        f"{label} is written, but that array is read-only. "
        "Pass a writable array, or declare it as sl.In."
    )


def self_overlapping(label: str) -> AccessError:
    return AccessError(
        f"{label} is written, but that array overlaps itself, as a broadcast array does. "
        "Pass a copy, or declare it as sl.In."
    )


def written_scalar(label: str) -> AccessError:
    return AccessError(
        f"{label} is written, but it is a NumPy scalar, so the change would be lost. "
        "For one element of an array, pass x[i, ...] or x[i : i + 1]."
    )


def never_written(label: str) -> AccessError:
    return AccessError(
        f"{label} reads sl.empty data that nothing has written. Write it with sl.Out first."
    )


def generator_on_other_ranks(label: str) -> AccessError:
    return AccessError(
        f"{label} is a generator in another task's result, and this task runs on one rank, so the "
        "other ranks would miss what it draws. Declare that argument as sl.InOut."
    )


def wrong_c_type(label: str, value: object, passing: str, kind: str, size: int) -> TypeError:
    element = "bytes" if kind == "S" else np.dtype(f"{kind}{size}").name if kind else "plain data"
    wanted = f"a number that fits {element}" if passing == "v" else f"an array of {element}"
    given = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else reprlib.repr(value)
    return TypeError(f"{label} must be {wanted}, not {given}")


def too_many_dimensions(label: str, limit: int) -> ValueError:
    return ValueError(f"{label} has more than {limit} dimensions, the limit for a native body")


def overlapping_copy(label: str, other: str) -> AccessError:
    return AccessError(
        f"{label} is not contiguous, so it would be copied, but it overlaps {other} and one of "
        "them is written. Take it as an sl_array, which is passed in place."
    )


def attempts(*given: Any) -> object:
    from starloom.runtime.retries import Attempts  # few programs ask for retries

    return Attempts(*given)


def run_pending_work() -> None:
    """CPython attends to a thread's pending work when that enters any function."""


def timed_out(seconds: float) -> TimeoutError:
    return TimeoutError(f"the task did not finish within {seconds} s")


def deadlock(in_task: bool, has_timeout: bool) -> DeadlockError:
    reason = (
        "it needs this task to end first, or a worker when every worker is waiting. "
        "Pass the future as an argument instead."
        if in_task
        else "it needs data that is held by an acquire() which can't end first. "
        "Leave that block before waiting."
    )
    return (TimedDeadlockError if has_timeout else DeadlockError)(
        f"this wait could never end: {reason}"
    )


def closed_from_within() -> DeadlockError:
    return DeadlockError("a runtime can't be closed by one of its own tasks or callbacks")


def inherited_runtime() -> RuntimeError:
    return RuntimeError(
        "this runtime belongs to the parent process; its workers did not survive the fork. "
        "Open a new sl.Runtime in the child."
    )


def ambiguous_runtime() -> RuntimeError:
    return RuntimeError(
        "several threads have a runtime open, and this thread has none, so it is unclear where "
        "its tasks should go. Open one runtime for all threads, or one in each."
    )


def await_future(future: _core.Future[Any]) -> Generator[Any, None, Any]:
    import asyncio  # slow to import

    if not future.done():
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(finished.set)

        future.add_done_callback(wake)
        yield from finished.wait().__await__()
    return future.result()


def future_as_array(future: object, dtype: Any = None, copy: object = None) -> NDArray[Any]:
    """NumPy would otherwise make an array of objects without being asked for one."""
    if dtype is None or np.dtype(dtype) != object:
        raise TypeError("a Future is not an array; use its result(), or pass it to a task")
    holder = np.empty((), object)
    holder[()] = future
    return holder


def follows_from_failure(exception: BaseException) -> bool:
    return isinstance(exception, DataLostError) and exception.__cause__ is not None


def no_device(name: str, kinds: int) -> RuntimeError:
    names = kinds_in(kinds)
    request = "cpus=1" if names[0] == "cpu" else f"devices={{{names[0]!r}: 1}}"
    return RuntimeError(
        f"{name}() can run only on {' or '.join(map(repr, names))}, and no such device is active "
        f"here. `starloom info` lists the devices; sl.Runtime({request}) asks for one."
    )


def partial_overlap(written: str, other: str) -> AccessError:
    return AccessError(
        f"{written} is written and partly overlaps {other}. On a device each is an array of its "
        "own, so this call needs a CPU implementation and arrays in host memory."
    )


def host_only_dtype(label: str, array: NDArray[Any]) -> TypeError:
    return TypeError(f"{label} has dtype {array.dtype}, which no accelerator can hold")


def host_only_object(label: str, array: NDArray[Any]) -> TypeError:
    return TypeError(
        f"{label} can't be put on a device without losing what goes with it, such as a mask or a "
        "sparse matrix's structure. Pass plain arrays, or add a CPU implementation."
    )


def refused_dtype(label: str, array: NDArray[Any], device: DeviceSetup) -> TypeError:
    return TypeError(
        f"{label} has dtype {array.dtype}, and {device.name} has no double precision. "
        "Use single precision, or add a CPU implementation."
    )


def too_large(name: str, total: int, largest: int, device: DeviceSetup) -> MemoryError:
    if total > device.capacity:
        sizes = f"needs {total} bytes at once, and {device.name} holds {device.capacity}"
    else:
        limit = device.largest_buffer
        sizes = f"has an array of {largest} bytes, and {device.name} allows {limit}"
    return MemoryError(f"{name}() {sizes}. Use smaller tiles, or add a CPU implementation.")


def no_such_node(name: str, owner: int, nodes: int) -> ValueError:
    return ValueError(f"{name}() would run on rank {owner}, but the machine has {nodes} nodes")
