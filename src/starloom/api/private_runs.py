"""Runs that a library opens for itself when the program has none."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from starloom import _core, keep_alive
from starloom.api.runtime import Runtime
from starloom.devices import discovery
from starloom.devices.cpu import affinity
from starloom.devices.registry import kinds_in
from starloom.runtime.extension import Run
from starloom.runtime.hooks import no_device
from starloom.runtime.library_threads import limits
from starloom.runtime.registry import active_run
from starloom.runtime.routine import Routine, routine_in
from starloom.signals import interruptible, shielded, shielded_contextmanager


@shielded_contextmanager
def private_run(**options: Any) -> Iterator[Run]:
    """Not shared: another thread's calls expect to run inline, and would never be waited for."""
    with ExitStack() as stack:
        runtime = stack.push(Runtime(**options))
        yield runtime._open(shared=False)


@shielded_contextmanager
def cpu_run(cpus: int | None) -> Iterator[Run]:
    """A private one with no devices. Opening takes milliseconds, so it is kept for a while."""
    runtime = Runtime(cpus, devices=discovery.no_devices())
    options = runtime._options
    traits = options, runtime.cpus, affinity()  # workers have the affinity of their opener
    with ExitStack() as closing:
        runtime = closing.push(_resume(traits) or runtime)
        yield (run := runtime._run or runtime._open(shared=False))
        if not (options.trace or options.sample_log or options.check):
            interruptible(runtime.wait)()
            run.session.set_suspended(True)  # the program is now as if the run had closed
            limits.release(run)
            closing.pop_all()
            keep_alive.cache.keep("runtime", (traits, runtime), lambda kept: kept[1].close())


@shielded
def background_run(cpus: int | None, trace: str | None) -> Run:
    """One that is active in no thread and stays open until exit, for work that calls no library.

    It has no thread that wakes while it is idle, unless it is traced.
    """
    runtime = Runtime(cpus, devices=discovery.no_devices(), trace=trace, stall_s=None)
    runtime._options.measures_energy = runtime._options.check = False
    run = runtime._open(shared=False)
    run.session.set_suspended(True)
    limits.release(run)
    return run


def _resume(traits: object) -> Runtime | None:
    kept: tuple[object, Runtime] | None = keep_alive.cache.take("runtime")
    if kept is None:
        return None
    kept_traits, runtime = kept
    if kept_traits != traits or runtime._run is None or runtime._run.session.closed:
        runtime.close()
        return None
    runtime._run.session.set_suspended(False)
    limits.acquire(runtime._run)
    limits.apply(on_worker=False)
    return runtime


@shielded_contextmanager
def routine() -> Iterator[Routine]:
    """Use the active run, or else one for this thread and block alone."""
    if (run := active_run()) or _core.in_task():
        with routine_in(run) as call:
            yield call
    else:
        with private_run() as run:
            yield Routine(run)


def run_on_device(
    task: _core.Callable,
    name: str,
    kinds: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
) -> _core.Future[Any]:
    """Run a call that has no CPU implementation, with no runtime open."""
    usable = [kind for kind in kinds_in(kinds) if kind != "cpu" and discovery.exists(kind)]
    if _core.in_task() or not usable:
        raise no_device(name, kinds)
    with private_run(cpus=0, devices=discovery.no_devices() | {usable[0]: 1}):
        return task(*args, **(kwargs or {}))
