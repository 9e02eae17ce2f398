"""`starloom.dask.get`: plans a graph, and submits its steps in an order that saves memory."""

from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from dask import config
from dask._task_spec import DataNode, convert_legacy_graph
from dask.callbacks import local_callbacks
from dask.core import flatten
from dask.local import nested_get
from dask.order import order
from dask.utils import ensure_dict

from starloom._core import Future, Session, in_task, with_options
from starloom.api.private_runs import cpu_run
from starloom.dask.callbacks import WatchedRun
from starloom.dask.naming import Namer
from starloom.dask.steps import Key, Run, Step, StoppedError, plan, reordered
from starloom.dask.width import is_chain, is_narrow, lone_steps
from starloom.data import pool
from starloom.runtime import extension
from starloom.runtime.library_threads import limits
from starloom.runtime.plain_calls import cores_are_free, session_of
from starloom.runtime.registry import active_run
from starloom.signals import ShieldedContext
from starloom.tasks.task import Task

# Dask's ordering costs several times as much as running a tiny task. So a large graph runs depth
# first for as long as its tasks are quick, and its results would fit in memory all at once.
_ALWAYS_ORDERED = 2000
_ALL_RESULTS_BYTES = 64 << 20
_QUICK_S = 0.25
_MOST_ARGUMENTS = 32  # each number of them needs a plan, and each mix of sizes a model

Ranker = Callable[[], Mapping[Key, int]]


def get(
    dsk: Any,
    keys: Any,
    *,
    num_workers: int | None = None,
    cache: MutableMapping[Key, Any] | None = None,
    callbacks: Any = None,
    **ignored: object,
) -> Any:
    """Compute a key of a Dask graph, or nested lists of keys.

    It uses the open runtime, or else one of its own with `num_workers` CPU workers. Like Dask's
    schedulers, it ignores options that are meant for others.
    """
    graph = ensure_dict(dsk if isinstance(dsk, Mapping) else dsk.__dask_graph__(), copy=True)
    wanted = list(flatten(keys)) if isinstance(keys, list) else [keys]
    workers = num_workers or config.get("num_workers", None)
    if cache is None:
        cache = config.get("cache", None)
    with ShieldedContext(local_callbacks(callbacks)) as active:
        if active or cache is not None:
            for key in set(cache or ()) - graph.keys():
                graph[key] = DataNode(key, cache[key])
            graph = convert_legacy_graph(graph)
            watched = WatchedRun(graph, set(wanted), list(active))
            with watched.reported():
                graph.update(convert_legacy_graph(graph))
                steps, outputs = plan(watched, graph, wanted, keep_aliases=True)
                ranks = order(graph)
                watched.begin(ranks, cache)
                _execute(watched, steps, outputs, lambda: ranks, workers)
        else:
            shared = Run(tiny_bytes=_ALL_RESULTS_BYTES // (len(graph) + 1))
            steps, outputs = plan(shared, graph, wanted, keep_aliases=False)
            _execute(shared, steps, outputs, lambda: order(convert_legacy_graph(graph)), workers)
    return nested_get(keys, {key: step.value for key, step in outputs.items()})


def _execute(
    shared: Run, steps: list[Step], outputs: dict[Key, Step], ranker: Ranker, workers: int | None
) -> None:
    """Empties `steps` as it goes, since a step keeps its result alive."""
    if (runtime := active_run()) is not None:
        _run_on(runtime, shared, steps, outputs, ranker, has_the_cores=cores_are_free(runtime))
    elif is_chain(steps):  # workers would gain nothing
        _run_here(steps)
    elif in_task():
        steps[:] = reordered(steps, ranker())
        _run_here(steps)
    else:
        with cpu_run(workers) as runtime:
            _run_on(runtime, shared, steps, outputs, ranker, has_the_cores=True)
    if shared.error is not None:
        try:
            raise shared.error
        finally:  # no cycle may keep the results alive
            shared.error = None
            while shared.stopped:
                shared.stopped.pop().future = None


def _run_here(steps: list[Step]) -> None:
    steps.reverse()
    with pool.as_numpy_allocator(1), suppress(StoppedError):
        while steps:
            steps.pop().run()


def _run_on(
    runtime: extension.Run,
    shared: Run,
    steps: list[Step],
    outputs: dict[Key, Step],
    ranker: Ranker,
    has_the_cores: bool,
) -> None:
    session = session_of(runtime, "starloom.dask.get")
    namer = Namer()
    with pool.as_numpy_allocator(runtime.cpus):
        try:
            if len(steps) > _ALWAYS_ORDERED and not isinstance(shared, WatchedRun):
                _submit_while_tiny(session, namer, shared, steps)
            if steps and shared.error is None:
                steps[:] = reordered(steps, ranker())
                with _blas_threads(steps, runtime.cpus) if has_the_cores else nullcontext():
                    _submit_in_order(session, namer, shared, steps)
                    _wait(shared, steps, outputs)
            else:
                _wait(shared, steps, outputs)
        except BaseException as error:
            shared.abandon(error)
            _mark_seen(shared)
            raise


def _blas_threads(steps: list[Step], workers: int) -> AbstractContextManager[None]:
    if is_narrow(steps, workers):
        return limits.lifted()
    for step in lone_steps(steps):
        step.alone = True
    return nullcontext()


def _submit_while_tiny(session: Session, namer: Namer, shared: Run, steps: list[Step]) -> None:
    steps.reverse()
    while steps and shared.all_tiny and shared.error is None:
        step = steps.pop()
        task, is_first = namer.task_for(step)
        future = _start(session, task, step, 0)
        if is_first:  # it shows what the rest of its kind will be like
            try:
                future.exception(_QUICK_S)
            except TimeoutError:
                break


def _submit_in_order(session: Session, namer: Namer, shared: Run, steps: list[Step]) -> None:
    steps.reverse()
    priority = 0
    while steps and shared.error is None:
        step = steps.pop()
        priority -= 1
        _start(session, namer.task_for(step)[0], step, priority)


def _start(session: Session, task: Task[Any], step: Step, priority: int) -> Future[Any]:
    futures = []
    if step.inputs:
        for earlier in step.inputs.values():
            if earlier.future is not None:
                futures.append(earlier.future)
    if len(futures) > _MOST_ARGUMENTS:
        future = session.submit_here(with_options(task, priority, tuple(futures)), (step,))
    else:
        chosen = with_options(task, priority, ()) if priority else task
        future = session.submit_here(chosen, (step, *futures))
    step.future = future
    return future


def _wait(shared: Run, unsubmitted: list[Step], outputs: dict[Key, Step]) -> None:
    """Waits for this graph's steps alone. Each leads to an output or to an unsubmitted step."""
    last = [earlier for step in unsubmitted for earlier in (step.inputs or {}).values()]
    for step in [*last, *outputs.values()]:
        if step.future is not None:
            error = step.future.exception()
            if error is not None and shared.error is None:  # cancelled by another thread's Ctrl-C
                raise CancelledError from error
    _mark_seen(shared)


def _mark_seen(shared: Run) -> None:
    """Otherwise the runtime would raise these failures again."""
    for step in list(shared.stopped):
        if step.future is not None:
            step.future.exception()
